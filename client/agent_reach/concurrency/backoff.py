"""Exponential backoff for requests that are retried until a relay is available."""

from collections.abc import Iterator

INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 2.0


def generate_backoff_delays() -> Iterator[float]:
    """Yield an endless sequence of delays in seconds, which double up to `MAX_BACKOFF_SECONDS`."""
    delay_seconds = INITIAL_BACKOFF_SECONDS
    while True:
        yield delay_seconds
        delay_seconds = min(2 * delay_seconds, MAX_BACKOFF_SECONDS)
