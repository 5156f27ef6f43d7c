"""The gRPC adapter: calls one unary method, with message types from server reflection or a descriptor set."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from reach_common.errors import ValidationError
from reach_common.http import ssrf
from toolbox.adapters import addresses
from toolbox.adapters.background import Once, Threads
from toolbox.adapters.base import Adapter, ToolAttempt
from toolbox.adapters.grpc.spec import GrpcSpec

if TYPE_CHECKING:
    from toolbox.adapters.grpc.client import GrpcClient


class GrpcAdapter(Adapter[GrpcSpec, dict[str, Any]]):
    Spec = GrpcSpec
    supports_query_auth = False

    def __init__(self, spec: GrpcSpec, input_schema: dict[str, Any]) -> None:
        super().__init__(spec, input_schema)
        self._threads = Threads()
        self._client: Once[GrpcClient] = Once("loading gRPC", lambda _: self._threads.run(self._create_client))

    def validate_spec(self) -> None:
        if self.spec.descriptor_set:
            from toolbox.adapters.grpc.codec import MethodCodec

            MethodCodec.from_descriptor_set(self.spec.method, self.spec.descriptor_set)

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        parts = addresses.parse_endpoint(self.spec.endpoint, ("grpc", "grpcs"), "grpc://host:port, or grpcs:// for TLS")
        if "@" in parts.netloc or parts.path.strip("/") or parts.query:
            raise ValidationError("endpoint", "must contain only a host and a port.")
        addresses.validate_host(self.spec.endpoint, denied_networks)

    async def send(self, prepared: dict[str, Any], tool_attempt: ToolAttempt) -> Raw:
        client = await self._client.get(tool_attempt)
        return await client.call_method(prepared, tool_attempt)

    async def close(self) -> None:
        if client := self._client.value:
            await client.close()
        self._threads.close()

    def _create_client(self) -> "GrpcClient":
        from toolbox.adapters.grpc.client import GrpcClient

        return GrpcClient(self.spec, self._threads)
