"""Opens the outbound HTTP connections of calls, for agents, tools, MCP and A2A."""

from collections.abc import Sequence

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from reach_common.http.ssrf import Network
from routing.table import RoutingTable
from routing.transports.base import compute_connect_timeout
from routing.transports.cleanup import CleanupTasks
from routing.transports.http_client import ConnectError, HttpClient, HttpConnection

MAX_CONNECT_TIMEOUT_SECONDS = 2.0
MIN_FAULT_TIMEOUT_SECONDS = 1.0  # a shorter connect timeout is not counted against the endpoint


class UpstreamConnector:
    """One relay's connection pool, which follows the `deny_networks` setting."""

    def __init__(self, table: RoutingTable) -> None:
        self.cleanup_tasks = CleanupTasks()
        self._table = table
        self._http_client: HttpClient | None = None

    @property
    def denied_networks(self) -> Sequence[Network]:
        return self._table.denied_networks

    async def open_connection(self, url: str, deadline: float, attempt: Attempt) -> HttpConnection | None:
        """Return a connection to `url`, or None after recording the failure in `attempt`."""
        # A new deny list gets a new pool, so that no open connection bypasses it. The old connections expire when idle.
        if self._http_client is None or self._http_client.denied_networks is not self._table.denied_networks:
            self._http_client = HttpClient(self._table.denied_networks)
        timeout_seconds = compute_connect_timeout(deadline - attempt.started_at, MAX_CONNECT_TIMEOUT_SECONDS)
        try:
            return await self._http_client.connect(url, timeout_seconds)
        except ConnectError as error:
            is_inconclusive = error.is_local or (error.timed_out and timeout_seconds < MIN_FAULT_TIMEOUT_SECONDS)
            attempt.mark_failed(Outcome.ABANDONED if is_inconclusive else Outcome.UNREACHABLE, str(error))
            return None

    async def close(self) -> None:
        """Close the pool, after the cleanup requests that use it."""
        await self.cleanup_tasks.close()
        if self._http_client:
            await self._http_client.close()
