"""Group commit: writes that arrive during one transaction share the next one, which amortizes the commit."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS, DatabaseExecutor, DatabaseUnavailable

T = TypeVar("T")
R = TypeVar("R")

MAX_BATCH_SIZE = 100
CLOSE_TIMEOUT_SECONDS = 1


class Batcher(Generic[T, R]):
    """Collects items on the event loop, and writes them in batches on one thread."""

    def __init__(self, name: str, write_batch: Callable[[list[T]], Sequence[R]], interval_seconds: float = 0) -> None:
        """`write_batch` runs in a thread, and must return one result per item, in order.

        After each batch, the next fills for `interval_seconds`. Otherwise a low, steady rate of items would keep the
        thread busy.
        """
        self._write_batch = write_batch
        self._executor = DatabaseExecutor(name)
        self._interval_seconds = interval_seconds
        self._pending_items: dict[asyncio.Future[R], T] = {}
        self._writer_task: asyncio.Task[None] | None = None

    async def submit_and_wait(self, item: T, timeout_seconds: float = DATABASE_TIMEOUT_SECONDS) -> R:
        """Submit `item` and return its result. Raise DatabaseUnavailable on a timeout or a database outage.

        The write may still commit after that error, so it must be safe to repeat.
        """
        future = self.submit_item(item)
        future.add_done_callback(asyncio.Future.exception)  # retrieves the exception, in case the caller was cancelled
        await asyncio.wait([future], timeout=min(timeout_seconds, DATABASE_TIMEOUT_SECONDS))
        if not future.done():
            self.cancel_item(future)
            raise DatabaseUnavailable
        return future.result()

    def submit_item(self, item: T) -> asyncio.Future[R]:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._pending_items[future] = item
        if self._writer_task is None or self._writer_task.done():
            self._writer_task = asyncio.create_task(self._write_pending_items())
        return future

    def cancel_item(self, future: asyncio.Future[R]) -> bool:
        """Remove the item of `future` from the queue. Return False if its write has already started."""
        is_queued = future in self._pending_items
        self._pending_items.pop(future, None)
        return is_queued

    async def close(self) -> None:
        """Wait up to CLOSE_TIMEOUT_SECONDS for the queued items to be written, then end the writer task.

        The futures of unwritten items never complete.
        """
        if writer_task := self._writer_task:
            try:
                await asyncio.wait([writer_task], timeout=CLOSE_TIMEOUT_SECONDS)
            finally:
                writer_task.cancel()
            await asyncio.wait([writer_task])

    async def _write_pending_items(self) -> None:
        while futures := list(islice(self._pending_items, MAX_BATCH_SIZE)):
            items = [self._pending_items.pop(future) for future in futures]
            try:
                results = await self._executor.run_with_deadline(None, partial(self._write_batch, items))
                results_by_future = dict(zip(futures, results, strict=True))
            except Exception as error:
                for future in futures:
                    if not future.cancelled():
                        future.set_exception(error)
            else:
                for future, result in results_by_future.items():
                    if not future.cancelled():
                        future.set_result(result)
            if self._interval_seconds and len(self._pending_items) < MAX_BATCH_SIZE:
                await asyncio.sleep(self._interval_seconds)
