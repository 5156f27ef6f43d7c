"""The statistics and the call log that calls produce."""

import pytest


@pytest.fixture
def get_statistics(admin):
    def get_row(kind, by, name):
        admin.flush_recorder()
        return admin.get(f"/api/statistics?kind={kind}&by={by}").assert_ok()[name]

    return get_row


def test_call_and_attempt_outcomes_are_counted_separately(caller, pool, get_statistics):
    capability, *_ = pool({"status": 500}, {}, idempotent=True)
    caller.reach(capability).assert_ok()
    assert get_statistics("call", "capability", capability)["outcomes"] == {"ok": 1}
    assert get_statistics("call", "caller", caller.name)["count"] == 1
    assert get_statistics("attempt", "capability", capability)["outcomes"] == {"error": 1, "ok": 1}


def test_latency_percentiles_exclude_failed_attempts(caller, pool, get_statistics):
    capability, failing_agent, slow_agent = pool({"status": 500}, {"delay": 0.05}, idempotent=True)
    caller.reach(capability).assert_ok()
    assert get_statistics("attempt", "agent_id", failing_agent.id)["p50_ms"] is None
    assert get_statistics("attempt", "agent_id", slow_agent.id)["p50_ms"] >= 48


def test_latency_percentiles_exclude_calls_with_short_deadlines(caller, pool, get_statistics):
    capability, _ = pool({"delay": 0.2})
    for timeout_ms in (5, 5, 5, 9000):
        caller.reach(capability, timeout_ms=timeout_ms)
    assert get_statistics("call", "capability", capability)["p50_ms"] > 190


def test_roll_up_task_produces_minute_and_hour_rows(shared_deployment, caller, pool):
    capability, _ = pool({})
    caller.reach(capability).assert_ok()
    shared_deployment.run_task("routing.tasks.roll_up")
    sql = "SELECT period, count FROM routing_statistic WHERE capability = ? AND kind = 'call' ORDER BY period"
    rows = shared_deployment.execute_sql(sql, capability)
    assert rows == [{"period": "hour", "count": 1}, {"period": "minute", "count": 1}]


def test_stop_writes_all_statistics_all_failures_and_sampled_successes(deployment, new_agent):
    relay = deployment.start_relay()
    relay.register(new_agent(), capability := relay.create_capability())
    for _ in range(400):
        relay.reach(capability).assert_ok()
    for _ in range(25):
        relay.reach("missing")
    relay.stop()
    rows = deployment.execute_sql("SELECT outcome, count(*) AS n FROM routing_calllogentry GROUP BY outcome")
    logged_counts = {row["outcome"]: row["n"] for row in rows}
    assert 10 <= logged_counts.pop("ok") <= 80
    assert logged_counts == {"unknown_capability": 25}
    assert deployment.execute_sql("SELECT sum(count) AS n FROM routing_statistic WHERE kind = 'call'") == [{"n": 425}]
