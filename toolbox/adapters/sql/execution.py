"""The handshake between a call and the thread that runs its statement."""

import threading
from typing import Any

from agent_reach.dispatch.outcome import Outcome
from toolbox.adapters.base import ToolAttempt, UpstreamError

POOL_SIZE = 8  # concurrent statements, threads and connections per tool


class StatementExecution:
    """The state of one execution, shared by the event loop and the worker thread."""

    def __init__(self, tool_attempt: ToolAttempt) -> None:
        self.tool_attempt, self.is_cancelled = tool_attempt, False
        self.connection: Any = None  # set while the statement is running
        self._lock = threading.Lock()

    def mark_sent_or_abort(self) -> None:
        """Mark the attempt as sent, or raise `UpstreamError` if the execution was cancelled.

        The lock ensures that a statement never runs after its call was reported as undelivered.
        """
        with self._lock:
            if self.is_cancelled:
                raise UpstreamError("the call was cancelled", Outcome.ABANDONED)
            self.tool_attempt.mark_sent()

    def mark_cancelled(self) -> None:
        with self._lock:
            self.is_cancelled = True
