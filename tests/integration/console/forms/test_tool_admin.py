"""The pages of tools and credentials in Django admin."""

import json

import pytest

from tests.support.environment import make_unique_name
from toolbox.models import Tool

SECRET = "a-secret-of-the-shop"
CONFIRM_DELETION = "Yes, I\N{RIGHT SINGLE QUOTATION MARK}m sure"


@pytest.fixture
def upstream(new_agent):
    return new_agent(body=b'{"total": 3, "eta": 2}', headers={"Content-Type": "application/json"})


@pytest.fixture
def credential(admin):
    return admin.create_credential(type="bearer", secret=SECRET)


@pytest.fixture
def valid_fields(upstream):
    return {
        "name": make_unique_name("tool"),
        "endpoint": upstream.url,
        "protocol_keys": "method: GET",
        "input_schema": '{"id": "integer"}',
        "output_schema": "total: float\neta: integer",
    }


def open_row(browser, model_name, name):
    return browser.open(f"/admin/toolbox/{model_name}/?q={name}").click_link(name, within="#result_list")


def submit_add_form(browser, model_name, **fields):
    return browser.open(f"/admin/toolbox/{model_name}/add/").fill(**fields).click_button("Save")


def get_definition(admin, name):
    return admin.get(f"/api/tools/{name}").assert_ok()["definition"]


@pytest.mark.parametrize(
    ("field", "value", "expected_text"),
    [
        ("endpoint", "ftp://127.0.0.1/", "http"),
        ("protocol_keys", "metod: GET", "Did you mean method?"),
        ("protocol_keys", "auth: other", "has its own field"),
        ("input_schema", "id: integer\nid: a: b", "line 2"),
        ("output_schema", "total: money", "output_schema.total"),
        ("policy", "max_attempts: 0", "policy.max_attempts"),
    ],
)
def test_invalid_value_is_reported_at_its_field_and_can_be_corrected(
    browser, admin, valid_fields, field, value, expected_text
):
    submit_add_form(browser, "tool", **valid_fields | {field: value})
    assert expected_text in browser.get_text(f".field-{field} .errorlist")
    browser.fill(**{field: valid_fields.get(field, "")}).click_button("Save")
    assert get_definition(admin, valid_fields["name"])["method"] == "GET"


def test_existing_name_is_reported_at_its_field(browser, admin, upstream, valid_fields):
    submit_add_form(browser, "tool", **valid_fields | {"name": admin.create_tool(endpoint=upstream.url)})
    assert "already exists" in browser.get_text(".field-name .errorlist")


def test_added_tool_can_be_called(browser, admin, upstream, valid_fields):
    submit_add_form(browser, "tool", **valid_fields)
    assert admin.call_tool(valid_fields["name"], {"id": "7"}).assert_ok()["result"]["total"] == 3
    assert upstream.calls[0].request_line == "GET /reach?id=7"


def test_result_fields_without_description_are_listed(browser, valid_fields):
    assert "total, eta" in submit_add_form(browser, "tool", **valid_fields).get_text(".messagelist .warning")
    assert "total, eta" in open_row(browser, "tool", valid_fields["name"]).get_text(".field-list_undescribed_fields")


def test_deleted_tool_is_not_found(browser, admin, upstream):
    name = admin.create_tool(endpoint=upstream.url)
    open_row(browser, "tool", name).click_link("Delete").click_button(CONFIRM_DELETION)
    assert "was deleted successfully" in browser.get_text(".messagelist")
    assert admin.call_tool(name).problem == (404, "not_found")


@pytest.fixture
def configured_tool(admin, upstream, credential):
    """A tool with values that a round trip through the form's YAML could change."""
    return admin.create_tool(
        endpoint=upstream.url,
        auth=credential,
        idempotent=False,
        rate_per_second=50,
        headers={"X-On": "on"},
        output_filter=["total"],
        input_schema={"type": "object", "properties": {"订单": {"enum": ["1e3", "no", "2024-01-02"]}}},
    )


def test_editing_description_changes_nothing_else(browser, admin, shared_deployment, upstream, configured_tool):
    open_row(browser, "tool", configured_tool)
    definition = admin.patch(f"/api/tools/{configured_tool}", max_concurrency=4).assert_ok()["definition"]
    assert "was changed successfully" in browser.fill(description="Two\nlines").click_button("Save").text
    assert json.dumps(get_definition(admin, configured_tool)) == json.dumps(definition | {"description": "Two\nlines"})
    assert shared_deployment.list_journal_entries(configured_tool)[-1]["actor"] == "user admin"
    admin.call_tool(configured_tool).assert_ok()
    assert upstream.calls[0].headers["Authorization"] == f"Bearer {SECRET}"


def test_cleared_fields_are_removed_from_definition(browser, admin, configured_tool):
    open_row(browser, "tool", configured_tool)
    browser.fill(protocol_keys="method: PUT", auth="", rate_per_second="", output_filter="", idempotent="")
    browser.click_button("Save")
    assert get_definition(admin, configured_tool).keys() == {"name", "endpoint", "input_schema", "method"}


def test_secret_is_not_returned_in_rejected_form(browser, admin):
    name = make_unique_name("credential")
    submit_add_form(browser, "credential", name=name, type="api_key", secret=SECRET, username="nobody")
    assert "api_key" in browser.get_text(".field-username .errorlist")
    assert "Enter the secret again" in browser.get_text(".field-secret .errorlist")
    assert SECRET not in browser.html
    browser.fill(secret=SECRET, username="").click_button("Save")
    assert browser.select(".messagelist .success")


def test_empty_secret_field_keeps_stored_secret(browser, admin, upstream):
    submit_add_form(browser, "credential", name=(name := make_unique_name("credential")), type="api_key", secret=SECRET)
    tool = admin.create_tool(endpoint=upstream.url, auth=name)
    assert SECRET not in open_row(browser, "credential", name).html
    browser.fill(header="X-Shop").click_button("Save")
    admin.call_tool(tool).assert_ok()
    assert upstream.calls[0].headers["X-Shop"] == SECRET


def test_credential_in_use_cannot_be_deleted(browser, credential, configured_tool):
    open_row(browser, "credential", credential).click_link("Delete").click_button(CONFIRM_DELETION)
    assert configured_tool in browser.get_text(".messagelist .error")


def test_export_has_no_secret_and_can_be_previewed_and_imported(browser, admin, upstream, credential):
    name = admin.create_tool(endpoint=upstream.url, description="Old", auth=credential)
    browser.open(f"/admin/toolbox/tool/?q={name}")
    browser.fill(_selected_action=Tool.objects.get(name=name).pk, action="export_tools").click_button("Go")
    assert SECRET not in browser.html
    upload = "tools.yaml", browser.html.replace("Old", "新").encode("utf-8-sig")

    browser.open("/admin/toolbox/tool/").click_link("Import")
    for button, description in (("Preview", "Old"), ("Import", "新")):
        assert browser.fill(file=upload).click_button(button).get_text("#changed") == name
        assert get_definition(admin, name)["description"] == description


def test_invalid_import_names_its_line(browser):
    browser.open("/admin/toolbox/tool/import/").fill(text="tools:\n  - name: a b\n    endpoint: x")
    assert "line 2" in browser.click_button("Import").get_text(".errornote")


def test_openapi_import_lists_created_and_skipped_operations(browser, admin, upstream, credential):
    name = make_unique_name("tool")
    upload_operation = {"operationId": "items", "requestBody": {"required": True, "content": {"image/png": {}}}}
    paths = {"/reach": {"get": {"operationId": name, "responses": {}}, "post": upload_operation | {"responses": {}}}}
    document = json.dumps({"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": paths})
    browser.open("/admin/toolbox/tool/import/").fill(text=document, base_url=upstream.origin, auth=credential)
    assert browser.click_button("Import").get_text("#created") == name
    assert "image/png" in browser.get_text("#skipped")
    admin.call_tool(name).assert_ok()
    assert upstream.calls[0].headers["Authorization"] == f"Bearer {SECRET}"
