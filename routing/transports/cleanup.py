"""Background requests that outlive their call, such as cancelling its work at the upstream."""

import asyncio
from contextlib import suppress

from agent_reach.concurrency.background_tasks import BackgroundTasks

SHUTDOWN_TIMEOUT_SECONDS = 2


class CleanupTasks(BackgroundTasks):
    """Each task must enforce its own timeout."""

    async def close(self) -> None:
        """Wait up to SHUTDOWN_TIMEOUT_SECONDS for the running tasks, and cancel the rest."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SHUTDOWN_TIMEOUT_SECONDS):
                await self.wait_all()
        await self.cancel_all()
