"""Maps the errors of reading a JSON-RPC response to attempt outcomes, for both MCP and A2A."""

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.sse import BodyTooLargeError
from agent_reach.wire.types import MAX_BODY_BYTES
from protocols.jsonrpc import MalformedResponse
from routing.transports.http_client import ProtocolError

TRANSPORT_ERRORS = ProtocolError, MalformedResponse, BodyTooLargeError


def classify_transport_error(error: ProtocolError | MalformedResponse | BodyTooLargeError) -> tuple[Outcome, str]:
    """Return the outcome and the reason for one of `TRANSPORT_ERRORS`."""
    if isinstance(error, MalformedResponse):
        return Outcome.INVALID_RESULT, f"the response is {error}"
    if isinstance(error, BodyTooLargeError):
        return Outcome.INVALID_RESULT, f"the response exceeds {MAX_BODY_BYTES // 2**20} MiB"
    return Outcome.ERROR, str(error)
