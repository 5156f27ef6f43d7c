"""The transports of one relay. The routing table resolves an endpoint's transports once, when it loads the endpoint."""

from agent_reach.dispatch.pool import EndpointInfo, Transport


class TransportRegistry:
    """Each package's `wiring.py` adds its transports, before the routing table is first loaded."""

    def __init__(self) -> None:
        self._transports_by_protocol: dict[str, dict[str, Transport]] = {}

    def add_transport(self, protocol: str, channel_type: str, transport: Transport) -> None:
        """Use `transport` on the channel `channel_type` for the endpoints that register with `protocol`."""
        self._transports_by_protocol.setdefault(protocol, {})[channel_type] = transport

    def get_transports(self, endpoint: EndpointInfo) -> dict[str, Transport]:
        """Return the transports of `endpoint`, by channel type."""
        return self._transports_by_protocol.get(endpoint.protocol, {})
