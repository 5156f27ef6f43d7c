"""A decision changes the routing only of the endpoints that registered its tag with the API keys that it names."""

import pytest

from agent_reach import AgentEndpoint, Client
from registry.actions.apply_config import apply_file
from registry.models import Capability
from tests.support.clients.capability_requests import get_served_tags, list_pending_tags, post_decision, register_tags
from tests.support.clients.page_client import PageClient
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until

HEALTH_CHECK_CONFIG = "health_check: {interval_seconds: 0.2}"  # the client library then sends heartbeats often


@pytest.fixture(scope="module")
def admin(module_deployment):
    """A relay of this module's own, because applying a relay.yaml replaces the settings."""
    return module_deployment.start_relay(config=HEALTH_CHECK_CONFIG)


def apply_aliases(deployment, capability, *aliases):
    capabilities = f"capabilities: [{{name: {capability}, aliases: [{', '.join(aliases)}]}}]"
    apply_file(deployment.write_config(f"{HEALTH_CHECK_CONFIG}\n{capabilities}"))
    deployment.sync_journal()


def test_merge_for_one_api_key_leaves_another_serving_the_target(
    admin, unauthorized_client, caller, capability, tag, new_agent
):
    production, agent = admin.create_api_key(provides=[capability]), new_agent()
    production.register(agent, capability)
    pending_id, merged_id = register_tags(production, tag), register_tags(unauthorized_client, tag)
    post_decision(admin, "merge", tag, unauthorized_client, into=capability).assert_ok()
    assert production.register(agent, capability)["pending_capabilities"] == []
    assert get_served_tags(admin, pending_id) == []
    assert get_served_tags(admin, merged_id) == [tag]
    assert agent.id in {caller.reach(capability).assert_ok()["agent_id"] for _ in range(4)}


def test_rejecting_a_merged_tag_leaves_the_target_served(admin, owner, capability, tag):
    production_id, merged_id = register_tags(owner, capability), register_tags(owner, tag)
    post_decision(admin, "merge", tag, owner, into=capability).assert_ok()
    post_decision(admin, "reject", tag, owner, reason="Mistake").assert_ok()
    assert get_served_tags(admin, merged_id) == []
    assert get_served_tags(admin, production_id) == [capability]
    assert get_served_tags(admin, register_tags(owner, capability)) == [capability]


@pytest.mark.parametrize("interface", ["api", "admin", "file"])
def test_rejected_tag_that_becomes_an_alias_leaves_the_capability_served(
    module_deployment, admin, owner, capability, tag, interface
):
    production_id, rejected_id = register_tags(owner, capability), register_tags(owner, tag)
    post_decision(admin, "reject", tag, owner, reason="Too vague").assert_ok()
    if interface == "api":
        admin.post("/api/capabilities", name=capability, aliases=[tag]).assert_ok()
    elif interface == "admin":
        path = f"/admin/registry/capability/{Capability.objects.get(name=capability).pk}/change/"
        PageClient(admin).log_in().open_form(path).submit(aliases=tag)
    else:
        apply_aliases(module_deployment, capability, tag)
    assert admin.get(f"/api/capabilities/{capability}")["aliases"] == [tag]
    assert get_served_tags(admin, production_id) == [capability]
    assert get_served_tags(admin, rejected_id) == []


def test_rejecting_one_of_two_merged_tags_stops_its_endpoint_and_gives_the_reason(
    module_deployment, admin, unauthorized_client, caller, capability, new_agent
):
    tags, rejected, kept = [make_unique_name("search"), make_unique_name("retrieve")], new_agent(), new_agent()
    for agent, tag in zip((rejected, kept), tags, strict=True):
        unauthorized_client.register(agent, tag)
        post_decision(admin, "merge", tag, unauthorized_client, into=capability).assert_ok()
    post_decision(admin, "reject", tags[0], unauthorized_client, reason="Stale index").assert_ok()
    assert {caller.reach(capability).assert_ok()["agent_id"] for _ in range(6)} == {kept.id}
    for status in (
        unauthorized_client.post(f"/api/endpoints/{rejected.id}/heartbeat").assert_ok(),
        unauthorized_client.get_endpoint(rejected),
    ):
        assert status["rejected_capabilities"] == {tags[0]: "Stale index"}
        assert status["pending_capabilities"] == []
    assert any("Stale index" in row["reason"] for row in module_deployment.list_journal_entries(rejected.id))


def test_merge_does_not_approve_a_pending_request_for_the_target(admin, unauthorized_client, capability, tag):
    pending_id = register_tags(unauthorized_client, capability)
    register_tags(unauthorized_client, tag)
    post_decision(admin, "merge", tag, unauthorized_client, into=capability).assert_ok()
    assert get_served_tags(admin, register_tags(unauthorized_client, capability, agent_id=pending_id)) == []


def test_agent_can_switch_from_a_merged_tag_to_the_capability_name(admin, unauthorized_client, capability, tag):
    agent_id = register_tags(unauthorized_client, tag)
    post_decision(admin, "merge", tag, unauthorized_client, into=capability).assert_ok()
    assert get_served_tags(admin, register_tags(unauthorized_client, capability, agent_id=agent_id)) == [capability]
    post_decision(admin, "reject", capability, unauthorized_client, reason="Retired").assert_ok()
    assert get_served_tags(admin, agent_id) == []


def test_new_alias_is_served_by_an_api_key_that_is_approved_for_the_capability(
    admin, unauthorized_client, capability, tag
):
    register_tags(unauthorized_client, capability)
    post_decision(admin, "approve", capability, unauthorized_client).assert_ok()
    agent_id = register_tags(unauthorized_client, tag)
    admin.post("/api/capabilities", name=capability, aliases=[tag]).assert_ok()
    assert get_served_tags(admin, agent_id) == [tag]


def test_alias_removed_from_the_file_stops_only_its_own_endpoints(module_deployment, admin, capability, tag):
    apply_aliases(module_deployment, capability, tag)
    api_key = admin.create_api_key(provides=[tag])
    kept_id, stopped_id = register_tags(api_key, capability), register_tags(api_key, tag)
    apply_aliases(module_deployment, capability)
    assert get_served_tags(admin, kept_id) == [capability]
    assert api_key.post(f"/api/endpoints/{stopped_id}/heartbeat")["pending_capabilities"] == [tag]


def test_client_library_logs_that_its_tag_is_pending_again(admin, unauthorized_client, capability, tag, caplog):
    endpoint = AgentEndpoint(make_unique_name("agent"), [tag])
    with (
        Client(admin.url, unauthorized_client.api_key).register(endpoint, handler=lambda _: None).wait_ready() as handle
    ):
        post_decision(admin, "merge", tag, unauthorized_client, into=capability).assert_ok()
        wait_until(lambda: not handle.pending_capabilities)
        caplog.clear()
        admin.post("/api/capabilities", name=capability, aliases=[]).assert_ok()
        assert wait_until(lambda: f"Capability {tag} is pending" in caplog.text)


def test_revoking_the_last_api_key_closes_its_requests_only(admin, owner, unauthorized_client, caller, tag):
    own_tag = make_unique_name("tag")
    register_tags(unauthorized_client, tag, own_tag)
    register_tags(owner, tag)
    admin.delete(f"/api/keys/{unauthorized_client.key_id}").assert_ok()
    assert list_pending_tags(admin, unauthorized_client.name) == []
    assert list_pending_tags(admin, owner.name) == [tag]
    assert caller.reach(own_tag).problem == (404, "unknown_capability")


def test_rotation_keeps_requests_and_approvals(admin, unauthorized_client, capability, tag):
    agent_id = register_tags(unauthorized_client, capability, tag)
    post_decision(admin, "approve", capability, unauthorized_client).assert_ok()
    admin.create_api_key(unauthorized_client.name)
    admin.delete(f"/api/keys/{unauthorized_client.key_id}").assert_ok()
    assert list_pending_tags(admin, unauthorized_client.name) == [tag]
    assert get_served_tags(admin, agent_id) == [capability]


def test_api_key_that_was_not_selected_stays_pending_after_it_is_revoked_and_recreated(
    admin, owner, unauthorized_client, tag
):
    agent_id = register_tags(owner, tag)
    register_tags(unauthorized_client, tag)
    post_decision(admin, "approve", tag, unauthorized_client).assert_ok()
    admin.delete(f"/api/keys/{owner.key_id}").assert_ok()
    assert list_pending_tags(admin, owner.name) == []
    admin.create_api_key(owner.name, provides=["*"])
    assert list_pending_tags(admin, owner.name) == [tag]
    assert get_served_tags(admin, agent_id) == []
