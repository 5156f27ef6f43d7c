"""HTTP requests for the REST, GraphQL and SOAP adapters, sent through the relay's SSRF-checked client."""

from collections.abc import Mapping
from email.message import Message
from typing import Any, NamedTuple
from urllib.parse import unquote_plus, urlencode

from multidict import CIMultiDict
from yarl import URL

from agent_reach.dispatch.outcome import GATEWAY_ERROR_STATUSES, Outcome, classify_http_status
from agent_reach.wire import json_validation
from agent_reach.wire.sse import BodyTooLargeError
from agent_reach.wire.types import MAX_BODY_BYTES
from routing.transports.agent_protocol import MAX_ERROR_BYTES, get_retry_after_seconds
from routing.transports.http_client import ProtocolError
from toolbox.adapters.base import AuthParameter, ToolAttempt, UpstreamError, UpstreamRejection


class HttpRequest(NamedTuple):
    method: str
    origin: str
    target: str  # the percent-encoded path and query
    headers: Mapping[str, str]
    body: bytes = b""

    @classmethod
    def from_url(cls, method: str, url: str, headers: Mapping[str, str], body: bytes = b"") -> "HttpRequest":
        parsed_url = URL(url)
        return cls(method, str(parsed_url.origin()), parsed_url.raw_path_qs, headers, body)


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self) -> str:
        """The decoded body. Raises `ValueError` or `LookupError` if it cannot be decoded."""
        content_type = Message()
        content_type["Content-Type"] = self.headers.get("Content-Type", "")
        return self.body.decode(content_type.get_content_charset("utf-8-sig"))

    def get_error_body(self) -> Any:
        """Return the body to show the caller of a rejected call: JSON if valid, or else truncated text."""
        try:
            if len(self.body) > MAX_ERROR_BYTES:
                return self.text[:MAX_ERROR_BYTES]
            return json_validation.validate_json(self.body)
        except (ValueError, LookupError):
            return self.body[:MAX_ERROR_BYTES].decode(errors="replace")


async def send_authenticated(
    request: HttpRequest, tool_attempt: ToolAttempt, *, marks_sent: bool = True
) -> HttpResponse:
    """Send `request` with the tool's credential. If an OAuth token is rejected, retry once with a new one.

    Pass `marks_sent=False` for a preparatory request, such as fetching a WSDL, which does not deliver the call.
    """
    auth_parameter = await tool_attempt.get_auth_parameter()
    response = await send_request(add_auth_parameter(request, auth_parameter), tool_attempt, marks_sent)
    if response.status == 401 and (auth_parameter := await tool_attempt.renew_auth_parameter(auth_parameter)):
        return await send_request(add_auth_parameter(request, auth_parameter), tool_attempt, marks_sent)
    return response


async def send_request(request: HttpRequest, tool_attempt: ToolAttempt, marks_sent: bool) -> HttpResponse:
    """Send `request` once and read the response. If `marks_sent` is true, record that the call may have run."""
    connection = await tool_attempt.open_connection(request.origin)
    try:
        if marks_sent:
            tool_attempt.mark_sent()
        headers = {"User-Agent": "Agent-Reach", "traceparent": tool_attempt.traceparent, **request.headers}
        response = await connection.send(request.method, headers, request.body, request.target)
        body = b"" if request.method == "HEAD" else await response.read(MAX_BODY_BYTES)
        return HttpResponse(response.status, response.headers, body)
    except ProtocolError as error:
        raise UpstreamError(str(error)) from None
    except BodyTooLargeError:
        reason = f"the response exceeds {MAX_BODY_BYTES // 2**20} MiB"
        raise UpstreamError(reason, Outcome.INVALID_RESULT, has_response=marks_sent) from None
    finally:
        connection.close()


def raise_for_status(response: HttpResponse, tool_attempt: ToolAttempt) -> None:
    """Raise `UpstreamRejection` or `UpstreamError` unless the status is 2xx.

    Unlike an agent's 401 or 404, a tool's concerns the call and not the endpoint, so it is returned to the caller.
    """
    status = response.status
    outcome, reason = classify_http_status(status, misconfiguration_reasons={})
    if outcome is Outcome.OK:
        return
    tool_attempt.attempt.upstream_status = status
    tool_attempt.attempt.retry_after_seconds = get_retry_after_seconds(status, response.headers)
    if outcome is Outcome.REJECTED:
        raise UpstreamRejection(response.get_error_body(), status)
    raise UpstreamError(reason, outcome, has_response=status not in GATEWAY_ERROR_STATUSES)


def add_auth_parameter(request: HttpRequest, auth_parameter: AuthParameter | None) -> HttpRequest:
    """Return `request` with `auth_parameter`, which replaces any header or query parameter of the same name."""
    if auth_parameter is None:
        return request
    if auth_parameter.in_query:
        path, _, query = request.target.partition("?")
        pairs = [
            pair for pair in query.split("&") if pair and unquote_plus(pair.partition("=")[0]) != auth_parameter.name
        ]
        pairs.append(urlencode({auth_parameter.name: auth_parameter.value}))
        return request._replace(target=f"{path}?{'&'.join(pairs)}")
    headers = CIMultiDict(request.headers)
    headers[auth_parameter.name] = auth_parameter.value
    return HttpRequest(request.method, request.origin, request.target, headers, request.body)
