"""DATABASE_URL through a PgBouncer with default settings. `pytest --pgbouncer MODE` does that for all tests."""

import json
import subprocess

import psycopg
import pytest

from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.clients.page_client import PageClient
from tests.support.deployments.database_servers import find_postgres_program
from tests.support.releases.dumps import VERSIONS, load_dump
from tests.support.releases.verify import verify_deployment

pytestmark = pytest.mark.production

RELAY_SETTINGS = {
    "idle_in_transaction_session_timeout": "15s",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "enable_seqscan": "off",
}
SELECT_SETTINGS = "SELECT " + ", ".join(f"current_setting('{name}') AS {name}" for name in RELAY_SETTINGS)
PRINT_SETTINGS = f"""
import json
from django.db import connection, transaction
cursor = connection.cursor()
def read_settings():
    cursor.execute({SELECT_SETTINGS!r})
    return dict(zip([column.name for column in cursor.description], cursor.fetchone()))
results = dict(autocommit=read_settings())
with transaction.atomic():
    results["transaction"] = read_settings()
with transaction.atomic():
    cursor.executemany("DELETE FROM django_session WHERE session_key = %s", [["absent"]])
    results["after_executemany"] = read_settings()
with transaction.atomic():
    with transaction.atomic():
        transaction.set_rollback(True)
    results["after_savepoint_rollback"] = read_settings()
cursor.execute("VACUUM django_session")
print(json.dumps(results))
"""


@pytest.fixture
def add_pgbouncer(shared_servers):
    """Point a deployment at a new PgBouncer, or with `pool_mode=None` at PostgreSQL itself."""

    def add_pooler(deployment, pool_mode, **settings):
        port = pool_mode and shared_servers.start_pgbouncer(pool_mode, **settings)
        deployment.environment["DATABASE_URL"] = shared_servers.get_url(deployment.environment["DATABASE_URL"], port)

    return add_pooler


def run_script(deployment, script):
    result = deployment.run_manage("shell", "--verbosity", "0", "--command", script)
    assert result.stderr == ""
    return json.loads(result.stdout)


@pytest.mark.parametrize("pool_mode", ["session", "transaction"])
def test_relays_migrate_concurrently_and_serve(empty_deployment, add_pgbouncer, pool_mode, new_agent):
    add_pgbouncer(empty_deployment, pool_mode, server_round_robin=1)
    first, second = (relay.wait_until_ready() for relay in [empty_deployment.start_relay(wait=False) for _ in range(2)])
    first.register(new_agent(), capability := first.create_capability())
    assert first.reach(capability, "hello").assert_ok()["result"] == "hello"
    subscription = SubscriptionClient(second, "orders", name="billing")
    publish_message(second, "orders", 7).assert_ok()
    assert subscription.drain_payloads() == [7]
    PageClient(second).log_in().get("/tools/").assert_ok()
    sql = "SELECT 1 FROM pg_locks JOIN pg_database d ON database = d.oid WHERE datname = current_database()"
    assert empty_deployment.execute_sql(f"{sql} AND locktype = 'advisory'") == []
    assert (
        empty_deployment.execute_sql("SELECT name FROM django_migrations GROUP BY app, name HAVING count(*) > 1") == []
    )


@pytest.mark.parametrize("pool_mode", [None, "session", "transaction"])
def test_settings_apply_to_every_transaction_and_to_no_other_client(deployment, add_pgbouncer, pool_mode):
    add_pgbouncer(deployment, pool_mode, default_pool_size=1)
    server_defaults = deployment.execute_sql(SELECT_SETTINGS)
    results = run_script(deployment, PRINT_SETTINGS)
    assert list(results.values()) == [RELAY_SETTINGS] * 4
    assert deployment.execute_sql(SELECT_SETTINGS) == server_defaults != [RELAY_SETTINGS]


def test_options_in_the_url_override_settings(deployment, add_pgbouncer):
    add_pgbouncer(deployment, None)
    deployment.environment["DATABASE_URL"] += "?options=-c%20jit%3Don%20--enable-seqscan%3Don"
    expected = RELAY_SETTINGS | {"jit": "on", "enable_seqscan": "on"}
    assert list(run_script(deployment, PRINT_SETTINGS).values()) == [expected] * 4


def test_no_cursor_prepared_statement_or_time_zone_stays_on_a_server_connection(deployment, add_pgbouncer):
    add_pgbouncer(deployment, "transaction", default_pool_size=1)
    database_url = deployment.environment["DATABASE_URL"]
    deployment.execute_sql(f"ALTER DATABASE {database_url.rpartition('/')[2]} SET timezone = 'Asia/Shanghai'")
    add_pgbouncer(deployment, "transaction", default_pool_size=1)  # the first one has cached the old time zone
    script = """
from django.contrib.auth.models import Permission
from django.db import connection
for _ in range(10):
    next(rows := Permission.objects.iterator(chunk_size=1))
cursor = connection.cursor()
cursor.execute("SELECT count(*) FROM pg_cursors UNION ALL SELECT count(*) FROM pg_prepared_statements")
counts = [count for (count,) in cursor.fetchall()]
cursor.execute("SHOW timezone")
import json; print(json.dumps([counts, cursor.fetchone()[0]]))
"""
    assert run_script(deployment, script) == [[0, 0], "UTC"]
    assert deployment.execute_sql("SHOW timezone") == [{"TimeZone": "Asia/Shanghai"}]


def test_relay_serves_after_pg_restore_through_the_pool(deployment, new_deployment, shared_servers, add_pgbouncer):
    restored = new_deployment(shared_servers)
    restored.environment["REACH_SECRET_KEY"] = deployment.environment["REACH_SECRET_KEY"]
    add_pgbouncer(restored, "transaction", default_pool_size=1)
    dump_command = [find_postgres_program("pg_dump"), "--format", "custom", deployment.environment["DATABASE_URL"]]
    dump = subprocess.check_output(dump_command, timeout=60)
    restore_command = [find_postgres_program("pg_restore"), "-1", "--dbname", restored.environment["DATABASE_URL"]]
    subprocess.run(restore_command, input=dump, check=True, timeout=60)
    assert restored.execute_sql("SHOW search_path") == [{"search_path": ""}]
    restored.start_relay().post("/api/capabilities", name="after_restore").assert_ok()


def test_released_data_is_moved_and_migrated_in_transaction_mode(
    empty_deployment, add_pgbouncer, fixture_agents, tmp_path
):
    add_pgbouncer(empty_deployment, "transaction", server_round_robin=1)
    notes = load_dump(VERSIONS[0], tmp_path / "old", fixture_agents.addresses)
    empty_deployment.environment["REACH_SECRET_KEY"] = notes["secret_key"]
    assert empty_deployment.run_manage("move_from", tmp_path / "old").stderr == ""
    verify_deployment(empty_deployment, fixture_agents, notes)


@pytest.mark.parametrize("pool_mode", ["session", "transaction"])
def test_sql_tool_leaves_no_state_in_the_pool(admin, empty_deployment, add_pgbouncer, pool_mode):
    add_pgbouncer(empty_deployment, pool_mode)
    database_url = empty_deployment.environment["DATABASE_URL"]
    statement = "SELECT :day::date + 1 AS next_day"
    tool = admin.create_tool(protocol="sql", endpoint=database_url, statement=statement, input_schema={"day": "string"})
    for _ in range(7):  # psycopg's default is to prepare a statement at its sixth use
        assert admin.call_tool(tool, {"day": "2024-02-29"}).assert_ok()["result"]["rows"] == [
            {"next_day": "2024-03-01"}
        ]
    with psycopg.connect(database_url) as connection:
        settings = "current_setting('statement_timeout'), current_setting('transaction_read_only')"
        row = connection.execute(f"SELECT {settings}, count(*) FROM pg_prepared_statements").fetchone()
    assert row == ("0", "off", 0)
