"""Background work for adapters: a thread pool for blocking work, and shared lazy initialization."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

from agent_reach.dispatch.outcome import Outcome
from toolbox.adapters.base import ToolAttempt, UpstreamError

T = TypeVar("T")

SETUP_TIMEOUT_SECONDS = 20


class Threads(ThreadPoolExecutor):
    """A thread pool for one tool, so that a hung tool blocks no other. Threads start on demand.

    CPU-bound work needs only one thread. More would be no faster, and would compete with the event loop for the GIL.
    """

    def __init__(self, max_workers: int = 1) -> None:
        super().__init__(max_workers, thread_name_prefix="tool")

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self, function, *args)

    def close(self) -> None:
        self.shutdown(wait=False, cancel_futures=True)


class Once(Generic[T]):
    """A lazily initialized value whose concurrent callers share one initialization task.

    Cancelling a caller does not cancel the task, and a failure is not cached. Set `value` to None to initialize again.
    """

    def __init__(
        self,
        description: str,
        factory: Callable[[ToolAttempt], Awaitable[T]],
        timeout_seconds: float = SETUP_TIMEOUT_SECONDS,
    ) -> None:
        """`description` names the work in a timeout error, such as "loading the WSDL"."""
        self._description, self._factory, self._timeout_seconds = description, factory, timeout_seconds
        self._init_task: asyncio.Task[T] | None = None
        self.value: T | None = None

    async def get(self, tool_attempt: ToolAttempt) -> T:
        if self.value is not None:
            return self.value
        if self._init_task is None:
            self._init_task = tool_attempt.context.background_tasks.start(self._initialize_value(tool_attempt))
            # Retrieve the exception, or asyncio logs it when every waiter has been cancelled.
            self._init_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([init_task := self._init_task])
        return init_task.result()

    async def _initialize_value(self, tool_attempt: ToolAttempt) -> T:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                self.value = await self._factory(tool_attempt.with_timeout(self._timeout_seconds))
                return self.value
        except TimeoutError:
            reason = f"{self._description} timed out after {self._timeout_seconds} s"
            raise UpstreamError(reason, Outcome.UNREACHABLE) from None
        finally:
            self._init_task = None
