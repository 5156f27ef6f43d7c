"""HTTP requests to the relays, with failover between them. Every failure is raised as a ReachError."""

import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import closing
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec

from agent_reach.errors import (
    AccessDenied,
    AgentFailed,
    InvalidRequest,
    ReachError,
    ReachTimeout,
    Unavailable,
    parse_problem,
)
from agent_reach.transports.connection_pool import HttpConnection, Origin
from agent_reach.wire.sse import BodyTooLargeError, SseFramer, parse_events
from agent_reach.wire.types import MAX_BODY_BYTES

DEFAULT_URL = "http://127.0.0.1:9000"
TIMEOUT_MARGIN_SECONDS = 2  # the relay enforces the deadline; the client's timeout only detects a hung relay
IDLE_TIMEOUT_SECONDS = 30  # in a stream, the relay sends a keep-alive comment every 10 s
HEALTH_PROBE_TIMEOUT_SECONDS = 10
MIN_UPLOAD_BYTES_PER_SECOND = 16 * 1024
UNKNOWN_OUTCOME_HINT = "The call may have run; verify its outcome before retrying."

_decode_json = msgspec.json.Decoder().decode


class RelayRequest(NamedTuple):
    method: str
    path: str
    body: bytes
    timeout_seconds: float  # across all relays; for a stream, until the first event
    headers: Mapping[str, str] = {}
    is_idempotent: bool = False
    margin_seconds: float = TIMEOUT_MARGIN_SECONDS


class RelayAddress(NamedTuple):
    """A parsed relay URL, with the serialized headers that every request to it carries."""

    url: str
    origin: Origin
    path_prefix: str
    common_headers: str


class RelayClient:
    """Sends requests with one API key to the first available relay of the comma-separated `relay_urls`."""

    def __init__(self, relay_urls: str, api_key: str) -> None:
        self.urls = [url.strip().rstrip("/") for url in relay_urls.split(",") if url.strip()] or [relay_urls]
        api_key = api_key.strip()
        if not re.fullmatch("[!-~]+", api_key):
            cause = "must be printable ASCII with no spaces" if api_key else "is missing"
            raise AccessDenied(f"The API key {cause}. Set AGENT_REACH_KEY, or pass key= to Client.", "unauthenticated")
        self.key_digest = sha256(api_key.encode()).hexdigest()
        # A relay that fails moves to the end.
        self._failover_order = [_parse_relay_url(url, api_key) for url in self.urls]

    async def request_json(self, request: RelayRequest, response_type: Any = Any, *, blocking: bool) -> Any:
        """Send `request`, and return the response body decoded as `response_type`."""
        _, response = await self._send_with_failover(request, blocking=blocking)
        if not isinstance(response, bytes):
            response.close()
            detail = "The response is an event stream; call stream() or astream() instead."
            raise InvalidRequest(detail, "invalid_request", "unknown")
        try:
            return msgspec.json.decode(response or b"null", type=response_type)
        except msgspec.DecodeError as error:
            raise AgentFailed(f"Cannot decode the response: {error}.", "invalid_result", "yes") from None

    async def stream_events(self, request: RelayRequest, *, blocking: bool) -> AsyncGenerator[bytes]:
        """Send `request`, and yield the data of each server-sent event."""
        relay, connection = await self._send_with_failover(request, blocking=blocking)
        if isinstance(connection, bytes):
            raise _build_unexpected_response_error(relay, 200)
        framer = SseFramer()
        try:
            while True:
                connection.deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
                if not (chunk := await connection.read_chunk()):
                    raise ConnectionError("the stream ended without a reach.done event")
                for event_name, data in parse_events(framer.feed_chunk(chunk)):
                    if event_name == b"reach.done":
                        return
                    if event_name == b"reach.error":
                        raise parse_problem(_decode_json(data))
                    yield data
        except BodyTooLargeError:
            cause = ConnectionError(f"an event exceeds {MAX_BODY_BYTES // 2**20} MiB")
            raise _build_connection_error(relay, cause) from None
        except OSError as error:
            raise _build_connection_error(relay, error) from None
        finally:
            connection.close()

    async def _send_with_failover(
        self, request: RelayRequest, *, blocking: bool
    ) -> tuple[RelayAddress, bytes | HttpConnection]:
        """Try the relays in order. Once `request` may have had an effect, fail over only if it is idempotent."""
        failures: list[ReachError] = []
        deadline = time.monotonic() + request.timeout_seconds
        for relay in self._failover_order:
            try:
                return relay, await self._send_to_relay(relay, request, deadline, len(failures), blocking=blocking)
            except ReachError as error:
                if error.problem and error.code != "unavailable":
                    merge_delivery_status(error, failures)
                    raise
                self._failover_order = [*(other for other in self._failover_order if other is not relay), relay]
                if error.delivered != "no" and not (request.is_idempotent and isinstance(error, Unavailable)):
                    raise
                failures.append(error)
        primary_error = max(failures, key=lambda error: (error.delivered != "no", bool(error.problem)))
        if primary_error.delivered != "no" or primary_error.problem:
            raise primary_error
        causes = "; ".join(map(str, failures))
        detail = f"Cannot connect to any relay ({causes}). Check AGENT_REACH_URL, and that the relay is running."
        raise Unavailable(detail, "unavailable")

    async def _send_to_relay(
        self, relay: RelayAddress, request: RelayRequest, deadline: float, failure_count: int, *, blocking: bool
    ) -> bytes | HttpConnection:
        """Return the response body or, for an event stream, the open connection."""
        method, path, body, _, headers, _, margin_seconds = request
        remaining_seconds = max(0, deadline - time.monotonic())
        if failure_count:
            headers = {**headers, "Reach-Timeout-Ms": str(int(remaining_seconds * 1000))}
        connect_timeout_seconds = max(remaining_seconds / (len(self.urls) - failure_count), 0.25)
        io_deadline = time.monotonic() + remaining_seconds + margin_seconds
        try:
            connection = await HttpConnection.acquire(
                relay.origin, connect_timeout_seconds, io_deadline, blocking=blocking
            )
        except OSError as error:
            raise Unavailable(f"{relay.url}: {error.strerror or error}", "unavailable") from None
        extra_headers = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        request_head = (
            f"{method} {relay.path_prefix}{path} HTTP/1.1\r\n"
            f"{relay.common_headers}{extra_headers}Content-Length: {len(body)}\r\n\r\n"
        )
        is_stream = False
        try:
            await connection.send_request(request_head.encode() + body)
            await _wait_for_response_headers(relay, connection, blocking=blocking)
            status, content_type = connection.status, connection.headers.get(b"content-type", b"")
            if is_stream := status == 200 and content_type.startswith(b"text/event-stream"):
                return connection
            response_body = await connection.read_body()
        except OSError as error:
            raise _build_connection_error(relay, error) from None
        finally:
            if not is_stream:
                connection.close()
        if status == 204 or (status < 300 and content_type.startswith(b"application/json")):
            return response_body
        if content_type.startswith(b"application/problem+json"):
            try:
                failure = parse_problem(_decode_json(response_body))
            except (ValueError, LookupError, TypeError):
                raise _build_unexpected_response_error(relay, status) from None
            raise failure
        raise _build_unexpected_response_error(relay, status)


def estimate_upload_seconds(body: bytes) -> float:
    """Return the time to add to a fixed timeout, so that `body` can be uploaded on a slow link."""
    return len(body) / MIN_UPLOAD_BYTES_PER_SECOND


def merge_delivery_status(error: ReachError, earlier_errors: Iterable[ReachError]) -> None:
    """Change `error.delivered` from "no" to "unknown" if an earlier attempt may have been delivered."""
    if error.delivered == "no" and any(earlier_error.delivered != "no" for earlier_error in earlier_errors):
        error.delivered = "unknown"


async def _wait_for_response_headers(relay: RelayAddress, connection: HttpConnection, *, blocking: bool) -> None:
    """Wait for the response headers. A call may take an hour, so probe the relay every `IDLE_TIMEOUT_SECONDS`."""
    deadline = connection.deadline
    while True:
        connection.deadline = min(deadline, time.monotonic() + IDLE_TIMEOUT_SECONDS)
        try:
            await connection.read_headers()
        except TimeoutError:
            if time.monotonic() >= deadline or await _is_unresponsive(relay, blocking=blocking):
                raise
        else:
            connection.deadline = deadline
            return


async def _is_unresponsive(relay: RelayAddress, *, blocking: bool) -> bool:
    """Return whether `GET /healthz` times out.

    A refused connection does not count: the relay may be shutting down and still finishing its calls.
    """
    deadline = time.monotonic() + HEALTH_PROBE_TIMEOUT_SECONDS
    try:
        probe = await HttpConnection.acquire(relay.origin, HEALTH_PROBE_TIMEOUT_SECONDS, deadline, blocking=blocking)
        with closing(probe):
            await probe.send_request(f"GET {relay.path_prefix}/healthz HTTP/1.1\r\n{relay.common_headers}\r\n".encode())
            await probe.read_body()
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


def _parse_relay_url(url: str, api_key: str) -> RelayAddress:
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or re.search(r"[\s?#@]", url):
            raise ValueError
        origin = Origin(parts.hostname, parts.port or (443 if parts.scheme == "https" else 80), parts.scheme == "https")
        host = parts.netloc.encode("idna").decode()
    except ValueError:
        detail = f"relay_url must be an http or https URL, such as {DEFAULT_URL}, not {url!r}."
        raise InvalidRequest(detail, "invalid_request") from None
    common_headers = f"Host: {host}\r\nAuthorization: Bearer {api_key}\r\nContent-Type: application/json\r\n"
    return RelayAddress(url, origin, quote(parts.path, "/%"), common_headers)


def _build_connection_error(relay: RelayAddress, error: Exception) -> ReachError:
    if isinstance(error, TimeoutError):
        return ReachTimeout(f"The request to {relay.url} timed out. {UNKNOWN_OUTCOME_HINT}", "timeout", "unknown")
    return Unavailable(
        f"The connection to {relay.url} failed ({error}). {UNKNOWN_OUTCOME_HINT}", "unavailable", "unknown"
    )


def _build_unexpected_response_error(relay: RelayAddress, status: int) -> ReachError:
    detail = f"{relay.url} returned HTTP {status} with a body that is not from a relay. Check the URL and any proxy."
    return Unavailable(detail, "unavailable", "unknown")
