"""Starts and stops the channels on which a handler receives calls from the relay: HTTP and mq."""

import asyncio
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from agent_reach.concurrency.sync_bridge import wait_until
from agent_reach.errors import InvalidRequest
from agent_reach.handlers.handler import Handler
from agent_reach.service_status import ServiceStatus
from agent_reach.wire.heartbeat import KafkaEndpointConfig
from agent_reach.wire.types import Registration

if TYPE_CHECKING:  # imported on demand, because aiohttp is slow to import and aiokafka is optional
    from agent_reach.provider.http_server import HandlerHttpServer
    from agent_reach.provider.kafka_consumer import KafkaCallConsumer

# Other relays learn of a drain within 250 ms. The endpoint accepts calls until none has arrived for the quiet period.
QUIET_PERIOD_SECONDS = 0.5
MAX_QUIET_WAIT_SECONDS = 2.0


class BindAddress(NamedTuple):
    advertise_host: str | None
    port: int


def import_channel_modules(channels: Sequence[str]) -> None:
    """Import in the caller's thread. On the background thread, a fork could copy a partially imported module."""
    if "http" in channels:
        import_module("agent_reach.provider.http_server")
    if "mq" in channels:
        try:
            import_module("agent_reach.provider.kafka_consumer")
        except ImportError as error:
            detail = f"The mq channel requires agent-reach-client[kafka]: {error}"
            raise InvalidRequest(detail, "invalid_request") from None


class ChannelServers:
    """The HTTP server and the Kafka consumer of one handler."""

    def __init__(self, handler: Handler, status: ServiceStatus, get_relay_time: Callable[[], float]) -> None:
        self._handler, self._status, self._get_relay_time = handler, status, get_relay_time
        self._http_server: HandlerHttpServer | None = None
        self._kafka_consumer: KafkaCallConsumer | None = None

    @property
    def is_ready(self) -> bool:
        return not self._kafka_consumer or self._kafka_consumer.is_ready

    async def start_http_server(
        self, endpoint: Registration, address: BindAddress, relay_urls: Sequence[str]
    ) -> Registration:
        """Start the HTTP server if `endpoint` needs one, and return `endpoint` with the URLs to register."""
        if self._http_server:
            return endpoint
        if "http" not in endpoint.supported_channels:
            return replace(endpoint, url=None)
        from agent_reach.provider.http_server import HandlerHttpServer

        host, port = address
        if configured_url := endpoint.url or endpoint.health_check_url:
            try:
                url_parts = urlsplit(configured_url)
                host, port = url_parts.hostname, port or url_parts.port or 80
            except ValueError as error:
                raise InvalidRequest(f"Invalid endpoint URL {configured_url}: {error}", "invalid_request") from None
        server = HandlerHttpServer(self._handler, endpoint.auth_token or "")
        origin = await server.start(relay_urls, host, port)
        self._http_server = server
        health_check_url = endpoint.health_check_url or configured_url or str(origin / "healthz")
        return replace(endpoint, health_check_url=health_check_url)

    def configure_kafka_consumer(self, config: KafkaEndpointConfig) -> None:
        if self._kafka_consumer:
            self._kafka_consumer.apply_config(config)
            return
        from agent_reach.provider.kafka_consumer import KafkaCallConsumer

        self._kafka_consumer = KafkaCallConsumer(config, self._handler, self._get_relay_time, self._status)

    def pause_kafka_consumer(self) -> None:
        if self._kafka_consumer:
            self._kafka_consumer.pause()

    async def stop_accepting(self) -> None:
        """Stop accepting calls once the relays have stopped sending them, or after `MAX_QUIET_WAIT_SECONDS`."""
        deadline = time.monotonic() + MAX_QUIET_WAIT_SECONDS
        await wait_until(lambda: self._is_quiet() or time.monotonic() >= deadline)
        for server in self._get_servers():
            await server.stop_accepting()

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self._get_servers()))

    def _is_quiet(self) -> bool:
        return all(time.monotonic() - server.last_call_at > QUIET_PERIOD_SECONDS for server in self._get_servers())

    def _get_servers(self) -> "list[HandlerHttpServer | KafkaCallConsumer]":
        return [server for server in (self._http_server, self._kafka_consumer) if server]
