import pytest

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.sse import BodyTooLargeError
from protocols.jsonrpc import ErrorObject, MalformedResponse
from protocols.mcp.client.rpc import RpcResponse
from protocols.mcp.wire import ListToolsResult
from protocols.transport_errors import classify_transport_error
from routing.transports.http_client import ProtocolError
from toolbox.adapters.base import UpstreamError


@pytest.mark.parametrize(
    ("error", "expected_outcome"),
    [
        (ProtocolError("connection closed"), Outcome.ERROR),
        (MalformedResponse("not JSON"), Outcome.INVALID_RESULT),
        (BodyTooLargeError(), Outcome.INVALID_RESULT),
    ],
)
def test_transport_error_has_its_outcome(error, expected_outcome):
    assert classify_transport_error(error)[0] is expected_outcome


@pytest.mark.parametrize(
    ("status", "error_code", "expected_outcome"),
    [
        (200, -32602, Outcome.REJECTED),
        (200, -32603, Outcome.ERROR),
        (200, 0, Outcome.ERROR),
        (302, None, Outcome.MISADDRESSED),
        (400, None, Outcome.REJECTED),
        (400, -32603, Outcome.ERROR),
        (401, None, Outcome.MISADDRESSED),
        (429, -32603, Outcome.THROTTLED),
        (500, -32602, Outcome.ERROR),
    ],
)
def test_mcp_error_response_has_its_outcome(status, error_code, expected_outcome):
    response = RpcResponse(status, error=None if error_code is None else ErrorObject(error_code))
    assert response.classify_failure()[0] is expected_outcome


def test_rejection_of_a_request_that_the_relay_built_is_a_server_error():
    with pytest.raises(UpstreamError) as raised:
        RpcResponse(400, error=ErrorObject(-32602)).decode_result(ListToolsResult)
    assert raised.value.outcome is Outcome.ERROR
