"""The migration that reconstructs import baselines from the journal of release 0.1.0.

With --production, it runs on PostgreSQL.
"""

import json
from contextlib import closing
from functools import partial

import pytest

from tests.support.releases.dumps import load_release
from tests.support.tools import build_openapi_text, get_definition, import_openapi

OTHER_ORIGIN, STAGING, PRODUCTION = "http://127.0.0.1:7", "http://127.0.0.1:8", "http://127.0.0.1:9"

build_document = partial(build_openapi_text, server=STAGING)


def copy_row(deployment, table, condition, **values):
    row = deployment.execute_sql(f"SELECT * FROM {table} WHERE {condition}")[0] | values
    del row["id"]
    parameters = [json.dumps(value) if isinstance(value, dict | list) else value for value in row.values()]  # jsonb
    columns, placeholders = ", ".join(f'"{column}"' for column in row), ", ".join("?" * len(row))
    sql = f"INSERT INTO {table} ({columns}) VALUES ({placeholders}) RETURNING id"
    return deployment.execute_sql(sql, *parameters)[0]["id"]


def insert_tool(deployment, name, **changes):
    """Store a tool as 0.1.0 does after an import and an edit. Each of `changes` is a pair of old and new value."""
    values = {"name": name, "description": "Original", "method": "GET", "endpoint": f"{STAGING}/{name}"}
    values |= {key: new_value for key, (_, new_value) in changes.items()}
    endpoint_id = copy_row(deployment, "registry_endpoint", "agent_id = 'tool:order'", agent_id=f"tool:{name}")
    columns = {"name": name, "definition": json.dumps(values), "auth": "", "endpoint_id": endpoint_id}
    copy_row(deployment, "toolbox_tool", "name = 'order'", **columns)
    for event, event_changes in (("created", {}), ("changed", changes)):
        columns = {"subject": name, "event": event, "changes": json.dumps(event_changes)}
        copy_row(deployment, "registry_journalentry", "topic = 'tool'", **columns)


@pytest.fixture(scope="module")
def upgraded_deployment(create_deployment):
    with closing(create_deployment(empty=True)) as deployment:
        load_release(deployment)
        insert_tool(deployment, "edited", description=["Original", "Edited"], headers=[None, {"X-Team": "7"}])
        insert_tool(deployment, "long_edit", description=["(long)", "Edited"])
        insert_tool(deployment, "unedited")
        insert_tool(deployment, "moved", endpoint=[f"{PRODUCTION}/moved", f"{STAGING}/moved"])
        insert_tool(deployment, "rotated", endpoint=[f"{STAGING}/rotated?key={age}-secret" for age in ("old", "new")])
        schema = {"type": "object", "description": f"See {STAGING}/docs?page=1"}
        insert_tool(deployment, "linked", output_schema=[schema, schema | {"title": "Edited"}])
        yield deployment


@pytest.fixture(scope="module")
def relay(upgraded_deployment):
    return upgraded_deployment.start_relay()


@pytest.mark.parametrize(
    ("name", "expected_values"),
    [
        ("edited", {"description": "Edited", "headers": {"X-Team": "7"}}),
        ("long_edit", {"description": "Edited"}),
        ("unedited", {"description": "Revised"}),
    ],
)
def test_import_keeps_edits_made_before_the_upgrade(relay, name, expected_values):
    import_openapi(relay, build_document(name, summary="Revised"))
    assert expected_values.items() <= get_definition(relay, name).items()


@pytest.mark.parametrize("base_url", [PRODUCTION, OTHER_ORIGIN])
def test_tool_moved_before_the_upgrade_follows_base_url(relay, base_url):
    changes = import_openapi(relay, build_document("moved"), base_url=base_url, dry_run=True)["changes"]["moved"]
    assert {"field": "endpoint", "before": f"{STAGING}/moved", "after": f"{base_url}/moved"} in changes


def test_url_that_the_upgrade_redacts_in_the_journal_is_not_an_edit(relay):
    kept_edits = import_openapi(relay, build_document("linked"))["kept"]["linked"]
    assert [edit["field"] for edit in kept_edits] == ["output_schema.title"]


def test_baseline_has_no_secret_from_the_journal(relay, upgraded_deployment):
    baselines = str(upgraded_deployment.execute_sql("SELECT definition FROM toolbox_importbaseline"))
    assert f"{STAGING}/rotated" in baselines
    assert "old-secret" not in baselines
