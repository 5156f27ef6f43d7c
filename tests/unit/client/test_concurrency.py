import asyncio
import itertools
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from agent_reach.concurrency.backoff import generate_backoff_delays
from agent_reach.concurrency.sync_bridge import BoundedStream, run_blocking
from agent_reach.concurrency.thread_pool import DaemonThreadPool


@settings(max_examples=40)
@given(st.lists(st.binary(), max_size=40), st.booleans(), st.booleans())
def test_bounded_stream_preserves_order_between_sync_and_async_code(events, is_writer_blocking, is_reader_blocking):
    stream = BoundedStream()

    async def write_events():
        for event in events:
            await stream.write_event(event, blocking=is_writer_blocking)
        stream.events.put(None)

    async def read_events():
        received_events = []
        while (event := await stream.read_event(blocking=is_reader_blocking)) is not None:
            received_events.append(event)
        return received_events

    threading.Thread(target=run_blocking if is_writer_blocking else asyncio.run, args=[write_events()]).start()
    run_reader = run_blocking if is_reader_blocking else asyncio.run
    assert run_reader(read_events()) == events


@settings(max_examples=30)
@given(st.integers(1, 5), st.integers(1, 60))
def test_thread_pool_runs_every_job_within_max_threads(max_threads, job_count):
    thread_pool, thread_ids, finished_jobs = DaemonThreadPool(max_threads), set(), threading.Semaphore(0)

    def run_job():
        thread_ids.add(threading.get_ident())
        finished_jobs.release()

    for _ in range(job_count):
        thread_pool.submit(run_job)
    for _ in range(job_count):
        assert finished_jobs.acquire(timeout=30)
    assert len(thread_ids) <= max_threads


def test_backoff_doubles_up_to_two_seconds():
    assert list(itertools.islice(generate_backoff_delays(), 7)) == [0.1, 0.2, 0.4, 0.8, 1.6, 2, 2]
