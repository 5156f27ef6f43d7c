import asyncio
from contextlib import suppress

from agent_reach.concurrency.background_tasks import BackgroundTasks


def test_cancel_all_ends_task_that_swallows_one_cancellation():
    async def swallow_first_cancellation():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def start_and_cancel():
        tasks = BackgroundTasks()
        task = tasks.start(swallow_first_cancellation())
        await asyncio.sleep(0)
        await asyncio.wait_for(tasks.cancel_all(), 10)
        return task

    assert asyncio.run(start_and_cancel()).cancelled()


def test_wait_all_includes_tasks_started_during_the_wait():
    async def start_and_wait():
        tasks, nested_tasks = BackgroundTasks(), []

        async def start_nested_task():
            nested_tasks.append(tasks.start(asyncio.sleep(0.01)))

        tasks.start(start_nested_task())
        await tasks.wait_all()
        return nested_tasks[0].done()

    assert asyncio.run(start_and_wait())
