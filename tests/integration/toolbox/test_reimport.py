"""Importing an OpenAPI document again keeps an operator's edits and credential, and lists each change."""

import json
from functools import partial

import pytest
from django.core.management import call_command

from tests.support.clients.page_client import PageClient, read_text
from tests.support.environment import make_unique_name
from tests.support.tools import build_openapi_text, get_definition, import_openapi

OTHER_ORIGIN, STAGING, PRODUCTION = "http://127.0.0.1:7", "http://127.0.0.1:8", "http://127.0.0.1:9"

build_document = partial(build_openapi_text, server=STAGING)


@pytest.fixture
def credential(admin):
    return admin.create_credential(type="bearer", secret="the secret of the shop")


@pytest.fixture
def tool(admin, credential):
    return import_openapi(admin, build_document(make_unique_name("tool")), auth=credential)["created"][0]


def test_edit_survives_repeated_imports_and_is_listed(admin, tool):
    admin.patch(f"/api/tools/{tool}", description="Edited").assert_ok()
    for summary in ("Original", "Revised", "Revised"):
        result = import_openapi(admin, build_document(tool, summary=summary))
        assert result["unchanged"] == [tool]
        assert result["kept"] == {tool: [{"field": "description", "value": "Edited", "document": summary}]}
    assert get_definition(admin, tool)["description"] == "Edited"


def test_unedited_value_follows_the_document_and_the_preview_lists_it(admin, tool):
    for dry_run, expected in ((True, "Original"), (False, "Revised")):
        result = import_openapi(admin, build_document(tool, summary="Revised"), dry_run=dry_run)
        assert result["changes"] == {tool: [{"field": "description", "before": "Original", "after": "Revised"}]}
        assert get_definition(admin, tool)["description"] == expected


def test_edit_inside_a_schema_is_merged_with_a_new_field(admin, tool):
    schema = get_definition(admin, tool)["output_schema"]
    schema["properties"]["id"]["description"] = "The order number"
    admin.patch(f"/api/tools/{tool}", output_schema=schema).assert_ok()
    result = import_openapi(admin, build_document(tool, fields=("id", "total")))
    assert result["changes"][tool] == [{"field": "output_schema.properties.total", "after": {"type": "string"}}]
    assert get_definition(admin, tool)["output_schema"]["properties"]["id"]["description"] == "The order number"


def test_overwrite_edits_takes_the_document_but_keeps_the_credential_and_limits(admin, tool, credential):
    admin.patch(f"/api/tools/{tool}", description="Edited", max_concurrency=2, headers={"X-Team": "7"}).assert_ok()
    import_openapi(admin, build_document(tool), overwrite_edits=True)
    expected = {"description": "Original", "auth": credential, "max_concurrency": 2, "headers": {"X-Team": "7"}}
    assert expected.items() <= get_definition(admin, tool).items()


def test_new_base_url_warns_that_it_receives_the_credential(admin, tool, credential):
    for dry_run in (True, False):
        warning = import_openapi(admin, build_document(tool), base_url=PRODUCTION, dry_run=dry_run)["warnings"][tool]
        assert f"from {STAGING} to {PRODUCTION}, which receives the credential {credential}" in warning


def test_new_base_url_keeps_the_edit_and_credential(admin, tool, credential):
    admin.patch(f"/api/tools/{tool}", description="Edited").assert_ok()
    import_openapi(admin, build_document(tool), base_url=PRODUCTION)
    expected = {"description": "Edited", "auth": credential, "endpoint": f"{PRODUCTION}/{tool}"}
    assert expected.items() <= get_definition(admin, tool).items()


def test_document_alone_cannot_send_a_credential_to_another_origin(admin, tool, credential):
    before = get_definition(admin, tool)
    reason = import_openapi(admin, build_document(tool, server=PRODUCTION))["skipped"][tool]
    assert f"{PRODUCTION}, which would receive the credential {credential}" in reason
    assert get_definition(admin, tool) == before


def test_edited_endpoint_is_kept_while_the_rest_is_updated(admin, tool):
    admin.patch(f"/api/tools/{tool}", endpoint=f"{PRODUCTION}/v2").assert_ok()
    import_openapi(admin, build_document(tool, summary="Revised"))
    assert {"endpoint": f"{PRODUCTION}/v2", "description": "Revised"}.items() <= get_definition(admin, tool).items()


def test_base_url_moves_a_tool_with_an_edited_path_and_keeps_the_path(admin, tool):
    admin.patch(f"/api/tools/{tool}", endpoint=f"{STAGING}/edited").assert_ok()
    for base_url in (PRODUCTION, PRODUCTION, f"{PRODUCTION}/v2/", f"{PRODUCTION}/v2/"):
        import_openapi(admin, build_document(tool), base_url=base_url)
        assert get_definition(admin, tool)["endpoint"] == f"{base_url.rstrip('/')}/edited"


def test_tool_edited_to_another_origin_keeps_its_endpoint_and_credential(admin, credential):
    names = [make_unique_name("tool") for _ in range(2)]
    import_openapi(admin, build_document(*names), auth=credential)
    admin.patch(f"/api/tools/{names[0]}", endpoint=f"{OTHER_ORIGIN}/{names[0]}").assert_ok()
    new_credential = admin.create_credential(type="bearer", secret="the secret of production")
    result = import_openapi(admin, build_document(*names), base_url=PRODUCTION, auth=new_credential)
    assert result["changed"] == names[1:]
    assert [edit["field"] for edit in result["kept"][names[0]]] == ["endpoint", "auth"]
    definition = get_definition(admin, names[0])
    assert definition["endpoint"] == f"{OTHER_ORIGIN}/{names[0]}"
    assert definition["auth"] == credential


def test_tool_that_was_not_imported_keeps_its_values(admin):
    name = admin.create_tool(endpoint=f"{STAGING}/own", description="Written by an operator")
    import_openapi(admin, build_document(name))
    expected = {"endpoint": f"{STAGING}/own", "description": "Written by an operator"}
    assert expected.items() <= get_definition(admin, name).items()


def test_tool_file_warns_that_it_removes_a_credential(admin, tool, credential):
    text = json.dumps({"tools": [{"name": tool, "endpoint": STAGING}]})
    result = admin.post("/api/tools/import", yaml=text, dry_run=True).assert_ok()
    assert result["warnings"] == {tool: f"The credential {credential} is removed from this tool."}


@pytest.mark.parametrize("interface", ["admin", "command"])
def test_preview_shows_changes_kept_edits_and_warnings(admin, tool, credential, interface, tmp_path, capsys):
    admin.patch(f"/api/tools/{tool}", description="<b>Edited</b>").assert_ok()
    document = build_document(tool)
    if interface == "admin":
        form = PageClient(admin).log_in().open_form("/admin/toolbox/tool/import/")
        output = read_text(form.submit(text=document, base_url=PRODUCTION, preview="Preview"))
    else:
        (tmp_path / "openapi.json").write_text(document)
        call_command("tools", "import", tmp_path / "openapi.json", "--base-url", PRODUCTION, "--dry-run")
        output = capsys.readouterr().out
    assert f'endpoint: "{STAGING}/{tool}" -> "{PRODUCTION}/{tool}"' in output
    assert 'description: "<b>Edited</b>", where the document has "Original"' in output
    assert f"receives the credential {credential}" in output
