import json
import sqlite3
from contextlib import ExitStack, closing, suppress
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest

from tests.support.polling import run_concurrently, wait_until
from tests.support.ports import reserve_port
from tests.support.tools import count_queued_calls, get_breaker_state
from toolbox import cache
from toolbox.adapters.sql import adapter, postgres
from toolbox.adapters.sql.endpoints import SQLITE_URL_PREFIX

WITH_ENDLESS_ROWS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500000000) "
SLOW_QUERY = WITH_ENDLESS_ROWS + "SELECT count(*) FROM n"
INSERT_TOOL = {"statement": "INSERT INTO items VALUES (:id, :name)", "input_schema": {"id": "any", "name": "any"}}
TOLERANT_BREAKER = {"circuit_breaker": {"consecutive_failures": 100}}
POOL_SIZE = 2


class ItemDatabase:
    """A database with the table `items`, and the tools that use it."""

    def __init__(self, admin, endpoint, connect):
        self._admin, self.endpoint, self._connect = admin, endpoint, connect
        self.execute_sql("CREATE TABLE items (id integer PRIMARY KEY, name text NOT NULL)")
        self.execute_sql("INSERT INTO items VALUES (1, 'tea'), (2, '茶'), (3, 'pot')")

    def execute_sql(self, statement):
        with closing(self._connect()) as connection, connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_tool(self, statement, **values):
        return self._admin.create_tool(protocol="sql", statement=statement, **{"endpoint": self.endpoint} | values)

    def call_statement(self, statement, arguments=None, **values):
        return self._admin.call_tool(self.create_tool(statement, **values), arguments)

    def start_call(self, tool):
        return self._admin.open_stream("POST", f"/api/tools/{tool}/call", {"arguments": {}})

    def count_running_statements(self):
        if not self.endpoint.startswith(SQLITE_URL_PREFIX):
            # Through PgBouncer, this query can inherit the application_name of its server connection's last client.
            conditions = "state = 'active' AND application_name = 'Agent-Reach' AND pid <> pg_backend_pid()"
            sql = f"SELECT count(*) FROM pg_stat_activity WHERE {conditions} AND datname = current_database()"
            return self.execute_sql(sql)[0][0]
        open_file_count = 0  # each SQLite statement opens the file
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(FileNotFoundError):
                open_file_count += descriptor.samefile(self.endpoint.removeprefix(SQLITE_URL_PREFIX))
        return open_file_count


@pytest.fixture
def sqlite_database(admin, tmp_path):
    return ItemDatabase(admin, f"sqlite:///{tmp_path}/shop.db", lambda: sqlite3.connect(tmp_path / "shop.db"))


@pytest.fixture
def postgres_database(admin, shared_servers):
    url = shared_servers.create_database()["DATABASE_URL"]
    yield ItemDatabase(admin, url, lambda: psycopg.connect(url))
    shared_servers.drop_database(url)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.production)])
def database(request, admin):
    return request.getfixturevalue(f"{request.param}_database")


def get_rows(response):
    return response.assert_ok()["result"]["rows"]


def test_arguments_are_bound_as_parameters(admin, database):
    statement = "SELECT id, ' :a; 5%' AS note FROM items WHERE name = :name; -- by :name"
    tool = database.create_tool(statement, input_schema={"name": "string"})
    result = admin.call_tool(tool, {"name": "茶"}).assert_ok()["result"]
    assert result == {"rows": [{"id": 2, "note": " :a; 5%"}], "truncated": False}
    assert get_rows(admin.call_tool(tool, {"name": "' OR ''='"})) == []


@pytest.mark.parametrize(
    ("condition", "names", "expected_ids"),
    [
        ("IN :names", ["tea", "pot"], [1, 3]),
        ("IN :names", [], []),
        ("not in ( :names )", ["tea", "pot"], [2]),
        ("not in ( :names )", [], [1, 2, 3]),
    ],
)
def test_list_is_expanded_after_in(database, condition, names, expected_ids):
    statement = f"SELECT id FROM items WHERE name {condition} ORDER BY id"
    response = database.call_statement(statement, {"names": names}, input_schema={"names": ["string"]})
    assert [row["id"] for row in get_rows(response)] == expected_ids


@pytest.mark.parametrize("statement", ["DELETE FROM items", "DELETE FROM items RETURNING id", "DROP TABLE items"])
def test_tool_is_read_only_by_default(database, statement):
    response = database.call_statement(statement)
    assert response.problem == (502, "upstream_error")
    assert "read-only" in response["detail"]
    assert database.execute_sql("SELECT count(*) FROM items") == [(3,)]


def test_write_is_committed_and_returns_row_count(database):
    response = database.call_statement(**INSERT_TOOL, arguments={"id": 4, "name": "cup"}, read_only=False)
    assert response.assert_ok()["result"]["row_count"] == 1
    assert database.execute_sql("SELECT name FROM items WHERE id = 4") == [("cup",)]


def test_write_completes_although_its_result_is_truncated(database):
    response = database.call_statement("UPDATE items SET name = 'x' RETURNING name", read_only=False, max_rows=1)
    assert response.assert_ok()["result"] == {"rows": [{"name": "x"}], "truncated": True, "row_count": 3}
    assert database.execute_sql("SELECT name FROM items") == [("x",)] * 3


def test_constraint_and_data_errors_are_rejections_without_breaker_failure(admin, database):
    tool = database.create_tool(**INSERT_TOOL, read_only=False)
    for arguments in [{"id": 1, "name": "duplicate"}, {"id": 9, "name": None}, {"id": "nine", "name": "x"}] * 2:
        response = admin.call_tool(tool, arguments)
        assert response.problem == (422, "rejected")
        assert set(response["upstream_body"]) == {"code", "message"}
    assert get_breaker_state(admin, tool) == "closed"


@pytest.mark.parametrize(("max_rows", "is_truncated"), [(3, False), (2, True)])
def test_result_is_truncated_at_max_rows(database, max_rows, is_truncated):
    response = database.call_statement("SELECT id FROM items", max_rows=max_rows)
    assert len(get_rows(response)) == max_rows
    assert response["result"]["truncated"] is is_truncated


def test_rows_beyond_default_max_rows_are_not_read(database):
    assert len(get_rows(database.call_statement(WITH_ENDLESS_ROWS + "SELECT i FROM n"))) == 1000


def test_result_is_truncated_by_size(database):
    statement = WITH_ENDLESS_ROWS + "SELECT :s AS s FROM n"
    result = database.call_statement(statement, {"s": "x" * 100_000}, input_schema={"s": "string"})["result"]
    assert len(result["rows"]) == 83
    assert result["truncated"]


def test_statement_is_aborted_at_timeout_ms_without_retry(database):
    response = database.call_statement(SLOW_QUERY, timeout_ms=50)
    assert response.problem == (502, "upstream_error")
    assert response["attempts"] == 1
    assert "50 ms" in response["detail"]


@pytest.fixture
def slow_tool(database, monkeypatch):
    monkeypatch.setattr(adapter, "POOL_SIZE", POOL_SIZE)
    return database.create_tool(SLOW_QUERY, policy=TOLERANT_BREAKER)


def test_saturated_tool_does_not_block_another_tool(admin, database, slow_tool):
    fast_tool = database.create_tool("SELECT 1 AS one")
    with ExitStack() as calls:
        for _ in range(POOL_SIZE + 2):
            calls.enter_context(database.start_call(slow_tool))
        wait_until(lambda: database.count_running_statements() == POOL_SIZE)
        admin.call_tool(fast_tool).assert_ok()
        assert database.count_running_statements() >= POOL_SIZE
    wait_until(lambda: database.count_running_statements() == 0)


def test_running_and_queued_statements_end_at_the_deadline(admin, database, slow_tool):
    responses = run_concurrently(POOL_SIZE + 2, lambda _: admin.call_tool(slow_tool, timeout_ms=200))
    assert {response.problem for response in responses} == {(504, "timeout")}
    wait_until(lambda: database.count_running_statements() == 0)


def test_disconnect_aborts_the_statement(database):
    tool = database.create_tool(f"UPDATE items SET id = 9 + ({SLOW_QUERY}) WHERE id = 1", read_only=False)
    with database.start_call(tool):
        wait_until(database.count_running_statements)
    statement = "UPDATE items SET name = 'unlocked' WHERE id = 1"
    database.call_statement(statement, read_only=False, timeout_ms=15_000).assert_ok()
    assert database.execute_sql("SELECT name FROM items WHERE id = 1") == [("unlocked",)]


def test_concurrent_first_calls_succeed(admin, database):
    tool = database.create_tool("SELECT count(*) AS n FROM items")
    assert {response.status for response in run_concurrently(12, lambda _: admin.call_tool(tool))} == {200}


def test_numbers_are_bound_with_their_declared_type(database):
    statement, input_schema = "SELECT :x / 2 AS half, :n * :n AS square", {"x": "float", "n": "integer"}
    response = database.call_statement(statement, {"x": 3.0, "n": 200}, input_schema=input_schema)
    assert get_rows(response) == [{"half": 1.5, "square": 40_000}]


def test_queued_call_survives_an_edit_of_its_tool(admin, sqlite_database, thread_pool, monkeypatch):
    monkeypatch.setattr(cache, "CLOSE_DELAY_SECONDS", 0)
    tool = sqlite_database.create_tool("DELETE FROM items", read_only=False, max_concurrency=1)
    with closing(sqlite3.connect(sqlite_database.endpoint.removeprefix(SQLITE_URL_PREFIX))) as connection:
        connection.execute("BEGIN IMMEDIATE")  # the first call waits for this lock, and the second for a permit
        futures = [thread_pool.submit(admin.call_tool, tool, timeout_ms=30_000) for _ in range(2)]
        wait_until(lambda: count_queued_calls(admin, tool) == 1)
        admin.patch(f"/api/tools/{tool}", description="Edited").assert_ok()
    assert [future.result().status for future in futures] == [200, 200]


def test_unreachable_database_is_not_delivered(admin):
    endpoint = f"postgresql://127.0.0.1:{reserve_port()}/shop"
    response = admin.call_tool(admin.create_tool(protocol="sql", endpoint=endpoint, statement="SELECT 1"))
    assert response.problem == (503, "no_endpoint")
    assert response["delivered"] == "no"


def test_sqlite_values_are_encoded_without_loss(sqlite_database):
    statement = "SELECT :n AS a, x'00ff' AS a, 9e999 AS b"
    response = sqlite_database.call_statement(statement, {"n": 2**63 - 1}, input_schema={"n": "integer"})
    assert get_rows(response) == [{"a": 2**63 - 1, "a_2": "AP8=", "b": "Infinity"}]


def test_sqlite_rejects_integer_beyond_64_bits(sqlite_database):
    response = sqlite_database.call_statement("SELECT :n", {"n": 2**63}, input_schema={"n": "integer"})
    assert response.problem == (422, "invalid_payload")


def test_missing_sqlite_file_is_not_created_and_is_opened_once_it_exists(admin, sqlite_database, tmp_path):
    path = tmp_path / "missing.db"
    tool = sqlite_database.create_tool("SELECT 1", endpoint=f"sqlite:///{path}", read_only=False)
    assert admin.call_tool(tool)["delivered"] == "no"
    assert not path.exists()
    path.touch()
    wait_until(lambda: admin.call_tool(tool).status == 200)


@pytest.mark.parametrize("statement", ["ATTACH '{}' AS other", "VACUUM INTO '{}'"])
def test_sqlite_statement_cannot_access_another_file(sqlite_database, tmp_path, statement):
    path = tmp_path / "other.db"
    assert sqlite_database.call_statement(statement.format(path), read_only=False).status == 502
    assert not path.exists()


@pytest.fixture
def relay_database_path(shared_deployment):
    if shared_deployment.is_production:
        pytest.skip("only the embedded deployment has a data directory")
    return shared_deployment.data_directory / "relay.sqlite3"


def test_relay_data_directory_is_rejected_in_a_definition(admin, relay_database_path, tmp_path):
    link = tmp_path / "link.db"
    link.symlink_to(relay_database_path)
    for path in (relay_database_path, link, relay_database_path.with_name("other.db")):
        response = admin.post(
            "/api/tools", name="t", protocol="sql", endpoint=f"sqlite:///{path}", statement="SELECT 1"
        )
        assert "relay's own data" in response["detail"]


def test_later_symlink_to_relay_database_is_not_opened(admin, relay_database_path, tmp_path):
    link = tmp_path / "link.db"
    tool = admin.create_tool(protocol="sql", endpoint=f"sqlite:///{link}", statement="SELECT 1")
    link.symlink_to(relay_database_path)
    assert "relay's own data" in admin.call_tool(tool)["detail"]


@pytest.mark.production
def test_postgres_values_are_encoded_without_loss(postgres_database):
    expected_by_expression = {
        "12345678901234567890.123": Decimal("12345678901234567890.123"),
        "'NaN'::numeric": "NaN",
        ":day::date + 1": "2024-03-01",
        "'2024-01-02 03:04:05.678'::timestamp": "2024-01-02T03:04:05.678",
        "'infinity'::timestamptz": "infinity",
        "'1 month 2 days'::interval": "P1M2D",
        r"'\x00ff'::bytea": "AP8=",
        """'{"a": 0.12345678901234567890}'::jsonb""": {"a": Decimal("0.12345678901234567890")},
        "ARRAY[9223372036854775807]": [2**63 - 1],
        "$$a;'b$$": "a;'b",
    }
    columns = ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expected_by_expression))
    response = postgres_database.call_statement(
        f"SELECT {columns}", {"day": "2024-02-29"}, input_schema={"day": "string"}
    )
    (row,) = json.loads(response.assert_ok().data, parse_float=Decimal)["result"]["rows"]
    assert list(row.values()) == list(expected_by_expression.values())


@pytest.mark.production
def test_postgres_receives_every_digit_and_mixed_number_lists(postgres_database):
    input_schema, arguments = {"x": "float", "xs": ["float"]}, {"x": 0.1234567890123456, "xs": [1, 2.5]}
    statement = "SELECT CAST(:x AS numeric) AS x, :xs AS xs"
    assert get_rows(postgres_database.call_statement(statement, arguments, input_schema=input_schema)) == [arguments]


@pytest.mark.production
def test_postgres_connects_and_reconnects_as_the_credential_user(admin, postgres_database):
    postgres_database.execute_sql("CREATE ROLE clerk LOGIN")
    auth = admin.create_credential(type="basic", username="clerk", secret="a password")
    tool = postgres_database.create_tool("SELECT user", auth=auth)
    assert get_rows(admin.call_tool(tool)) == [{"user": "clerk"}]
    postgres_database.execute_sql(
        "SELECT pg_terminate_backend(pid, 15000) FROM pg_stat_activity WHERE usename = 'clerk'"
    )
    assert get_rows(admin.call_tool(tool)) == [{"user": "clerk"}]


@pytest.mark.production
def test_postgres_statement_timeout_follows_the_deadline(admin, postgres_database):
    tool = postgres_database.create_tool("SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'")
    (row,) = get_rows(admin.call_tool(tool, timeout_ms=20_000))
    assert 0 < row["setting"] <= 20_000


@pytest.mark.production
def test_relay_postgres_database_is_rejected_in_a_definition(admin, shared_deployment):
    endpoint = shared_deployment.environment["DATABASE_URL"]
    response = admin.post("/api/tools", name="t", protocol="sql", endpoint=endpoint, statement="SELECT 1")
    assert "relay's own data" in response["detail"]


@pytest.mark.production
def test_relay_postgres_database_is_not_opened_under_an_alias(admin, shared_deployment):
    endpoint = shared_deployment.environment["DATABASE_URL"].replace("127.0.0.1", "localhost")
    response = admin.call_tool(admin.create_tool(protocol="sql", endpoint=endpoint, statement="SELECT 1"))
    assert response["delivered"] == "no"
    assert "relay's own data" in response["detail"]


@pytest.mark.production
def test_suspended_postgres_fails_before_the_deadline(admin, private_servers, monkeypatch):
    monkeypatch.setattr(postgres, "RESPONSE_MARGIN_SECONDS", 1)
    endpoint = private_servers.create_database()["DATABASE_URL"]
    policy = {"timeout": {"deadline_ms": 50_000}}
    tool = admin.create_tool(protocol="sql", endpoint=endpoint, statement="SELECT 1", timeout_ms=1000, policy=policy)
    admin.call_tool(tool).assert_ok()
    with private_servers.suspend_server(private_servers.postgres):
        response = admin.call_tool(tool)
    assert response["delivered"] == "no"
    assert "could not connect to the database" in response["detail"]


@pytest.mark.production
def test_pooled_postgres_connection_does_not_bypass_new_deny_list(deployment, shared_servers, deny_loopback, request):
    relay, endpoint = deployment.start_relay(), shared_servers.create_database()["DATABASE_URL"]
    request.addfinalizer(lambda: shared_servers.drop_database(endpoint))
    tool = relay.create_tool(protocol="sql", endpoint=endpoint, statement="SELECT 1")
    relay.call_tool(tool).assert_ok()
    deny_loopback()
    response = relay.call_tool(tool)
    assert response["delivered"] == "no"
    assert "denied network" in response["detail"]
