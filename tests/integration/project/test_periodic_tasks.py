"""How `PeriodicTask` runs a task, and how database outages are logged."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from celery.app.trace import trace_task
from django.db import OperationalError, connection, transaction

from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_project.celery import app
from routing import tasks
from routing.observability import stats_store
from tests.support.polling import wait_until

pytestmark = pytest.mark.usefixtures("db")


def fail_with_full_disk():
    raise OperationalError("database or disk is full")


@pytest.mark.parametrize(("minutes_until_expiry", "expected_run_count"), [(-10, 0), (10, 1)])
def test_task_runs_only_before_it_expires(minutes_until_expiry, expected_run_count):
    runs = []

    @app.task(name=f"record_run_{minutes_until_expiry}", shared=False)
    def record_run():
        runs.append(None)

    expires = datetime.now(UTC) + timedelta(minutes=minutes_until_expiry)
    trace_task(record_run, "task-id", (), {}, {"expires": expires.isoformat()}, app=app)
    assert len(runs) == expected_run_count


def test_task_is_skipped_while_its_previous_run_is_in_progress(monkeypatch):
    runs = []

    def start_overlapping_run():
        runs.append(None)
        tasks.roll_up()

    monkeypatch.setattr(stats_store, "roll_up_statistics", start_overlapping_run)
    tasks.roll_up()
    tasks.roll_up()
    assert len(runs) == 2


def test_tasks_log_an_outage_once(caplog):
    task = app.task(fail_with_full_disk, shared=False)
    for _ in range(5):
        task.apply(throw=True)
    assert caplog.messages == ["The database is unavailable (background work): database or disk is full"]


def test_task_raises_an_error_that_is_not_an_outage():
    @app.task(shared=False)
    def invert_number(number):
        return 1 / number

    with pytest.raises(ZeroDivisionError):
        invert_number.apply([0], throw=True)


def test_executor_logs_an_outage_once_although_reads_succeed(caplog):
    async def alternate_writes_and_reads(executor):
        for _ in range(5):
            with suppress(DatabaseUnavailable):
                await executor.run_with_timeout(fail_with_full_disk)
            await executor.run_with_timeout(list)

    asyncio.run(alternate_writes_and_reads(DatabaseExecutor("messages")))
    assert caplog.messages == ["The database is unavailable (messages): database or disk is full"]


@pytest.mark.production
def test_idle_in_transaction_timeout_is_an_outage(deployment):
    def stall_in_transaction():
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("SELECT pg_backend_pid()")
            (pid,) = cursor.fetchone()
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 50")
            wait_until(lambda: not deployment.execute_sql("SELECT 1 FROM pg_stat_activity WHERE pid = ?", pid))
            cursor.execute("SELECT 1")

    with pytest.raises(DatabaseUnavailable) as raised:
        asyncio.run(DatabaseExecutor("stalled").run_with_timeout(stall_in_transaction))
    assert not isinstance(raised.value.__cause__, TimeoutError)
