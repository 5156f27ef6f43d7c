"""The move to PostgreSQL, and backups of PostgreSQL, with the commands in docs/data.md."""

import json
import re
import signal
from pathlib import Path

import pytest

from tests.support.deployments.database_servers import find_postgres_program
from tests.support.docs import read_code_blocks, run_shell_script
from tests.support.releases.dumps import VERSIONS, load_release
from tests.support.releases.seed import run_periodic_tasks, seed_deployment
from tests.support.releases.verify import verify_deployment

pytestmark = pytest.mark.production

PRINT_ALL_ROWS = """
import json
from django.apps import apps
def encode_value(value):
    return bytes(value).hex() if isinstance(value, bytes | memoryview) else value.isoformat()
models = apps.get_models(include_auto_created=True)
rows = {model._meta.label: list(model._base_manager.order_by("pk").values()) for model in models}
print(json.dumps(rows, default=encode_value))
"""
INSERT_MESSAGES = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)
INSERT INTO messaging_message (name, publisher, topic, digest, hops, path, trace_id, parent_span, span, at, payload)
SELECT n, 'user', ?, '', 0, '[]', n, '', '', n, hex(zeroblob(? / 2)) FROM numbers
"""


def run_documented_commands(heading, deployment, **variables):
    script = read_code_blocks("docs/data.md", "sh", heading)[0]
    return run_shell_script(deployment, script, Path(find_postgres_program("pg_dump")).parent, **variables)


def read_all_rows(deployment):
    result = deployment.run_manage("shell", "--verbosity", "0", "--command", PRINT_ALL_ROWS)
    assert not result.stderr, result.stderr
    return json.loads(result.stdout)


def run_failing_move(source, target, **variables):
    """Assert that the move fails and creates no table, and return its stderr."""
    result = target.run_manage("move_from", source.data_directory, **variables)
    assert result.returncode == 1
    assert result.stderr.endswith("\nNothing was moved.\n")
    assert target.execute_sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []
    return result.stderr


@pytest.fixture
def target(empty_deployment):
    return empty_deployment


@pytest.fixture
def source(new_deployment, target):
    """An embedded deployment with the data of the latest release, whose secret key `target` has."""
    notes = load_release(source := new_deployment(), VERSIONS[-1])
    target.environment["REACH_SECRET_KEY"] = notes["secret_key"]
    return source


def test_move_needs_a_stopped_relay_and_copies_every_row(new_deployment, target, fixture_agents):
    source = new_deployment()
    relay, notes = seed_deployment(source, fixture_agents)
    target.environment["REACH_SECRET_KEY"] = (source.data_directory / "secret_key").read_text()
    for signal_number in (signal.SIGCONT, signal.SIGSTOP):
        relay.process.send_signal(signal_number)
        assert "is running on" in target.run_manage("move_from", source.data_directory).stderr
    relay.kill()  # its last writes are then only in the WAL
    assert (source.data_directory / "relay.sqlite3-wal").stat().st_size

    assert run_documented_commands("Moving to PostgreSQL", target, OLD=str(source.data_directory)).stderr == ""
    assert read_all_rows(target) == read_all_rows(source)
    verify_deployment(target, fixture_agents, notes)
    run_periodic_tasks(target)


@pytest.mark.parametrize("version", VERSIONS)
def test_release_data_is_moved_and_migrated(version, new_deployment, target, fixture_agents):
    notes = load_release(source := new_deployment(), version, fixture_agents.addresses)
    target.environment["REACH_SECRET_KEY"] = notes["secret_key"]
    assert target.run_manage("move_from", source.data_directory).stderr == ""
    verify_deployment(target, fixture_agents, notes)


def test_missing_migrations_are_applied_after_the_move(source, target):
    assert source.run_manage("migrate", "auth", "0008").stderr == ""
    assert target.run_manage("move_from", source.data_directory).stderr == ""
    for deployment in (source, target):
        result = deployment.run_manage("migrate")
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Applying auth.0009" in result.stdout
    assert read_all_rows(target)["auth.User"] == read_all_rows(source)["auth.User"] != []


def test_move_into_a_database_with_tables_changes_nothing(source, target):
    assert target.run_manage("prepare").stderr == ""
    rows_before = read_all_rows(target)
    result = target.run_manage("move_from", source.data_directory)
    assert result.returncode == 1
    assert "is not empty" in result.stderr
    assert read_all_rows(target) == rows_before


def test_move_fails_if_the_secret_key_does_not_decrypt_the_data(source, target):
    expected = f"encrypted with another secret key. Set REACH_SECRET_KEY to the value in {source.data_directory}"
    assert expected in run_failing_move(source, target, REACH_SECRET_KEY="another")


def test_move_fails_if_the_secret_key_differs_from_the_key_file(source, target):
    source.execute_sql("UPDATE registry_endpoint SET sealed_token = ''")
    source.execute_sql("UPDATE toolbox_credential SET sealed_secret = ''")
    expected = "REACH_SECRET_KEY differs from the secret key in"
    assert expected in run_failing_move(source, target, REACH_SECRET_KEY="another")


def test_move_fails_on_an_unknown_table(source, target):
    source.execute_sql("CREATE TABLE remarks (text)")
    assert "unknown table remarks" in run_failing_move(source, target)


def test_move_names_a_value_that_postgres_cannot_store_and_can_be_retried(source, target):
    cases = [("reason", "a\0b", ""), ("changes", '{"a": "\\u0000"}', "{}"), ("event", "x" * 33, "")]
    for column, invalid_value, valid_value in cases:
        update_sql = f"UPDATE registry_journalentry SET {column} = ? WHERE id = 3"
        source.execute_sql(update_sql, invalid_value)
        assert f"cannot store registry_journalentry.{column} where id is 3" in run_failing_move(source, target)
        source.execute_sql(update_sql, valid_value)
    assert target.run_manage("move_from", source.data_directory).returncode == 0


def test_memory_of_a_move_does_not_grow_with_the_data(source, target):
    def measure_peak_megabytes():
        script = (
            f"from django.core.management import call_command; call_command('move_from', '{source.data_directory}')"
        )
        result = target.run_manage("shell", "--command", f"{script}; print(open('/proc/self/status').read())")
        assert result.stderr == ""
        return int(re.search(r"VmHWM:\s+(\d+)", result.stdout)[1]) / 1000

    baseline_megabytes = measure_peak_megabytes()
    target.execute_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    source.execute_sql(INSERT_MESSAGES, 100_000, "small", 100)
    source.execute_sql(INSERT_MESSAGES, 200, "large", 1_000_000)
    assert measure_peak_megabytes() < baseline_megabytes + 60
    totals_sql = "SELECT count(*) AS row_count, sum(length(payload)) AS size FROM messaging_message"
    assert target.execute_sql(totals_sql) == source.execute_sql(totals_sql)


def test_backup_command_refers_to_pg_dump(deployment):
    assert "pg_dump" in deployment.run_manage("backup", "backup").stderr


def test_dump_of_a_running_deployment_restores_only_into_an_empty_database(
    deployment, new_deployment, private_servers, fixture_agents
):
    relay, notes = seed_deployment(deployment, fixture_agents)
    assert run_documented_commands("Backing up production", deployment).stderr == ""
    assert "already exists" in run_documented_commands("Restoring production", deployment).stderr
    relay.kill()

    restored = new_deployment(private_servers)
    dump_path = (deployment.directory / "reach.dump").rename(restored.directory / "reach.dump")
    assert dump_path.stat().st_mode & 0o777 == 0o600
    assert run_documented_commands("Restoring production", restored).stderr == ""
    verify_deployment(restored, fixture_agents, notes)
