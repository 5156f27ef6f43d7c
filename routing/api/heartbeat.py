"""The heartbeat API."""

import time

from msgspec import to_builtins
from msgspec.structs import asdict
from rest_framework.request import Request

from agent_reach.wire.heartbeat import Heartbeat, HeartbeatResponse
from reach_common import validation
from reach_common.errors import Problem
from reach_common.services import Inject
from registry.actions.heartbeats import HeartbeatRecord, HeartbeatWriter
from registry.api.base import ApiView
from routing.in_process_heartbeats import InProcessHeartbeatHandler
from routing.table import RoutingTable
from routing.transports.kafka import topics


class HeartbeatView(ApiView):
    in_process_handler = Inject(InProcessHeartbeatHandler)
    table = Inject(RoutingTable)
    heartbeat_writer = Inject(HeartbeatWriter)

    async def post(self, request: Request, agent_id: str, body: Heartbeat) -> HeartbeatResponse:
        """Report that an endpoint is alive, or that it is shutting down. After a 404, register again.

        The client library also uses this to report its in-process calls, and to get its in-process and mq
        configuration.
        """
        validation.reject_nul_characters({"agent_id": agent_id, "moves": to_builtins(body.moves)})
        status = await self.heartbeat_writer.submit_and_wait(HeartbeatRecord(agent_id, body, self.caller))
        if isinstance(status, Problem):
            raise status
        await self.journal_follower.try_sync_journal()
        route_snapshot = kafka_config = None
        if host := self.table.hosts.get(agent_id):
            if body.batch:
                self.in_process_handler.record_load_report(host, body.batch)
            route_snapshot = self.in_process_handler.build_route_snapshot(host, body) if body.callers else None
            # An admin API key may send another endpoint's heartbeat, but must not receive that endpoint's secret.
            is_own_endpoint = host.endpoint.key_id == self.caller.key_id
            channel = self.table.settings.get_channel("mq")
            if is_own_endpoint and channel and "mq" in host.endpoint.supported_channels:
                kafka_config = topics.get_endpoint_config(host.endpoint, channel)
        return HeartbeatResponse(**asdict(status), now=time.time(), in_process=route_snapshot, mq=kafka_config)
