"""Batcher, with a write function that uses no database."""

import asyncio
import threading

import pytest

from reach_common.db import group_commit
from reach_common.db.group_commit import Batcher


def test_concurrent_items_share_a_batch():
    batches = []

    def write_batch(items):
        batches.append(items)
        return [item * 10 for item in items]

    async def submit_items():
        batcher = Batcher("test", write_batch)
        return await asyncio.gather(*map(batcher.submit_item, (1, 2, 3)))

    assert asyncio.run(submit_items()) == [10, 20, 30]
    assert batches == [[1, 2, 3]]


def test_wrong_result_count_fails_only_its_batch():
    async def submit_items():
        batcher = Batcher("test", lambda items: [item for item in items if item != "dropped"])
        with pytest.raises(ValueError, match="shorter"):
            await batcher.submit_item("dropped")
        return await batcher.submit_item("kept")

    assert asyncio.run(submit_items()) == "kept"


def test_cancelled_future_does_not_affect_its_batch():
    async def submit_items():
        batcher = Batcher("test", list)
        batcher.submit_item("cancelled").cancel()
        return await batcher.submit_item("kept")

    assert asyncio.run(submit_items()) == "kept"


def test_queued_item_can_be_cancelled_even_if_it_is_none():
    async def cancel_item():
        batcher = Batcher("test", list)
        return batcher.cancel_item(batcher.submit_item(None))

    assert asyncio.run(cancel_item()) is True


def test_close_writes_the_queued_items(monkeypatch):
    monkeypatch.setattr(group_commit, "CLOSE_TIMEOUT_SECONDS", 30)

    async def submit_and_close():
        batcher = Batcher("test", list)
        future = batcher.submit_item("queued")
        await batcher.close()
        return future.result()

    assert asyncio.run(submit_and_close()) == "queued"


def test_close_ends_the_task_of_a_blocked_write(monkeypatch):
    monkeypatch.setattr(group_commit, "CLOSE_TIMEOUT_SECONDS", 0)
    database_resumed = threading.Event()

    async def list_tasks_after_close():
        batcher = Batcher("test", lambda _: [database_resumed.wait(30)])
        batcher.submit_item("blocked")
        await batcher.close()
        return asyncio.all_tasks() - {asyncio.current_task()}

    remaining_tasks = asyncio.run(list_tasks_after_close())
    database_resumed.set()
    assert remaining_tasks == set()
