"""The HTTP transport. Any service that accepts a JSON POST can be an agent."""

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import PoolMember
from routing.call import Call
from routing.transports.agent_protocol import build_request_headers, read_response
from routing.transports.connector import UpstreamConnector
from routing.transports.http_client import ProtocolError


class HttpTransport:
    def __init__(self, connector: UpstreamConnector) -> None:
        self._connector = connector

    async def send(self, call: Call, member: PoolMember, attempt: Attempt) -> None:
        token = member.host.token  # read before any await, so that it matches attempt.secrets
        connection = await self._connector.open_connection(member.host.endpoint.url, call.deadline, attempt)
        if connection is None:
            return
        try:
            headers = build_request_headers(call, member, attempt)
            if token:
                headers["Authorization"] = f"Bearer {token}"
            attempt.mark_sent()
            response = await connection.send("POST", headers, memoryview(call.request.payload))
            await read_response(response, call, attempt)
        except ProtocolError as error:
            attempt.mark_failed(Outcome.ERROR, str(error))
        finally:
            connection.close()
