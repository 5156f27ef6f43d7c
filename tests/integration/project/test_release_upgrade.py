"""The data of each release is complete and usable after the migrations."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from django.core.management import call_command

from reach_project import bootstrap
from tests.support.deployments.in_process_relay import InProcessDeployment
from tests.support.releases import verify
from tests.support.releases.dumps import THIRD_PARTY_TABLE_PREFIXES, VERSIONS, load_release, read_tables

RENAMED_TABLES = {
    "a2a_card": "a2a_agentcard",
    "a2a_contextpin": "a2a_contextaffinity",
    "a2a_taskpin": "a2a_taskaffinity",
    "console_pulse": "console_workerheartbeat",
    "console_visit": "console_lastviewed",
    "context_receipt": "context_appendidempotencyrecord",
    "context_value": "context_stateversion",
    "mcp_offering": "mcp_replicatool",
    "messaging_ask": "messaging_pendingrequest",
    "messaging_line": "messaging_orderingkeycursor",
    "registry_offer": "registry_endpointcapability",
    "registry_relay": "registry_relayinstance",
    "routing_claim": "routing_idempotencyrecord",
    "routing_fault": "routing_failedattempt",
    "routing_loggedcall": "routing_calllogentry",
    "routing_sessionpin": "routing_sessionaffinity",
}
# By the current name of the table
RENAMED_COLUMNS = {
    "a2a_contextaffinity": {"is_chosen": "has_context_alias"},
    "a2a_taskaffinity": {"is_chosen": "has_context_alias"},
    "console_alert": {"key": "deduplication_key", "tries": "attempt_count"},
    "console_finding": {
        "followed_up_to": "last_acknowledged_id",
        "last_call_id": "last_row_id",
        "trend": "p99_history",
        "trend_minutes": "history_bucket_minutes",
        "usual": "baseline_p99",
    },
    "console_lastviewed": {"looked_at": "viewed_at"},
    "console_workerheartbeat": {"at": "completed_at"},
    "context_appendidempotencyrecord": {"first": "first_position"},
    "context_block": {"note_tokens": "truncated_tokens"},
    "context_context": {
        "budget": "window_max_tokens",
        "newest_user": "last_user_position",
        "room": "window_available_tokens",
        "summarized": "summarized_position",
        "summary_failures": "summary_failure_count",
        "summary_held_until": "summary_locked_until",
    },
    "context_message": {"mended": "normalized_body", "note": "truncated_body"},
    "context_summary": {"asked_tokens": "requested_tokens", "through": "last_position"},
    "context_toolcall": {"given_id": "original_id"},
    "mcp_replica": {"own_name": "reported_name"},
    "mcp_replicatool": {"is_as_approved": "matches_approved"},
    "messaging_orderingkeycursor": {"due": "next_sequence", "head": "head_id", "moved_at": "updated_at"},
    "messaging_pendingrequest": {"until": "deadline"},
    "messaging_subscription": {"tended_at": "maintained_at"},
    "registry_capabilityrequest": {"passed_over": "excluded_by_operator"},
    "registry_endpoint": {"side_breakers": "secondary_breakers"},
    "registry_incident": {
        "ended_seconds": "ended_downtime_seconds",
        "ended_spells": "ended_intervals",
        "lost_calls": "failed_calls",
    },
    "registry_relayinstance": {"redis_is_away": "redis_unavailable"},
}
PERMISSION_ACTIONS = ("add", "change", "delete", "view")
# A migration that rewrites stored values on purpose must be listed here, by table and column.
REWRITTEN_VALUES = {
    ("django_content_type", "model"): {
        old.partition("_")[2]: new.partition("_")[2] for old, new in RENAMED_TABLES.items()
    },
    ("auth_permission", "codename"): {
        f"{action}_loggedcall": f"{action}_calllogentry" for action in PERMISSION_ACTIONS
    },
}


def translate_row(table, row):
    """Return `row` of a dump as it is expected in `table` after the migrations."""
    renamed_columns = RENAMED_COLUMNS.get(table, {})
    return {
        renamed_columns.get(column, column): REWRITTEN_VALUES.get((table, column), {}).get(value, value)
        for column, value in row.items()
    }


@pytest.fixture(scope="module", params=VERSIONS)
def release(request, create_deployment, fixture_agents):
    """A release's data after a relay's first start. On SQLite, also its rows before and after the migrations."""
    with closing(create_deployment(empty=True)) as deployment:
        del deployment.environment["REACH_ADMIN_KEY"]
        release = SimpleNamespace(notes=load_release(deployment, request.param, fixture_agents.addresses))
        release.environment = deployment.environment
        if not deployment.is_production:
            release.tables_before = read_tables(deployment.data_directory / "relay.sqlite3")
        release.new_secrets = deployment.run_in_thread(bootstrap.prepare_deployment, None)
        deployment.deactivate()
        if not deployment.is_production:
            release.tables_after = read_tables(deployment.data_directory / "relay.sqlite3")
        yield release


def test_migrations_keep_every_row(release, shared_servers):
    if shared_servers:
        pytest.skip("compares two SQLite databases")
    for old_table, rows in release.tables_before.items():
        if old_table == "sqlite_sequence":
            continue
        assert rows or old_table.startswith(THIRD_PARTY_TABLE_PREFIXES), old_table
        table = RENAMED_TABLES.get(old_table, old_table)
        for expected_row in (translate_row(table, row) for row in rows):
            assert any(expected_row.items() <= row.items() for row in release.tables_after[table]), (
                table,
                expected_row,
            )


def test_upgrade_generates_no_new_secret(release):
    assert release.new_secrets == {}


@pytest.mark.parametrize("check", verify.CHECKS)
def test_migrated_data_is_usable(release, check, fixture_agents, shared_servers, tmp_path):
    with closing(InProcessDeployment(tmp_path, shared_servers, release.environment)) as deployment:
        check(fixture_agents, release.notes, verify.create_clients(deployment.start_relay(), release.notes))


def test_migrations_match_the_models(db):
    call_command("makemigrations", "--check", "--dry-run")
