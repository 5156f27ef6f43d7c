"""Approval, merging and rejection of requested capabilities."""

from agent_reach.dispatch.skip_reasons import SkipCode
from tests.support.clients.capability_requests import list_pending_key_names, register_tags
from tests.support.environment import make_unique_name


def test_new_tag_is_pending(owner, caller, tag, new_agent):
    assert owner.register(new_agent(), tag)["pending_capabilities"] == [tag]
    assert caller.reach(tag).problem == (409, "capability_pending")


def test_approved_tag_is_served_without_a_new_registration(admin, owner, caller, tag, new_agent):
    owner.register(agent := new_agent(), tag)
    assert admin.post(f"/api/capabilities/{tag}/approve", idempotent=True).assert_ok()["idempotent"] is True
    assert caller.reach(tag).assert_ok()["agent_id"] == agent.id
    assert owner.register(agent, tag)["pending_capabilities"] == []


def test_request_and_approval_are_journalled_with_their_actors(shared_deployment, admin, owner, tag):
    register_tags(owner, tag)
    admin.post(f"/api/capabilities/{tag}/approve").assert_ok()
    events = [(row["event"], row["actor"]) for row in shared_deployment.list_journal_entries(tag)]
    assert events[0] == ("requested", f"key {owner.name}")
    assert events[-1] == ("approved", "key admin")


def test_known_tag_without_a_grant_is_pending_until_approved(admin, unauthorized_client, caller, capability, new_agent):
    agent = new_agent()
    assert unauthorized_client.register(agent, capability)["pending_capabilities"] == [capability]
    assert caller.reach(capability)["passed_over"] == {agent.id: SkipCode.PENDING_APPROVAL.value}
    admin.request("POST", f"/api/capabilities/{capability}/approve").assert_ok()
    caller.reach(capability).assert_ok()


def test_approval_must_name_a_requesting_api_key_if_there_are_several(admin, owner, unauthorized_client, tag):
    register_tags(owner, tag)
    register_tags(unauthorized_client, tag)
    assert admin.post(f"/api/capabilities/{tag}/approve")["field"] == "keys"
    assert admin.post(f"/api/capabilities/{tag}/approve", keys=["nobody"])["field"] == "keys"


def test_approval_applies_only_to_the_selected_api_key(admin, owner, unauthorized_client, caller, tag, new_agent):
    unselected, selected = new_agent(), new_agent()
    owner.register(unselected, tag)
    unauthorized_client.register(selected, tag)
    admin.post(f"/api/capabilities/{tag}/approve", keys=[unauthorized_client.name]).assert_ok()
    assert owner.register(unselected, tag)["pending_capabilities"] == [tag]  # though its grant is *
    assert {caller.reach(tag)["agent_id"] for _ in range(4)} == {selected.id}
    assert list_pending_key_names(admin, tag) == [owner.name]


def test_creating_the_capability_resolves_the_requests_that_grants_cover(
    admin, owner, unauthorized_client, caller, tag, new_agent
):
    granted = new_agent()
    owner.register(granted, tag)
    unauthorized_client.register(new_agent(), tag)
    admin.post("/api/capabilities", name=tag).assert_ok()
    assert {caller.reach(tag)["agent_id"] for _ in range(4)} == {granted.id}
    assert list_pending_key_names(admin, tag) == [unauthorized_client.name]


def test_rejected_agent_receives_the_reason_and_opens_no_new_request(admin, owner, caller, tag, new_agent):
    agent = new_agent()
    owner.register(agent, tag)
    admin.post(f"/api/capabilities/{tag}/reject", reason="Too vague").assert_ok()
    assert owner.register(agent, tag)["rejected_capabilities"] == {tag: "Too vague"}
    assert list_pending_key_names(admin, tag) == []
    assert caller.reach(tag).problem == (404, "unknown_capability")


def test_rejection_persists_when_the_capability_is_created(admin, owner, caller, tag):
    register_tags(owner, tag)
    admin.post(f"/api/capabilities/{tag}/reject", reason="Too vague").assert_ok()
    admin.post("/api/capabilities", name=tag).assert_ok()
    assert caller.reach(tag).problem == (503, "no_endpoint")


def test_rejection_revokes_an_approval(admin, unauthorized_client, caller, tag, new_agent):
    unauthorized_client.register(new_agent(), tag)
    admin.post(f"/api/capabilities/{tag}/approve").assert_ok()
    admin.post(f"/api/capabilities/{tag}/reject", reason="Misbehaved", keys=[unauthorized_client.name]).assert_ok()
    assert caller.reach(tag).problem == (503, "no_endpoint")


def test_merged_tag_joins_the_pool_under_both_names(admin, unauthorized_client, tag, pool, new_agent):
    capability, first = pool({})
    second = new_agent()
    unauthorized_client.register(second, tag)
    assert admin.post(f"/api/capabilities/{tag}/merge", into=capability).assert_ok()["aliases"] == [tag]
    for name in (tag, capability):
        caller = admin.create_api_key(reaches=[name])
        assert {caller.reach(name).assert_ok()["agent_id"] for _ in range(4)} == {first.id, second.id}
    assert {call.headers["Reach-Capability"] for call in second.calls} == {tag}


def test_alias_does_not_widen_a_wildcard_grant(admin, tag, pool):
    pool({}, aliases=[tag])
    assert admin.create_api_key(reaches=["tag_*"]).reach(tag).problem == (403, "forbidden")


def test_tag_cannot_name_two_capabilities(admin, capability, tag):
    admin.post("/api/capabilities", name=capability, aliases=[tag]).assert_ok()
    assert admin.post("/api/capabilities", name=tag)["field"] == "name"
    assert admin.post("/api/capabilities", name=make_unique_name("other"), aliases=[tag])["field"] == "aliases[0]"
    assert (
        admin.post("/api/capabilities", name=make_unique_name("other"), aliases=[capability])["field"] == "aliases[0]"
    )


def test_removed_alias_becomes_a_pending_request(admin, owner, caller, tag):
    capability = admin.create_capability(aliases=[tag])
    register_tags(owner, tag)
    admin.post("/api/capabilities", name=capability, aliases=[]).assert_ok()
    assert caller.reach(tag).problem == (409, "capability_pending")
    assert caller.reach(capability).problem == (503, "no_endpoint")


def test_deleted_capability_becomes_a_pending_request(admin, owner, caller, capability):
    register_tags(owner, capability)
    admin.delete(f"/api/capabilities/{capability}").assert_ok()
    assert caller.reach(capability).problem == (409, "capability_pending")


def test_replacing_a_pending_tag_withdraws_its_request(admin, owner, capability, tag, new_agent):
    agent = new_agent()
    owner.register(agent, tag)
    owner.register(agent, capability)
    assert list_pending_key_names(admin, tag) == []


def test_deregistered_endpoint_opens_no_request_for_a_deleted_capability(admin, pool):
    capability, agent = pool({})
    admin.delete(f"/api/endpoints/{agent.id}").assert_ok()
    admin.delete(f"/api/capabilities/{capability}").assert_ok()
    assert admin.reach(capability).problem == (404, "unknown_capability")
