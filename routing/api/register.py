"""The endpoint registration API."""

from rest_framework.request import Request

from agent_reach.wire.types import Registration, RegistrationStatus
from reach_common.services import Inject
from registry.api.base import ApiView
from routing import upstream_protocols
from routing.table import RoutingTable


class RegisterView(ApiView):
    table = Inject(RoutingTable)

    async def post(self, request: Request, body: Registration) -> RegistrationStatus:
        """Register an endpoint, or replace its registration. The relay discovers what an A2A or MCP server provides."""
        return await upstream_protocols.handle_registration(body, self.caller, self.journal_follower, self.table)
