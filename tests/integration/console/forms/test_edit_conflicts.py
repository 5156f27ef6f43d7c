"""A form that was opened before someone else's change reports a conflict, and loses neither edit."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest
from django.contrib import admin as django_admin
from django.contrib.auth.models import User
from django.test import RequestFactory

from registry.admin.locking import CONFLICT_MESSAGE
from tests.support.clients.page_client import HtmlForm, PageClient, create_user, read_text
from tests.support.environment import make_unique_name


class Scenario(NamedTuple):
    path: str
    their_edit: dict
    our_edit: dict
    label: str  # of the field in `their_edit`


@pytest.fixture
def get_change_path(shared_deployment):
    def get_change_path(table, column, value):
        row_id = shared_deployment.execute_sql(f"SELECT id FROM {table} WHERE {column} = ?", value)[0]["id"]
        return f"/admin/{table.replace('_', '/')}/{row_id}/change/"

    return get_change_path


@pytest.fixture
def scenario_builders(shared_deployment, admin, capability, pool, get_change_path) -> dict[str, Callable[[], Scenario]]:
    def get_capability_id():
        return get_change_path("registry_capability", "name", capability).split("/")[-3]

    def build_schema_version():
        admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=True).assert_ok()
        path = get_change_path("registry_schemaversion", "capability_id", int(get_capability_id()))
        return Scenario(path, {"input_schema": '{"type": "string"}'}, {"output_schema": "true"}, "Input schema")

    def build_group():
        shared_deployment.execute_sql("INSERT INTO auth_group (name) VALUES (?)", name := make_unique_name("group"))
        path = get_change_path("auth_group", "name", name)
        return Scenario(path, {"permissions": "1"}, {"name": make_unique_name("group")}, "Permissions")

    return {
        "capability": lambda: Scenario(
            get_change_path("registry_capability", "name", capability),
            {"aliases": make_unique_name("alias")},
            {"description": "Ours"},
            "Aliases",
        ),
        "schemaversion": build_schema_version,
        "policy": lambda: Scenario(
            get_change_path("registry_policy", "capability_id", int(get_capability_id())),
            {"timeout.deadline_ms": "750"},
            {"max_attempts": "2"},
            "timeout.deadline_ms",
        ),
        "settings": lambda: Scenario(
            "/admin/registry/settings/1/change/",
            {"deny_networks": "10.251.0.0/16"},
            {"time_zone": "Etc/UTC"},
            "Deny_networks",
        ),
        "apikey": lambda: Scenario(
            f"/admin/registry/apikey/{admin.create_api_key().key_id}/change/",
            {"reaches": "a"},
            {"tools": "b"},
            "Reaches",
        ),
        "console key": lambda: Scenario(
            f"/keys/{admin.create_api_key().key_id}/", {"role": "viewer"}, {"context_owners": "b"}, "Role"
        ),
        "endpoint": lambda: Scenario(
            get_change_path("registry_endpoint", "agent_id", pool({})[1].id),
            {"drained": "on"},
            {"operator_weight": "7"},
            "Drained",
        ),
        "tool": lambda: Scenario(
            get_change_path("toolbox_tool", "name", admin.create_tool(endpoint="http://127.0.0.1:9/a")),
            {"endpoint": "http://127.0.0.1:9/b"},
            {"description": "Ours"},
            "Endpoint",
        ),
        "credential": lambda: Scenario(
            get_change_path("toolbox_credential", "name", admin.create_credential(type="api_key", secret="a secret")),
            {"header": "X-Theirs"},
            {"client_auth": "body"},
            "Header",
        ),
        "user": lambda: Scenario(
            get_change_path("auth_user", "username", create_user(shared_deployment)),
            {"is_staff": "on"},
            {"first_name": "Ours"},
            "Staff status",
        ),
        "group": build_group,
    }


SCENARIO_NAMES = ["capability", "schemaversion", "policy", "settings", "apikey", "console key", "endpoint", "tool"]
SCENARIO_NAMES += ["credential", "user", "group"]


def test_every_editable_admin_model_has_a_conflict_test(db):
    request = RequestFactory().get("/admin/")
    request.user = User(is_superuser=True, is_staff=True)
    models = [model for app in django_admin.site.get_app_list(request) for model in app["models"]]
    editable_names = {model["object_name"].lower() for model in models if model["perms"]["change"]}
    assert editable_names - {*SCENARIO_NAMES} == {"capabilityrequest"}  # its review page has its own tests


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_stale_save_reports_change_and_keeps_both_edits(page_client, scenario_builders, name):
    path, their_edit, our_edit, label = scenario_builders[name]()
    stale_form = page_client.open_form(path)
    assert page_client.open_form(path).submit(**their_edit).status == 302
    their_snapshot = page_client.open_form(path).fields["_snapshot"]

    response = stale_form.submit(**our_edit)
    assert CONFLICT_MESSAGE in read_text(response)
    assert f"{label} changed" in read_text(response)
    assert page_client.open_form(path).fields["_snapshot"] == their_snapshot

    assert HtmlForm(page_client, response, path).submit().status == 302
    saved_form = page_client.open_form(path)
    assert {field: saved_form.fields[field][0] for field in their_edit | our_edit} == their_edit | our_edit
    if name == "settings":  # other tests share them
        assert saved_form.submit(**dict.fromkeys(their_edit | our_edit, "")).status == 302


def test_edit_of_same_field_shows_their_value_and_keeps_ours(browser, admin, capability, get_change_path):
    browser.open(get_change_path("registry_capability", "name", capability))
    admin.post("/api/capabilities", name=capability, description="<b>Theirs</b>").assert_ok()
    browser.fill(description="Ours,\non two lines").click_button("Save")
    assert "Description changed from empty to “<b>Theirs</b>”" in browser.get_text(".errorlist")
    assert browser.get_value("description").splitlines() == ["Ours,", "on two lines"]
    assert admin.get(f"/api/capabilities/{capability}")["description"] == "<b>Theirs</b>"
    browser.click_button("Save")
    assert admin.get(f"/api/capabilities/{capability}")["description"].startswith("Ours")


def test_removed_grant_stays_removed_when_another_is_added(page_client, admin):
    path = f"/keys/{admin.create_api_key(reaches=['kept', 'removed']).key_id}/"
    stale_form = page_client.open_form(path)
    assert page_client.open_form(path).submit(reaches="kept").status == 302
    response = stale_form.submit(reaches="kept, removed, added")
    assert "Reaches changed: they removed “removed”" in read_text(response)
    assert HtmlForm(page_client, response, path).fields["reaches"] == ["kept, added"]


def test_only_one_of_many_concurrent_saves_succeeds(relays, thread_pool):
    session_id = PageClient(relays[0]).log_in().session_id
    key_id = relays[0].create_api_key().key_id
    paths = [f"/keys/{key_id}/", f"/admin/registry/apikey/{key_id}/change/"]
    forms = [PageClient(relays[index % len(relays)], session_id).open_form(paths[index // 4]) for index in range(8)]
    statuses = list(thread_pool.map(lambda index: forms[index].submit(reaches=f"edit_{index}").status, range(8)))
    assert sorted(statuses) == [200] * 7 + [302]
    (stored_api_key,) = [row for row in relays[0].get("/api/keys")["results"] if row["id"] == key_id]
    assert stored_api_key["reaches"] == [f"edit_{statuses.index(302)}"]


def test_health_and_registration_changes_cause_no_conflict(page_client, admin, pool, get_change_path):
    capability, agent = pool({})
    form = page_client.open_form(get_change_path("registry_endpoint", "agent_id", agent.id))
    admin.register(agent, capability, health_check=True, metadata={"zone": "b"})
    admin.post(f"/api/endpoints/{agent.id}/heartbeat", backlog=5).assert_ok()
    assert form.submit(operator_weight="7").status == 302


def test_login_causes_no_conflict(page_client, shared_deployment, admin, get_change_path):
    username = create_user(shared_deployment)
    form = page_client.open_form(get_change_path("auth_user", "username", username))
    PageClient(admin).log_in(username)
    assert form.submit(first_name="Ann").status == 302


def test_replaced_secret_is_a_conflict_and_is_not_shown(page_client, admin, get_change_path):
    name = admin.create_credential(type="bearer", secret="first-secret")
    form = page_client.open_form(get_change_path("toolbox_credential", "name", name))
    admin.request("PUT", f"/api/credentials/{name}", {"type": "bearer", "secret": "second-secret"}).assert_ok()
    response = form.submit(secret="third-secret")
    assert "Secret was replaced" in read_text(response)
    assert "Enter the secret again" in read_text(response)
    assert b"-secret" not in response.data.replace(b"field-secret", b"")


def test_tool_edit_is_merged_with_change_to_another_field_and_names_it(page_client, admin, get_change_path):
    name = admin.create_tool(endpoint="http://127.0.0.1:9/a")
    form = page_client.open_form(get_change_path("toolbox_tool", "name", name))
    admin.patch(f"/api/tools/{name}", max_concurrency=4).assert_ok()
    response = page_client.get(form.submit(description="Ours").headers["Location"])
    assert "Max concurrency changed from empty to “4”" in read_text(response)
    definition = admin.get(f"/api/tools/{name}")["definition"]
    assert definition["description"] == "Ours"
    assert definition["max_concurrency"] == 4


def test_tool_edit_conflicts_with_change_to_same_field(page_client, admin, get_change_path):
    name = admin.create_tool(endpoint="http://127.0.0.1:9/a")
    form = page_client.open_form(get_change_path("toolbox_tool", "name", name))
    admin.patch(f"/api/tools/{name}", description="Theirs").assert_ok()
    assert CONFLICT_MESSAGE in read_text(form.submit(description="Ours"))
    assert admin.get(f"/api/tools/{name}")["definition"]["description"] == "Theirs"


def test_field_taken_over_by_relay_file_is_a_conflict(deployment):
    relay = deployment.start_relay()
    form = PageClient(relay).log_in().open_form("/admin/registry/settings/1/change/")
    assert deployment.run_manage("apply", deployment.write_config("log_sample_rate: 0.5")).returncode == 0
    text = read_text(form.submit(log_sample_rate="0.25"))
    assert "log_sample_rate can no longer be edited here. You entered “0.25”." in text


@pytest.mark.parametrize("path", ["/keys/{}/", "/admin/registry/apikey/{}/change/"])
def test_save_of_revoked_api_key_shows_what_was_entered(page_client, admin, path):
    client = admin.create_api_key()
    form = page_client.open_form(path.format(client.key_id))
    admin.delete(f"/api/keys/{client.key_id}").assert_ok()
    response = form.submit(reaches="typed_grant")
    assert response.status == 409
    assert "was revoked" in read_text(response)
    assert "typed_grant" in read_text(response)


def test_save_of_deleted_row_shows_what_was_entered(page_client, admin, capability, get_change_path):
    form = page_client.open_form(get_change_path("registry_capability", "name", capability))
    admin.delete(f"/api/capabilities/{capability}").assert_ok()
    text = read_text(form.submit(description="A long text"))
    assert "this capability was deleted" in text
    assert "A long text" in text


@pytest.mark.parametrize("snapshot", ["", "{", json.dumps({"reaches": 1})])
def test_malformed_snapshot_is_a_conflict(page_client, admin, snapshot):
    form = page_client.open_form(f"/keys/{admin.create_api_key(reaches=['a']).key_id}/")
    assert CONFLICT_MESSAGE in read_text(form.submit(_snapshot=snapshot, reaches="b"))


def test_add_form_does_not_overwrite_capability(page_client, admin):
    name = admin.create_capability(description="Theirs")
    response = page_client.open_form("/admin/registry/capability/add/").submit(name=name, description="Ours")
    assert "already exists" in read_text(response)
    assert admin.get(f"/api/capabilities/{name}")["description"] == "Theirs"


def test_add_form_does_not_overwrite_schema_version(page_client, admin, capability, get_change_path):
    capability_id = get_change_path("registry_capability", "name", capability).split("/")[-3]
    form = page_client.open_form("/admin/registry/schemaversion/add/")
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=True).assert_ok()
    assert "already exists" in read_text(form.submit(capability=capability_id, version="1", input_schema="false"))


def test_stale_weight_is_a_conflict_and_can_be_submitted_again(page_client, admin, pool):
    _, agent = pool({})
    action = f"/endpoints/{agent.id}/reweight/"
    form = page_client.open_form(f"/endpoints/{agent.id}/", action)
    admin.patch(f"/api/endpoints/{agent.id}", weight=7).assert_ok()
    response = form.submit(weight="20")
    assert "Weight changed from empty to “7”" in read_text(response)
    assert admin.get_endpoint(agent)["weight"] == 7
    assert HtmlForm(page_client, response, action).submit().status == 302
    assert admin.get_endpoint(agent)["weight"] == 20


@pytest.fixture
def review_form(page_client, owner, unauthorized_client, new_agent, get_change_path):
    """Two API keys have requested the tag in `review_form.tag`."""
    tag = make_unique_name("requested")
    for client in (unauthorized_client, owner):
        client.register(new_agent(), tag)
    form = page_client.open_form(get_change_path("registry_capabilityrequest", "owner", unauthorized_client.name))
    form.tag = tag
    return form


def test_stale_review_does_not_replace_newer_description(review_form, page_client, admin, owner):
    admin.post(f"/api/capabilities/{review_form.tag}/approve", keys=[owner.name], description="Theirs").assert_ok()
    response = review_form.submit(decision="approve", description="Ours")
    assert "Description changed from empty to “Theirs”" in read_text(response)
    assert HtmlForm(page_client, response, review_form.action).fields["description"] == ["Ours"]
    assert admin.get(f"/api/capabilities/{review_form.tag}")["description"] == "Theirs"


def test_stale_review_does_not_undo_rejection(review_form, admin, unauthorized_client):
    admin.post(f"/api/capabilities/{review_form.tag}/reject", keys=[unauthorized_client.name], reason="No").assert_ok()
    assert f"The request of {unauthorized_client.name} is now rejected" in read_text(
        review_form.submit(decision="approve")
    )
    assert admin.get(f"/api/capabilities/{review_form.tag}").status == 404


def test_stale_rejection_does_not_undo_an_approval_and_keeps_its_reason(
    review_form, page_client, admin, unauthorized_client
):
    admin.post(f"/api/capabilities/{review_form.tag}/approve", keys=[unauthorized_client.name]).assert_ok()
    response = review_form.submit(decision="reject", reason="A typed reason")
    assert f"The request of {unauthorized_client.name} is now approved" in read_text(response)
    assert HtmlForm(page_client, response, review_form.action).fields["reason"] == ["A typed reason"]
