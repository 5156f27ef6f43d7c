"""The client behind a gRPC tool: connection management, server reflection and unary calls."""

import asyncio
import ssl
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from grpc_reflection.v1alpha import reflection_pb2
from msgspec import Raw

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire.types import MAX_BODY_BYTES, MAX_DEADLINE_MS
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from routing.transports.connector import MAX_CONNECT_TIMEOUT_SECONDS
from toolbox.adapters.background import Once, Threads
from toolbox.adapters.base import AuthParameter, ToolAttempt, UpstreamError, UpstreamRejection
from toolbox.adapters.grpc.codec import WELL_KNOWN_FILES, MethodCodec, parse_file_descriptor
from toolbox.adapters.grpc.spec import GrpcSpec
from toolbox.adapters.resolver import resolve_allowed_addresses

ChannelState, StatusCode = grpc.ChannelConnectivity, grpc.StatusCode

CHANNEL_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.use_local_subchannel_pool": 1,  # or a new channel would inherit an old one's reconnect backoff
    # Keepalive also sets TCP_USER_TIMEOUT, which detects a dead host. Servers allow one ping per 5 minutes.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.max_receive_message_length": MAX_BODY_BYTES,
    "grpc.primary_user_agent": "Agent-Reach",
}
# Codes that gRPC's own HTTP mapping translates to 4xx.
REJECTION_CODES = {
    StatusCode.INVALID_ARGUMENT,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.OUT_OF_RANGE,
    StatusCode.NOT_FOUND,
    StatusCode.ALREADY_EXISTS,
    StatusCode.ABORTED,
    StatusCode.PERMISSION_DENIED,
    StatusCode.UNAUTHENTICATED,
}
OUTCOME_BY_CODE = {
    StatusCode.RESOURCE_EXHAUSTED: Outcome.THROTTLED,
    StatusCode.UNIMPLEMENTED: Outcome.MISADDRESSED,
    StatusCode.DEADLINE_EXCEEDED: Outcome.TIMEOUT,
}
# gRPC can raise these without a response.
POSSIBLY_LOCAL_CODES = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED)


class GrpcClient:
    def __init__(self, spec: GrpcSpec, threads: Threads) -> None:
        """Load the CA certificates and the descriptor set. This blocks, so call it in `threads`."""
        self._spec, self._threads, self._url = spec, threads, urlsplit(spec.endpoint)
        self._tls_credentials = None
        if self._url.scheme == "grpcs":  # trust the same CAs as the relay's HTTPS client
            ca_file = ssl.get_default_verify_paths().cafile
            self._tls_credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
        self._configured_codec = (
            MethodCodec.from_descriptor_set(spec.method, spec.descriptor_set) if spec.descriptor_set else None
        )
        self._channel: Once[Any] = Once("connecting", self._open_channel)
        self._reflected_codec: Once[MethodCodec] = Once("server reflection", self._load_reflected_codec)
        self._denied_networks: Sequence[ssrf.Network] = ()  # those that the channel's address was checked against

    async def call_method(self, arguments: dict[str, Any], tool_attempt: ToolAttempt) -> Raw:
        self._drop_stale_channel(tool_attempt)
        codec = self._configured_codec or await self._reflected_codec.get(tool_attempt)
        request = await self._threads.run(codec.encode_request, arguments)
        auth_parameter = await tool_attempt.get_auth_parameter()
        response = await self._send_request(request, tool_attempt, auth_parameter)
        if _is_unauthenticated(response) and (new_token := await tool_attempt.renew_auth_parameter(auth_parameter)):
            response = await self._send_request(request, tool_attempt, new_token)
        if isinstance(response, grpc.aio.AioRpcError):
            if response.code() is StatusCode.DEADLINE_EXCEEDED:
                await tool_attempt.wait_for_imminent_deadline()
            raise _translate_status(response.code(), response.details() or "")
        return await self._threads.run(codec.decode_response, response)

    async def close(self) -> None:
        if self._channel.value:
            await self._channel.value.close()

    async def _send_request(
        self, request: bytes, tool_attempt: ToolAttempt, auth_parameter: AuthParameter | None
    ) -> Any:
        """Send `request` once. Return the serialized response, or the `AioRpcError`."""
        metadata = _build_metadata(auth_parameter, tool_attempt)
        self._drop_stale_channel(tool_attempt)
        stub = (await self._channel.get(tool_attempt)).unary_unary(f"/{self._spec.method}")
        tool_attempt.mark_sent()
        try:
            return await stub(request, timeout=tool_attempt.remaining_seconds, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            return error

    def _drop_stale_channel(self, tool_attempt: ToolAttempt) -> None:
        """Discard the channel and the reflected codec if the connection was lost or the denied networks changed.

        gRPC must not reconnect by itself: the host name may now resolve to another address, and the service may be a
        new version.
        """
        channel = self._channel.value
        if channel is None:
            return
        if channel.get_state() is not ChannelState.READY or self._denied_networks is not tool_attempt.denied_networks:
            self._channel.value = self._reflected_codec.value = None
            tool_attempt.context.background_tasks.start(channel.close(grace=MAX_DEADLINE_MS / 1000))

    async def _open_channel(self, tool_attempt: ToolAttempt) -> Any:
        """Return a connected channel.

        Connect before the call, because an UNAVAILABLE status does not tell whether the request was sent.
        """
        self._denied_networks = tool_attempt.denied_networks
        port = self._url.port or (443 if self._tls_credentials else 80)
        options = [*CHANNEL_OPTIONS.items(), ("grpc.default_authority", self._url.netloc)]
        addresses = await self._threads.run(resolve_allowed_addresses, self._url.hostname, self._denied_networks)
        for address in addresses:
            target = f"ipv6:[{address}]:{port}" if ":" in address else f"ipv4:{address}:{port}"
            if self._tls_credentials:
                channel = grpc.aio.secure_channel(target, self._tls_credentials, options)
            else:
                channel = grpc.aio.insecure_channel(target, options)
            async with AsyncExitStack() as cleanup_on_failure:
                cleanup_on_failure.push_async_callback(channel.close)
                if await _try_connect(channel):
                    cleanup_on_failure.pop_all()
                    return channel
        raise UpstreamError(f"could not connect{' with TLS' if self._tls_credentials else ''}", Outcome.UNREACHABLE)

    async def _load_reflected_codec(self, tool_attempt: ToolAttempt) -> MethodCodec:
        """Fetch the service's file descriptor and its dependencies by server reflection, and build the codec."""
        files: dict[str, Any] = {}
        query: dict[str, str] | None = {"file_containing_symbol": self._spec.method.partition("/")[0]}
        while query:
            serialized_files = await self._query_reflection(query, tool_attempt)
            received_files: list[Any] = await self._threads.run(list, map(parse_file_descriptor, serialized_files))
            if not any(file.name not in files for file in received_files):
                raise UpstreamError(
                    f"server reflection did not find {next(iter(query.values()))}", Outcome.MISADDRESSED
                )
            files |= {file.name: file for file in received_files}
            missing_names = {name for file in files.values() for name in file.dependency} - {*files, *WELL_KNOWN_FILES}
            query = {"file_by_filename": min(missing_names)} if missing_names else None
        try:
            return await self._threads.run(MethodCodec, self._spec.method, files.values())
        except ValidationError as error:
            raise UpstreamError(error.detail.removesuffix("."), Outcome.MISADDRESSED) from None

    async def _query_reflection(self, query: dict[str, str], tool_attempt: ToolAttempt) -> list[bytes]:
        """Send one reflection request, and return the serialized file descriptors."""
        channel, credential = await self._channel.get(tool_attempt), tool_attempt.credential
        auth_parameter = await tool_attempt.get_auth_parameter()
        request = reflection_pb2.ServerReflectionRequest(**query).SerializeToString()
        for version in ("v1", "v1alpha"):  # both versions have the same wire format
            # The method is client-streaming, but grpc.aio reports INTERNAL if a fast rejection precedes the write.
            stub = channel.unary_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
            call = stub(
                request, timeout=tool_attempt.remaining_seconds, metadata=_build_metadata(auth_parameter, tool_attempt)
            )
            try:
                async for raw_response in call:
                    response = reflection_pb2.ServerReflectionResponse.FromString(raw_response)
                    return list(response.file_descriptor_response.file_descriptor_proto)
            except grpc.aio.AioRpcError as error:
                if _is_unauthenticated(error) and credential and auth_parameter:
                    credential.invalidate_token(auth_parameter)
                if error.code() is not StatusCode.UNIMPLEMENTED:
                    raise UpstreamError(
                        f"server reflection returned {error.code().name}", Outcome.MISADDRESSED
                    ) from None
            finally:
                call.cancel()
        raise UpstreamError("server reflection is not implemented; set descriptor_set", Outcome.MISADDRESSED)


async def _try_connect(channel: Any) -> bool:
    """Return whether `channel` became ready within `MAX_CONNECT_TIMEOUT_SECONDS`."""
    try:
        async with asyncio.timeout(MAX_CONNECT_TIMEOUT_SECONDS):
            while (state := channel.get_state(try_to_connect=True)) in (ChannelState.IDLE, ChannelState.CONNECTING):
                await channel.wait_for_state_change(state)
    except TimeoutError:
        return False
    return state is ChannelState.READY


def _is_unauthenticated(response: Any) -> bool:
    return isinstance(response, grpc.aio.AioRpcError) and response.code() is StatusCode.UNAUTHENTICATED


def _build_metadata(auth_parameter: AuthParameter | None, tool_attempt: ToolAttempt) -> list[tuple[str, str]]:
    metadata = [("traceparent", tool_attempt.traceparent)]
    if auth_parameter:
        if auth_parameter.in_query or not auth_parameter.value.isascii():
            raise UpstreamError("gRPC metadata requires a credential that is an ASCII header", Outcome.ABANDONED)
        metadata.append((auth_parameter.name.lower(), auth_parameter.value))
    return metadata


def _translate_status(code: Any, details: str) -> Exception:
    """Return the `UpstreamRejection` or `UpstreamError` for a gRPC status."""
    if code in REJECTION_CODES:
        return UpstreamRejection({"code": code.name, "message": details})
    if code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:  # a size limit, not throttling
        if f"vs. {MAX_BODY_BYTES})" not in details or "SERVER" in details:
            return UpstreamRejection({"code": code.name, "message": details})
        return UpstreamError(
            f"the response exceeds {MAX_BODY_BYTES // 2**20} MiB", Outcome.INVALID_RESULT, has_response=True
        )
    return UpstreamError(
        f"returned gRPC status {code.name}",
        OUTCOME_BY_CODE.get(code, Outcome.ERROR),
        has_response=code not in POSSIBLY_LOCAL_CODES,
    )
