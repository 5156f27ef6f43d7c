"""Endpoint protocols other than plain HTTP. Apps add theirs to `protocols_by_name` at startup."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from agent_reach.wire.types import Registration, RegistrationStatus
from reach_common import validation
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import ValidationError
from reach_common.http.ssrf import Network
from registry.actions.endpoints import register_endpoint
from registry.auth.key_cache import Caller
from registry.models import Endpoint
from registry.replication.follower import JournalFollower
from routing.table import RoutingTable
from routing.transports.http_client import HttpClient

# One thread: registrations are serialized by the journal lock, and more would starve SQLite's other writers.
registration_executor = DatabaseExecutor("registrations")


class UpstreamProtocol(Protocol):
    """Registers and probes the endpoints that use one protocol, such as MCP or A2A.

    One instance serves the whole process. Calls use the protocol's transport in each relay's `TransportRegistry`.
    """

    async def register_endpoint(
        self, registration: Registration, caller: Caller, denied_networks: Sequence[Network]
    ) -> RegistrationStatus:
        """Discover what `registration.url` provides, and store it.

        The endpoint is probed only if it is stored with a `health_check_url`.
        """

    async def probe_endpoint(self, endpoint: Endpoint, http_client: HttpClient) -> str | None:
        """Return the failure reason, or None if `endpoint` is healthy.

        It may raise ConnectError or ProtocolError. It also runs in Celery workers.
        """


protocols_by_name: dict[str, UpstreamProtocol] = {}


async def handle_registration(
    registration: Registration, caller: Caller, follower: JournalFollower, table: RoutingTable
) -> RegistrationStatus:
    validation.reject_nul_characters(msgspec.to_builtins(registration))
    async with follower.read_your_writes(is_write=True):
        if registration.protocol == "http":
            if not registration.capabilities:
                raise ValidationError("capabilities", "must list at least one tag, unless `protocol` is a2a or mcp.")
            return await registration_executor.run_write(register_endpoint, registration, caller)
        if not registration.url:
            raise ValidationError("url", f"is required for the protocol {registration.protocol}.")
        if set(registration.supported_channels) != {"http"}:
            raise ValidationError("supported_channels", f"must be only http for the protocol {registration.protocol}.")
        protocol = protocols_by_name[registration.protocol]
        return await protocol.register_endpoint(registration, caller, table.denied_networks)
