import json
from functools import partial

import pytest
from django.core.management import call_command
from django.template.loader import render_to_string

from reach_common.documents.loader import Document
from reach_common.errors import Problem
from registry import journal
from tests.support.environment import make_unique_name
from tests.support.tools import build_openapi_text, get_definition
from toolbox import actions
from toolbox.import_export.results import ImportResult
from toolbox.import_export.service import export_tools, import_tools
from toolbox.models import Tool
from toolbox.specs import CredentialSpec

ACTOR = "user ann"
STAGING, PRODUCTION = "http://127.0.0.1:8", "http://127.0.0.1:9"
SECRET = "the secret of the shop"
TOOL_FILE = f"""\
tools:
  - name: lamp
    description: 开灯
    endpoint: {STAGING}/lamp
    input_schema: {{state: {{type: string, enum: [on, off, 2027-01-15]}}}}
"""
OPERATOR_VALUES = {
    "output_filter": ["id"],
    "policy": {"max_attempts": 1},
    "fallback": "b",
    "idempotent": False,
    "max_concurrency": 2,
    "headers": {"X-Team": "7"},
}

build_document = partial(build_openapi_text, server=STAGING)


def parse_yaml(text):
    return Document(text, "The text", 2**20).values


@pytest.fixture
def credential(db):
    """The credential of the imported tools `a` and `b`."""
    actions.define_credential("token", CredentialSpec("bearer", secret=SECRET), ACTOR)
    import_tools(build_document("a", "b"), ACTOR, auth="token")
    return "token"


def test_encoding_and_line_endings_do_not_change_a_tool(db):
    assert import_tools(TOOL_FILE, ACTOR).created == ["lamp"]
    utf16_json = json.dumps(parse_yaml(TOOL_FILE), indent="\t").encode("utf-16")
    for text in ("\ufeff" + TOOL_FILE, TOOL_FILE.replace("\n", "\r\n"), utf16_json, export_tools()):
        assert import_tools(text, ACTOR).unchanged == ["lamp"]


@pytest.mark.parametrize(
    ("extra_text", "message"),
    [
        (f"  - name: b\n    endpoint: {STAGING}\n    metod: GET", r"line 8: tools\[1\]\.metod: .*Did you mean"),
        (f"  - name: b\n    endpoint: {STAGING}\n    auth: absent", r"line 8: tools\[1\]\.auth: credential absent"),
        (f"  - {{name: lamp, endpoint: '{STAGING}'}}", r"line 6: tools\[1\]\.name: .*lamp"),
        ("credentials: {}", "line 6: credentials: .*unknown"),
    ],
    ids=["unknown field", "unknown credential", "duplicate name", "unknown section"],
)
def test_invalid_tool_file_reports_its_line_and_changes_nothing(db, extra_text, message):
    with pytest.raises(Problem, match=message):
        import_tools(TOOL_FILE + extra_text, ACTOR)
    assert not Tool.objects.exists()


def test_reimport_keeps_operator_values(credential):
    actions.update_tool("a", OPERATOR_VALUES, ACTOR)
    assert import_tools(build_document("a", "b"), ACTOR).unchanged == ["a", "b"]


def test_tool_is_skipped_if_the_document_removes_a_filtered_field(credential):
    old_values = actions.update_tool("a", OPERATOR_VALUES, ACTOR).values
    result = import_tools(build_document("a", "b", fields=["key"]), ACTOR)
    assert "output_schema has no field id" in result.skipped["a"]
    assert actions.get_tool("a").values == old_values
    assert result.changed == ["b"]
    assert actions.get_tool("b").auth == credential


def test_new_base_url_moves_tools_with_their_credential(credential):
    assert import_tools(build_document("a", "b"), ACTOR, base_url=PRODUCTION).changed == ["a", "b"]
    assert actions.get_tool("a").values["endpoint"] == f"{PRODUCTION}/a"
    assert actions.get_tool("a").auth == credential


def test_tool_of_another_service_is_not_overwritten(db):
    import_tools(build_document("health"), ACTOR, base_url=PRODUCTION)
    result = import_tools(build_document("health", "new"), ACTOR)
    assert result.created == ["new"]
    assert PRODUCTION in result.skipped["health"]


@pytest.mark.parametrize("text", [build_document("lamp"), TOOL_FILE], ids=["openapi", "tool file"])
def test_tool_from_config_file_is_not_overwritten(db, text):
    actions.define_tool({"name": "lamp", "endpoint": STAGING}, journal.FILE_ACTOR)
    assert "relay.yaml" in import_tools(text, ACTOR).skipped["lamp"]


def test_export_of_all_tools_imports_as_unchanged(credential):
    actions.define_tool({"name": "lamp", "endpoint": STAGING}, journal.FILE_ACTOR)
    assert import_tools(export_tools(), ACTOR).unchanged == ["a", "b", "lamp"]


def test_command_imports_and_exports(db, tmp_path, capsys):
    (tmp_path / "openapi.json").write_text(build_document("a"))
    call_command("tools", "import", tmp_path / "openapi.json", "--base-url", PRODUCTION)
    assert capsys.readouterr().out == "created a\n1 created, 0 changed, 0 unchanged, 0 skipped.\n"
    call_command("tools", "export", "a")
    (tool,) = parse_yaml(capsys.readouterr().out)["tools"]
    assert tool["endpoint"] == f"{PRODUCTION}/a"


def test_import_page_lists_shortened_tools():
    result = ImportResult(created=["a", "b"], changed=[], unchanged=[], skipped={}, shortened=["b"])
    assert '<p id="shortened">b</p>' in render_to_string("admin/toolbox/import.html", {"imported": result})


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay()


def test_export_has_credential_name_but_no_secret(relay):
    credential = relay.create_credential(type="bearer", secret=SECRET)
    relay.create_tool(endpoint=STAGING, auth=credential)
    exported = relay.get("/api/tools/export").assert_ok()["yaml"]
    assert f"auth: {credential}\n" in exported
    assert SECRET not in exported


def test_importing_an_edited_export_changes_only_the_edited_field(relay, new_service):
    service, old_description = new_service(), make_unique_name("Original")
    credential = relay.create_credential(type="bearer", secret=SECRET)
    tool = relay.create_tool(endpoint=service.origin, auth=credential, description=old_description)
    exported = relay.get("/api/tools/export").assert_ok()["yaml"]
    assert relay.post("/api/tools/import", yaml=exported).assert_ok()["changed"] == []
    edited = exported.replace(old_description, "Edited")
    for dry_run, expected_description in ((True, old_description), (False, "Edited")):
        assert relay.post("/api/tools/import", yaml=edited, dry_run=dry_run).assert_ok()["changed"] == [tool]
        assert get_definition(relay, tool)["description"] == expected_description
    relay.call_tool(tool).assert_ok()
    assert service.calls[0].headers["Authorization"] == f"Bearer {SECRET}"


def test_import_and_export_require_admin_api_key(relay):
    agent = relay.create_api_key()
    assert agent.get("/api/tools/export").status == 403
    assert agent.post("/api/tools/import", yaml="").status == 403


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("openapi", {}),
        ("yaml", {"openapi": build_document("a"), "yaml": TOOL_FILE}),
        ("auth", {"openapi": build_document("a"), "auth": "absent"}),
        ("base_url", {"openapi": build_document("a"), "base_url": "/v1"}),
        ("base_url", {"yaml": TOOL_FILE, "base_url": STAGING}),
    ],
)
def test_invalid_import_request_reports_its_field(relay, field, body):
    assert relay.post("/api/tools/import", **body)["field"] == field
