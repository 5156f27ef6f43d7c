"""The registry's pages in Django admin."""

import pytest

from agent_reach.dispatch.skip_reasons import SkipCode
from registry.models import Capability, CapabilityRequest
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.environment import make_unique_name

PASSWORD = "a long enough password"


@pytest.fixture
def tag():
    return make_unique_name("tag")


@pytest.fixture
def requesting_agent(unauthorized_client, new_agent, tag):
    """An agent whose API key has requested `tag`."""
    unauthorized_client.register(agent := new_agent(), tag)
    return agent


def open_row(browser, model_name, search_text):
    """Open the first row of the change list that matches `search_text`."""
    link = browser.open(f"/admin/registry/{model_name}/?q={search_text}").select("#result_list tbody th a")[0]
    return browser.open(link.get("href"))


def get_last_change(deployment, subject):
    entry = deployment.list_journal_entries(subject)[-1]
    return entry["event"], entry["actor"]


def delete_row(browser):
    return browser.click_link("Delete").click_button("Yes, I\N{RIGHT SINGLE QUOTATION MARK}m sure")


def test_review_page_shows_requester_and_similar_capability(browser, admin, unauthorized_client, requesting_agent, tag):
    similar_name = admin.create_capability(name=f"{tag}s", description="<b>Plain</b> text")
    review_text = open_row(browser, "capabilityrequest", tag).get_text("form.review")
    for expected_text in (unauthorized_client.name, requesting_agent.id, similar_name, "<b>Plain</b> text"):
        assert expected_text in review_text


def test_approval_creates_capability(browser, admin, shared_deployment, unauthorized_client, requesting_agent, tag):
    open_row(browser, "capabilityrequest", tag).fill(description="Does things", idempotent="on").click_button("Approve")
    assert f"Approved {tag} for {unauthorized_client.name}" in browser.get_text(".messagelist")
    assert admin.reach(tag).assert_ok()["agent_id"] == requesting_agent.id
    assert admin.get(f"/api/capabilities/{tag}")["idempotent"] is True
    assert get_last_change(shared_deployment, tag) == ("approved", "user admin")


def test_stale_review_page_does_not_undo_other_approval(browser, admin, owner, requesting_agent, tag, new_agent):
    owner.register(new_agent(), tag)
    open_row(browser, "capabilityrequest", tag)
    admin.post(f"/api/capabilities/{tag}/approve", keys=[owner.name], idempotent=True, description="Kept").assert_ok()
    browser.click_button("Approve")
    capability = admin.get(f"/api/capabilities/{tag}")
    assert capability["idempotent"] is True
    assert capability["description"] == "Kept"


def test_merge_makes_tag_an_alias(browser, admin, capability, requesting_agent, tag):
    open_row(browser, "capabilityrequest", tag).fill(into=capability).click_button("Merge")
    assert f"{tag} is now an alias of {capability}" in browser.get_text(".messagelist").lower()
    assert admin.reach(capability).assert_ok()["agent_id"] == requesting_agent.id


def test_rejection_requires_reason_and_returns_it_to_agent(browser, unauthorized_client, requesting_agent, tag):
    assert "required" in open_row(browser, "capabilityrequest", tag).click_button("Reject").get_text(".errorlist")
    assert f"Rejected {tag}" in browser.fill(reason="Use retrieval").click_button("Reject").get_text(".messagelist")
    assert unauthorized_client.register(requesting_agent, tag)["rejected_capabilities"] == {tag: "Use retrieval"}


def test_rejection_preview_lists_only_endpoints_of_that_tag(browser, admin, owner, capability, tag, new_agent):
    owner.register(merged_agent := new_agent(), tag)
    owner.register(new_agent(), capability)
    admin.post(f"/api/capabilities/{tag}/merge", into=capability).assert_ok()
    browser.open(f"/admin/registry/capabilityrequest/{CapabilityRequest.objects.get(tag=tag).pk}/change/")
    assert browser.get_texts('[data-preview="reject"] li') == [f"{merged_agent.id} loses calls for {capability}"]


def test_api_key_is_created_and_granted(browser, admin, shared_deployment, pool):
    (capability, _), name = pool({}), make_unique_name("key")
    browser.open("/admin/registry/apikey/add/").fill(name=name).click_button("Save")
    client = admin.with_api_key(browser.select("#new-key")[0].value)
    assert client.reach(capability).problem == (403, "forbidden")
    open_row(browser, "apikey", name).fill(reaches=f"other, {capability}").click_button("Save")
    client.reach(capability).assert_ok()
    assert [entry["event"] for entry in shared_deployment.list_journal_entries(name)] == ["created", "scoped"]


def test_revoked_api_key_is_rejected_and_keeps_its_grants_visible(browser, admin, shared_deployment, capability):
    client = admin.create_api_key(reaches=["other", capability])
    browser.open(f"/admin/registry/apikey/?q={client.name}")
    browser.fill(_selected_action=client.key_id, action="revoke_selected").click_button("Go")
    assert client.reach(capability).problem == (401, "unauthenticated")
    assert f"reaches other, {capability}" in open_row(browser, "apikey", client.name).text
    assert get_last_change(shared_deployment, client.name) == ("revoked", "user admin")


def test_endpoint_is_drained_and_reweighted_after_field_error(browser, admin, shared_deployment, pool):
    capability, agent = pool({})
    open_row(browser, "endpoint", agent.id).fill(drained="on", operator_weight="2000").click_button("Save")
    assert "1000" in browser.get_text(".field-operator_weight .errorlist")
    browser.fill(operator_weight="20").click_button("Save")
    assert admin.reach(capability)["passed_over"] == {agent.id: SkipCode.DRAINED.value}
    assert admin.get_endpoint(agent)["weight"] == 20
    assert get_last_change(shared_deployment, agent.id) == ("adjusted", "user admin")


def test_deleting_endpoint_purges_it(browser, shared_deployment, pool):
    _, agent = pool({})
    delete_row(open_row(browser, "endpoint", agent.id))
    assert get_last_change(shared_deployment, agent.id) == ("purged", "user admin")


def test_invalid_capability_name_is_a_field_error(browser):
    browser.open("/admin/registry/capability/add/").fill(name="Not A Tag").click_button("Save")
    assert "lower_snake_case" in browser.get_text(".field-name .errorlist")


def test_capability_is_configured_and_deleted(browser, admin, shared_deployment, tag):
    browser.open("/admin/registry/capability/add/").fill(name=tag, aliases=f"{tag}_alias")
    browser.click_button("Save and continue editing").click_link("The relay-wide policy, with no overrides")
    browser.fill(**{"timeout.deadline_ms": "750", "timeout.scale_by_p99": "false"}).click_button("Save")
    open_row(browser, "capability", tag).click_link("add a version")
    browser.fill(version="1", input_schema='{"type": "string"}').click_button("Save")
    capability = admin.get(f"/api/capabilities/{tag}_alias")
    assert capability["policy"] == {"timeout": {"deadline_ms": 750, "scale_by_p99": False}}
    assert capability["versions"] == ["1"]

    delete_row(open_row(browser, "capability", tag))
    assert {entry["actor"] for entry in shared_deployment.list_journal_entries(tag)} == {"user admin"}
    assert get_last_change(shared_deployment, tag) == ("deleted", "user admin")


@pytest.mark.parametrize(
    ("schema_text", "expected_text"),
    [('{"type": "text"}', "JSON Schema"), pytest.param("[" * 5000, "deep", id="deep"), ('{"const": 1e999}', "range")],
)
def test_invalid_schema_is_reported_and_kept_in_form(browser, capability, schema_text, expected_text):
    browser.open(f"/admin/registry/schemaversion/add/?capability={Capability.objects.get(name=capability).pk}")
    browser.fill(version="1", input_schema=schema_text).click_button("Save")
    assert expected_text in browser.get_text(".field-input_schema .errorlist")
    assert browser.get_value("input_schema") == schema_text


def test_only_settings_outside_relay_file_are_editable(deployment, new_agent):
    relay = deployment.start_relay(config="log_sample_rate: 0.5")
    browser = HtmlBrowser(relay).log_in().open("/admin/registry/settings/1/change/")
    assert browser.select('[name="log_sample_rate"][disabled]')
    fields = {"agent_id": "a", "capabilities": ["orders"], "url": new_agent().url}
    relay.post("/api/register", **fields).assert_ok()
    browser.fill(deny_networks="127.0.0.2/32, 127.0.0.1/32").click_button("Save")
    assert relay.post("/api/register", **fields)["field"] == "url"


def test_only_capability_fields_outside_relay_file_are_editable(deployment):
    relay = deployment.start_relay(config="capabilities: [{name: fixed, idempotent: true}]")
    browser = open_row(HtmlBrowser(relay).log_in(), "capability", "fixed")
    assert browser.select(".field-idempotent .readonly")
    browser.fill(description="Mine").click_button("Save")
    capability = relay.get("/api/capabilities/fixed")
    assert capability["description"] == "Mine"
    assert capability["idempotent"] is True


@pytest.fixture
def staff_username(browser):
    """A staff user with no permissions, created in admin."""
    username = make_unique_name("viewer")
    browser.open("/admin/auth/user/add/").fill(username=username, password1=PASSWORD, password2=PASSWORD)
    browser.click_button("Save").fill(is_staff="on").click_button("Save")
    return username


def test_user_changes_are_journaled(admin, shared_deployment, staff_username):
    browser = HtmlBrowser(admin).log_in(staff_username, PASSWORD).open("/admin/password_change/")
    browser.fill(old_password=PASSWORD, new_password1=PASSWORD * 2, new_password2=PASSWORD * 2)
    browser.click_button("Change my password")
    entries = shared_deployment.list_journal_entries(staff_username)
    assert [(entry["event"], entry["actor"]) for entry in entries] == [
        ("created", "user admin"),
        ("changed", "user admin"),
        ("password_set", f"user {staff_username}"),
    ]


def test_staff_without_permissions_cannot_open_review_page(browser, admin, staff_username, requesting_agent, tag):
    review_path = open_row(browser, "capabilityrequest", tag).path
    assert HtmlBrowser(admin).log_in(staff_username, PASSWORD).open(review_path).status == 403


def test_every_change_list_and_its_first_row_open(browser, admin, pool):
    capability, _ = pool({})
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=True).assert_ok()
    list_links = browser.open("/admin/").select('#content-main th[scope="row"] a')
    assert len(list_links) == 13
    for list_link in list_links:
        assert browser.open(list_link.get("href")).status == 200
        for row_link in browser.select("#result_list tbody th a")[:1]:
            assert browser.open(row_link.get("href")).status == 200
