"""Stores what health probes read from their endpoints: agent cards and tool lists."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from django.db import close_old_connections

from reach_common.db.executor import is_outage

logger = logging.getLogger(__name__)


class ProbeWriter:
    """Runs writes on one thread. Probes do not wait for them, so a slow database never counts against an endpoint."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="probe-writes")
        self._pending_writes: dict[str, Callable[[], None]] = {}  # by agent_id

    def submit_write(self, agent_id: str, write: Callable[[], None]) -> None:
        """Queue `write`, unless one is pending for `agent_id`. The next probe repeats a dropped or failed write."""
        if self._pending_writes.setdefault(agent_id, write) is write:
            self._executor.submit(self._run_write, agent_id)

    async def flush(self) -> None:
        """Wait until the writes that are already queued have ended."""
        await asyncio.get_running_loop().run_in_executor(self._executor, lambda: None)

    def _run_write(self, agent_id: str) -> None:
        try:
            self._pending_writes[agent_id]()
        except Exception as error:
            if not is_outage(error):
                logger.exception("Storing the probe response of %s failed", agent_id)
        finally:
            del self._pending_writes[agent_id]
            close_old_connections()


probe_writer = ProbeWriter()  # one per process, not per relay: probes also run in Celery workers
