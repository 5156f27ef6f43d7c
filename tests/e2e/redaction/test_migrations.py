"""Migrations redact the secrets that a release stored."""

import json

import pytest

from tests.support.protocols import a2a
from tests.support.releases import dumps
from tests.support.releases.seed import AGENT_TOKEN

SECRET = "queryvalue9"


@pytest.mark.parametrize("version", dumps.VERSIONS)
def test_migration_redacts_journal_of_release_and_keeps_the_rest(version, new_deployment):
    deployment = new_deployment()
    dumps.load_dump(version, deployment.data_directory)
    changes = {"url": [f"http://h/?code={SECRET}", f"http://h/?code={SECRET}2"], "reported_weight": [1, 2]}
    values = json.dumps(changes), f"see http://h/?code={SECRET}"
    deployment.execute_sql("UPDATE registry_journalentry SET changes = ?, reason = ? WHERE id = 9", *values)
    (before,) = deployment.execute_sql("SELECT * FROM registry_journalentry WHERE id = 9")

    assert deployment.run_manage("migrate").stderr == ""

    (after,) = deployment.execute_sql("SELECT * FROM registry_journalentry WHERE id = 9")
    assert json.loads(after["changes"]) == changes | {"url": ["http://h/?code=(hidden)", "http://h/?code=(changed)"]}
    assert after == before | {"changes": after["changes"], "reason": "see http://h/?code=(hidden)"}


def test_migration_redacts_card_and_approved_tool_of_release(new_deployment, fixture_agents):
    deployment = new_deployment()
    notes = dumps.load_dump("0.1.0", deployment.data_directory, fixture_agents.addresses)
    copy_token = "sealed_token = (SELECT sealed_token FROM registry_endpoint WHERE agent_id = 'echo')"
    deployment.execute_sql(f"UPDATE registry_endpoint SET {copy_token} WHERE agent_id = 'planner'")
    skills = json.dumps([{"id": "plan", "description": f"Send {AGENT_TOKEN}"}])
    deployment.execute_sql("UPDATE a2a_card SET profile = json_set(profile, '$.skills', json(?))", skills)
    mcp_url = f"{fixture_agents.adder.url}?key=two+numbers"  # the tool's description is "Adds two numbers."
    deployment.execute_sql("UPDATE registry_endpoint SET url = ? WHERE agent_id = 'adder'", mcp_url)

    relay = deployment.start_relay()
    admin, provider = (relay.with_api_key(notes["keys"][name]) for name in ("admin", "provider"))

    assert admin.get(f"/a2a/plan{a2a.CARD_PATH}").assert_ok()["description"] == "Send (hidden)"
    assert b"Adds (hidden)." in admin.get("/api/tools/add_up").assert_ok().data
    status = provider.post("/api/register", agent_id="adder", protocol="mcp", url=mcp_url).assert_ok()
    assert status["pending_capabilities"] == ["add_again"]
    assert admin.call_tool("add_up", {"a": 1, "b": 2}).assert_ok()["result"]["total"] == 3
