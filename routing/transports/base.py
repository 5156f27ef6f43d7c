"""What the HTTP and Kafka transports have in common: a response that is read incrementally, and a connect timeout."""

from collections.abc import Mapping
from typing import Protocol

MIN_CONNECT_TIMEOUT_SECONDS = 0.05


class UpstreamResponse(Protocol):
    """An agent's response, whose body is read incrementally."""

    @property
    def status(self) -> int: ...

    @property
    def headers(self) -> Mapping[str, str]: ...

    async def read_chunk(self) -> bytes:
        """Return the next bytes of the body, or empty bytes at its end."""

    async def read(self, max_bytes: int) -> bytes: ...


def compute_connect_timeout(remaining_seconds: float, max_seconds: float) -> float:
    """Use at most half of `remaining_seconds`, so that an unresponsive address leaves time to fail over."""
    return min(max_seconds, max(remaining_seconds / 2, MIN_CONNECT_TIMEOUT_SECONDS))
