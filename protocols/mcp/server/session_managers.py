"""Runs the MCP SDK's session managers, which serve the requests to `/mcp`. This module does not import the SDK."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from agent_reach.concurrency.background_tasks import BackgroundTasks


class SessionManagers:
    """One manager for JSON responses and one for SSE. Each starts on first use, and needs a task for its lifetime."""

    def __init__(self) -> None:
        self._futures: dict[bool, asyncio.Future[Any]] = {}  # by `is_streaming`
        self._tasks = BackgroundTasks()

    async def get_manager(self, is_streaming: bool, create_manager: Callable[[bool], Any]) -> Any:
        """Return the running manager, or start `create_manager(is_streaming)`. The call after a failure retries."""
        if (future := self._futures.get(is_streaming)) is None:
            future = self._futures[is_streaming] = asyncio.get_running_loop().create_future()
            # An empty context, so that later requests do not inherit this request's context variables.
            self._tasks.add(asyncio.create_task(self._run_manager(is_streaming, create_manager), context=Context()))
        return future.result() if future.done() else await asyncio.shield(future)

    async def close(self) -> None:
        await self._tasks.cancel_all()

    async def _run_manager(self, is_streaming: bool, create_manager: Callable[[bool], Any]) -> None:
        future = self._futures[is_streaming]
        try:
            manager = create_manager(is_streaming)
            async with manager.run():
                future.set_result(manager)
                await asyncio.Future()
        except Exception as error:
            if future.done():
                raise
            future.set_exception(error)
        finally:
            future.cancel()
            del self._futures[is_streaming]
