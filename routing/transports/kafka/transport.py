"""Sends a call to its endpoint's Kafka topic, and receives the response on this relay's reply topic.

The modules that import aiokafka are imported on first use, so that only a relay that uses Kafka loads it.
"""

import asyncio
import os
import time
from typing import TYPE_CHECKING

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import PoolMember
from agent_reach.wire.heartbeat import KafkaBrokerConfig
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.call import Call
from routing.table import RoutingTable
from routing.transports.agent_protocol import build_request_headers, read_response
from routing.transports.base import compute_connect_timeout
from routing.transports.http_client import ProtocolError
from routing.transports.kafka import topics

if TYPE_CHECKING:
    from routing.transports.kafka.connection import KafkaConnection

MAX_CONNECT_TIMEOUT_SECONDS = 5.0


class KafkaTransport:
    def __init__(self, table: RoutingTable, heartbeat: RelayHeartbeat) -> None:
        self._table, self._heartbeat = table, heartbeat
        self._connections: list[KafkaConnection] = []  # the last is current; earlier ones still await responses

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))

    async def send(self, call: Call, member: PoolMember, attempt: Attempt) -> None:
        from agent_reach.kafka.envelope import MAX_PAYLOAD_BYTES, EnvelopeCipher, RequestFrame
        from routing.transports.kafka.connection import ProduceError

        channel = self._table.settings.get_channel("mq")
        if channel is None:
            attempt.reason = "the mq channel has been removed"
            return
        if len(call.payload) > MAX_PAYLOAD_BYTES:
            attempt.reason = f"the payload is too large for mq (over {MAX_PAYLOAD_BYTES} bytes)"
            return
        config = topics.get_endpoint_config(member.host.endpoint, channel)
        connection = self._get_connection(config.broker, topics.get_reply_topic(channel, self._heartbeat.name))
        timeout_seconds = compute_connect_timeout(call.deadline - attempt.started_at, MAX_CONNECT_TIMEOUT_SECONDS)
        try:
            await connection.wait_until_ready(config.topic, timeout_seconds)
        except ProduceError as error:
            attempt.reason = str(error)  # a broker failure is not counted against the endpoint
            return
        expires_at = time.time() + call.deadline - time.monotonic()
        headers = build_request_headers(call, member, attempt)
        frame = RequestFrame(expires_at, connection.reply_topic, headers, bytes(call.payload))
        with connection.open_request(config.topic, os.urandom(16), EnvelopeCipher(config.secret)) as request:
            attempt.mark_sent()
            try:
                await request.send(frame)
                await read_response(request, call, attempt)
            except ProduceError as error:
                attempt.mark_declined()
                attempt.reason = str(error)
            except ProtocolError as error:
                attempt.mark_failed(Outcome.ERROR, str(error))

    def _get_connection(self, broker: KafkaBrokerConfig, reply_topic: str) -> "KafkaConnection":
        """Return the current connection, and replace it if the channel's settings have changed."""
        if self._connections:
            current = self._connections[-1]
            if (current.broker, current.reply_topic) == (broker, reply_topic):
                return current
            current.schedule_close()

        from routing.transports.kafka.connection import KafkaConnection

        self._connections = [connection for connection in self._connections if not connection.is_closed]
        self._connections.append(KafkaConnection(broker, reply_topic))
        return self._connections[-1]
