"""The delivery state that DatabaseExecutor reports for a write that timed out."""

import asyncio
import threading

from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS, DatabaseExecutor


def test_timed_out_write_is_reported_as_not_delivered_only_if_it_never_runs(db):
    executor, stored_names = DatabaseExecutor("test"), []
    write_started, database_resumed = threading.Event(), threading.Event()

    def store_name(name):
        write_started.set()
        database_resumed.wait(30)
        stored_names.append(name)

    async def time_out_two_writes():
        loop = asyncio.get_running_loop()
        get_real_time, frozen_time = loop.time, loop.time()
        loop.time = lambda: frozen_time  # no timeout can expire until the first write has started
        writes = [executor.run_write(store_name, name) for name in ("started", "queued")]
        results = asyncio.gather(*writes, return_exceptions=True)
        await asyncio.to_thread(write_started.wait, 30)
        loop.time = lambda: get_real_time() + 2 * DATABASE_TIMEOUT_SECONDS
        problems = await results
        database_resumed.set()
        await executor.run_with_deadline(None, lambda: None)  # waits for the thread's queue to empty
        return problems

    started_problem, queued_problem = asyncio.run(time_out_two_writes())
    assert started_problem.delivered == "unknown"
    assert queued_problem.delivered == "no"
    assert stored_names == ["started"]
