"""A set of asyncio tasks that run without being awaited."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

RECANCEL_INTERVAL_SECONDS = 0.5


class BackgroundTasks:
    """Keeps each task alive until it ends, because the event loop holds only weak references to tasks."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return self.add(asyncio.create_task(coroutine))

    def add(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def wait_all(self) -> None:
        """Wait until every task has ended, including those that start during the wait."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel_all(self) -> None:
        """Cancel the tasks repeatedly until they end.

        `asyncio.wait_for` swallows a cancellation that arrives together with its result.
        """
        while running_tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running_tasks, timeout=RECANCEL_INTERVAL_SECONDS)
