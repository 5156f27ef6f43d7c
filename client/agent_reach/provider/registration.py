"""Registers an endpoint, sends its heartbeats and deregisters it. Runs on the background loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote

import msgspec

from agent_reach.concurrency.background_loop import get_background_loop
from agent_reach.concurrency.backoff import INITIAL_BACKOFF_SECONDS, generate_backoff_delays
from agent_reach.errors import InvalidRequest, ReachError, ReachTimeout, Unavailable
from agent_reach.handlers.active_calls import DEFAULT_DRAIN_SECONDS, wait_for_calls
from agent_reach.handlers.handler import Handler
from agent_reach.lifecycle import register_multiprocessing_finalizer
from agent_reach.local_dispatch.dispatcher import local_dispatcher
from agent_reach.local_dispatch.endpoint import AcceptedCalls, LocalEndpoint
from agent_reach.provider.channels import BindAddress, ChannelServers
from agent_reach.relay_client import RelayClient, RelayRequest
from agent_reach.service_status import ServiceStatus
from agent_reach.wire.heartbeat import Heartbeat, HeartbeatResponse
from agent_reach.wire.types import Registration

REQUEST_TIMEOUT_SECONDS = 8
DRAINING_REQUEST_TIMEOUT_SECONDS = 3
DEREGISTRATION_TIMEOUT_SECONDS = 3  # for the final load reports, and again for the DELETE
REJECTION_BACKOFF_SECONDS = 10.0
API_KEY_PROPAGATION_SECONDS = 1.0  # until every relay knows an API key that one of them has just created

logger = logging.getLogger("agent_reach")


class RegistrationClient:
    """The BackgroundService of one endpoint.

    With `is_forked`, it only reports in-process calls: the parent process owns the registration.
    """

    def __init__(
        self,
        endpoint: Registration,
        handler: Handler | None,
        address: BindAddress,
        relay_client: RelayClient,
        *,
        is_forked: bool = False,
    ) -> None:
        self.endpoint = endpoint
        self.pending_capabilities: list[str] = []
        self.status = ServiceStatus(f"Registration of {endpoint.agent_id}", relay_client.urls)
        self.is_started = False
        self._handler, self._address, self._relay_client, self._is_forked = handler, address, relay_client, is_forked
        self._path = f"/api/endpoints/{quote(str(endpoint.agent_id), safe='')}"
        self._is_registered = is_forked
        self._is_draining = self._is_stopping = False
        self._closing_call_id: str | None = None  # the call whose handler called `close`
        self._keeps_in_process_calls = False
        self._heartbeat_timeout: asyncio.Timeout | None = None
        self._heartbeat_requested, self._stopped = asyncio.Event(), asyncio.Event()
        self._heartbeat_callbacks: list[Callable[[], object]] = []  # called after the next heartbeat
        self._rejected_capabilities: dict[str, str] = {}
        self._start_lock = threading.Lock()
        self._local_endpoint: LocalEndpoint | None = None
        self._channels: ChannelServers | None = None
        if handler:
            self._local_endpoint = LocalEndpoint(
                endpoint, handler, relay_client, self._request_heartbeat_threadsafe, local_dispatcher.lock
            )
            self._channels = ChannelServers(handler, self.status, self._local_endpoint.get_relay_time)
            if not is_forked:
                local_dispatcher.add_endpoint(self._local_endpoint)

    def start(self) -> None:
        """Start sending heartbeats. Thread-safe and idempotent."""
        if self._start_lock.acquire(blocking=False):
            self.is_started = True
            register_multiprocessing_finalizer()
            get_background_loop().start_task(self._run_until_stopped(), self._handle_task_done)

    def copy_for_child_process(self) -> Self:
        handler = self._handler and self._handler.copy_for_child_process()
        child = type(self)(self.endpoint, handler, self._address, self._relay_client, is_forked=True)
        child.pending_capabilities = self.pending_capabilities
        child.status.mark_ready()
        if child._local_endpoint and self._local_endpoint:
            child._local_endpoint.inherit_snapshot(self._local_endpoint)
            local_dispatcher.add_endpoint(child._local_endpoint)
        return child

    def keep_in_process_calls(self) -> None:
        """Serve in-process calls during the next shutdown, and for `DEFAULT_DRAIN_SECONDS` after it."""
        self._keeps_in_process_calls = True

    async def drain(self, excluded_call_id: str | None, *, accept_nested_calls: bool) -> None:
        """Stop accepting calls, and wait for each one in flight except `excluded_call_id` until its deadline."""
        self._is_draining, self._closing_call_id = True, excluded_call_id or self._closing_call_id
        if self._local_endpoint and not self._keeps_in_process_calls:
            self._local_endpoint.accepted_calls = AcceptedCalls.NESTED if accept_nested_calls else AcceptedCalls.NONE
        if not self.is_started or self._is_stopping:
            return
        if self._is_registered and not self._is_forked:
            heartbeat_sent = asyncio.Event()
            self._request_heartbeat(heartbeat_sent.set)
            with suppress(TimeoutError):
                async with asyncio.timeout(DRAINING_REQUEST_TIMEOUT_SECONDS):
                    await heartbeat_sent.wait()
        if (handler := self._handler) and self._channels:
            await self._channels.stop_accepting()
            await wait_for_calls(
                handler.active_calls, excluded_call_id, lambda: handler.is_blocked_by_close or self._is_stopping
            )

    async def stop(self) -> None:
        """Stop the heartbeats, deregister and close the channels."""
        if not self._is_stopping:
            self._is_stopping = True
            loop = asyncio.get_running_loop()
            if self._local_endpoint and self._keeps_in_process_calls:
                loop.call_later(DEFAULT_DRAIN_SECONDS, local_dispatcher.remove_endpoint, self._local_endpoint)
            elif self._local_endpoint:
                local_dispatcher.remove_endpoint(self._local_endpoint)
            if self._heartbeat_timeout:  # a registration in flight must complete before it can be deleted
                timeout_seconds = 0 if self._is_registered else DEREGISTRATION_TIMEOUT_SECONDS
                self._heartbeat_timeout.reschedule(loop.time() + timeout_seconds)
            self._heartbeat_requested.set()
        if self.is_started:
            await self._stopped.wait()

    def _request_heartbeat_threadsafe(self, on_done: Callable[[], object] | None) -> None:
        self.start()
        get_background_loop().loop.call_soon_threadsafe(self._request_heartbeat, on_done)

    def _request_heartbeat(self, on_done: Callable[[], object] | None) -> None:
        """Request an immediate heartbeat, and call `on_done` after it."""
        if on_done:
            self._heartbeat_callbacks.append(on_done)
        self._heartbeat_requested.set()

    async def _run_until_stopped(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as self._heartbeat_timeout:  # `stop` sets the deadline
                try:
                    await self._run_heartbeat_loop()
                finally:
                    self._heartbeat_timeout = None
        if self._is_registered:
            await self._flush_load_reports()
            if not self._is_forked:
                await self._deregister_endpoint()
        await self._stop_channels()

    async def _run_heartbeat_loop(self) -> None:
        backoff_delays = generate_backoff_delays()
        api_key_propagated_at = time.monotonic() + API_KEY_PROPAGATION_SECONDS
        while not self._is_stopping:
            self._heartbeat_requested.clear()
            callbacks, self._heartbeat_callbacks = self._heartbeat_callbacks, []
            key_digests = self._local_endpoint and self._local_endpoint.caller_key_digests
            try:
                delay_seconds = await self._sync_registration()
                backoff_delays = generate_backoff_delays()
            except (Unavailable, ReachTimeout, OSError, msgspec.ValidationError) as error:
                self.status.record_transient_error("relay", str(error))
                delay_seconds = next(backoff_delays)
            except ReachError as error:
                if error.code == "unauthenticated" and time.monotonic() < api_key_propagated_at:
                    await asyncio.sleep(INITIAL_BACKOFF_SECONDS)
                    self._heartbeat_callbacks += callbacks
                    continue
                self._handle_rejection(error)
                delay_seconds = REJECTION_BACKOFF_SECONDS
            if self._local_endpoint and self._local_endpoint.caller_key_digests is key_digests:
                self._local_endpoint.is_refresh_pending = False
            for callback in callbacks:
                callback()
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_seconds):
                    await self._heartbeat_requested.wait()

    def _handle_rejection(self, error: ReachError) -> None:
        if not self._is_draining:
            message = f"The relay rejected the registration of {self.endpoint.agent_id}: {error}"
            self.status.log_once(message, logging.ERROR)
        if self._local_endpoint and self._channels:
            local_dispatcher.apply_snapshot(self._local_endpoint, None)
            if error.code == "unauthenticated":
                self._local_endpoint.abort_all_calls()
            self._channels.pause_kafka_consumer()  # another process may now own the topic
        self.status.mark_rejected(error)

    async def _sync_registration(self) -> float:
        """Register if needed, send a heartbeat, and return the seconds until the next one."""
        if self._is_registered:
            try:
                return self._apply_heartbeat_response(await self._send_heartbeat())
            except ReachError as error:
                if error.code != "not_found" or self._is_forked or self._is_draining:
                    raise
        if self._channels:
            relay_urls = self._relay_client.urls
            self.endpoint = await self._channels.start_http_server(self.endpoint, self._address, relay_urls)
        self._is_registered = False
        await self._post_json("/api/register", self.endpoint)
        self._is_registered = True
        return self._apply_heartbeat_response(await self._send_heartbeat())

    async def _send_heartbeat(self, *, reports_only: bool = False) -> HeartbeatResponse:
        heartbeat = Heartbeat(
            self.endpoint.instance_id, leaving=self._is_draining, only_reports=reports_only or self._is_forked
        )
        if self._local_endpoint:
            heartbeat = self._local_endpoint.add_heartbeat_fields(heartbeat)
        sent_at = time.time()
        response = msgspec.convert(await self._post_json(f"{self._path}/heartbeat", heartbeat), HeartbeatResponse)
        if self._local_endpoint:
            if not reports_only:  # first, or a caller whose call is aborted below could start another
                local_dispatcher.apply_snapshot(self._local_endpoint, response.in_process)
            self._local_endpoint.acknowledge_heartbeat(heartbeat, response, sent_at)
        return response

    async def _post_json(self, path: str, body: msgspec.Struct) -> Any:
        timeout_seconds = DRAINING_REQUEST_TIMEOUT_SECONDS if self._is_draining else REQUEST_TIMEOUT_SECONDS
        request = RelayRequest("POST", path, msgspec.json.encode(body), timeout_seconds)
        return await self._relay_client.request_json(request, blocking=False)

    def _apply_heartbeat_response(self, response: HeartbeatResponse) -> float:
        """Update the local state from `response`, and return the seconds until the next heartbeat."""
        self.status.clear_rejection()
        self._update_capability_statuses(response)
        interval_seconds = response.heartbeat_seconds
        if self._local_endpoint and response.in_process:
            interval_seconds = min(interval_seconds, self._local_endpoint.get_max_snapshot_age_seconds())
        uses_kafka = "mq" in self.endpoint.supported_channels and not (self._is_forked or self._is_draining)
        if uses_kafka and self._channels:
            if response.mq:
                self._channels.configure_kafka_consumer(response.mq)
            else:
                self.status.log_once(f"{response.agent_id} supports mq, but the relay has no mq channel configured.")
        if not self._channels or self._channels.is_ready:
            self.status.mark_ready()
        return interval_seconds

    def _update_capability_statuses(self, response: HeartbeatResponse) -> None:
        pending, rejected = response.pending_capabilities, response.rejected_capabilities
        if (pending, rejected) != (self.pending_capabilities, self._rejected_capabilities):
            self.status.reset_logged_messages()
        self.pending_capabilities, self._rejected_capabilities = pending, rejected
        for capability in pending:
            self.status.log_once(
                f"Capability {capability} is pending: {response.agent_id} receives no calls for it until an operator "
                "approves it."
            )
        for capability, reason in rejected.items():
            self.status.log_once(f"An operator rejected capability {capability} for {response.agent_id}: {reason}")

    async def _flush_load_reports(self) -> None:
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(DEREGISTRATION_TIMEOUT_SECONDS):
                while self._local_endpoint and self._local_endpoint.report_buffer.get_next_report():
                    await self._send_heartbeat(reports_only=True)

    async def _deregister_endpoint(self) -> None:
        path = f"{self._path}?instance_id={quote(self.endpoint.instance_id or '')}"
        request = RelayRequest(
            "DELETE", path, b"", DEREGISTRATION_TIMEOUT_SECONDS, is_idempotent=True, margin_seconds=0
        )
        with suppress(ReachError):
            await self._relay_client.request_json(request, blocking=False)

    async def _stop_channels(self) -> None:
        """Stop the channels. If `close` blocks the thread or loop of a call, stop them after that call instead."""
        handler, channels = self._handler, self._channels
        if not (handler and channels):
            return

        async def stop_after_calls() -> None:
            await wait_for_calls(handler.active_calls)
            await channels.stop()

        calls = handler.active_calls.copy().values()
        if any(handler.is_blocked_by_close or call.id == self._closing_call_id for call in calls):
            get_background_loop().start_task(stop_after_calls())
        else:
            await channels.stop()

    def _handle_task_done(self, error: Exception | None) -> None:
        if error:
            agent_id = self.endpoint.agent_id
            logger.error("Registration of %s failed with an unexpected error", agent_id, exc_info=error)
            detail = f"Registration of {agent_id} failed: {error!r}"
            self.status.mark_rejected(InvalidRequest(detail, "invalid_request"))
        self._stopped.set()
