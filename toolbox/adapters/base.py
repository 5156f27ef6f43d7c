"""The `Adapter` interface, its input and its exceptions. Retries, breakers and filters are applied outside it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from agent_reach.concurrency.background_tasks import BackgroundTasks
from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.outcome import Outcome
from agent_reach.dispatch.pool import Host
from reach_common.http import ssrf
from reach_common.secret_forms import Secrets
from reach_common.services import Services
from routing.call import Call
from routing.dispatcher import Dispatcher
from routing.transports.connector import UpstreamConnector
from routing.transports.http_client import HttpConnection
from toolbox.adapters.addresses import validate_http_url
from toolbox.specs import CredentialSpec, ToolSpec

T = TypeVar("T")
SpecT = TypeVar("SpecT", bound=ToolSpec)
RequestT = TypeVar("RequestT")


class UpstreamRejection(Exception):
    """The service rejected the arguments. The caller receives `body`, and the tool's health is unaffected."""

    def __init__(self, body: Any, status: int | None = None) -> None:
        self.body, self.status = body, status


class ArgumentMismatch(UpstreamRejection):
    """The arguments do not match the service's own schema (a WSDL or protobuf descriptors), so nothing was sent."""

    def __init__(self, message: str) -> None:
        super().__init__(message[:1000])


class UpstreamError(Exception):
    """The service failed. `reason` is logged, so it must not contain an argument, a result or a secret.

    The request counts as possibly delivered after `ToolAttempt.mark_sent`, and as delivered if `has_response` is true.
    """

    def __init__(self, reason: str, outcome: Outcome = Outcome.ERROR, *, has_response: bool = False) -> None:
        self.reason, self.outcome, self.has_response = reason, outcome, has_response


class AuthParameter(NamedTuple):
    """A header, or a query parameter if `in_query` is set, that authenticates a request."""

    name: str
    value: str
    in_query: bool = False


class ToolCredential(Protocol):
    """A tool's credential, as adapters use it."""

    name: str
    spec: CredentialSpec
    secrets: Secrets  # every form of the secret, and the recent OAuth tokens

    @property
    def secret(self) -> str:
        """The configured secret. Raises `UpstreamError` if it is unavailable."""

    async def get_auth_parameter(self, tool_attempt: "ToolAttempt") -> AuthParameter: ...

    def invalidate_token(self, auth_parameter: AuthParameter) -> bool:
        """Discard `auth_parameter`, which the service rejected. Return whether a new token can be fetched."""


@dataclass(frozen=True)
class AdapterContext:
    """The collaborators that the adapters of one relay share.

    An adapter gets them with each attempt, because it is also constructed without a relay, to validate a definition.
    """

    connector: UpstreamConnector
    dispatcher: Dispatcher
    background_tasks: BackgroundTasks = field(default_factory=BackgroundTasks)  # cancelled when the relay stops
    dependencies: Services = field(default_factory=Services)  # added by the packages that define further adapters


@dataclass(slots=True)
class ToolAttempt:
    """Everything that an adapter needs for one attempt."""

    call: Call
    attempt: Attempt
    host: Host  # the tool's own endpoint, or a replica of its MCP server
    credential: ToolCredential | None
    context: AdapterContext

    @property
    def denied_networks(self) -> Sequence[ssrf.Network]:
        return self.context.connector.denied_networks

    @property
    def remaining_seconds(self) -> float:
        return self.call.deadline - time.monotonic()

    @property
    def secrets(self) -> Secrets:
        """The secrets to redact: the endpoint's and the credential's, which include its recent OAuth tokens."""
        return self.attempt.secrets + self.credential.secrets if self.credential else self.attempt.secrets

    @property
    def traceparent(self) -> str:
        return f"00-{self.call.trace_id}-{self.attempt.span_id}-{self.call.request.trace_flags}"

    def get_dependency(self, dependency_type: type[T]) -> T:
        return self.context.dependencies.get(dependency_type)

    def with_timeout(self, timeout_seconds: float) -> "ToolAttempt":
        """Return a copy with its own deadline, for work that can outlive the call. It does not affect `attempt`."""
        now = time.monotonic()
        call, attempt = replace(self.call, deadline=now + timeout_seconds), replace(self.attempt, started_at=now)
        return ToolAttempt(call, attempt, self.host, self.credential, self.context)

    async def open_connection(self, url: str) -> HttpConnection:
        """Return an SSRF-checked connection to `url`, or raise `UpstreamError`. The caller must close it."""
        connection = await self.context.connector.open_connection(url, self.call.deadline, self.attempt)
        if connection is None:
            raise UpstreamError(self.attempt.reason, self.attempt.outcome)
        return connection

    async def get_auth_parameter(self) -> AuthParameter | None:
        """Return the parameter that authenticates a request, or None if the tool has no credential."""
        return await self.credential.get_auth_parameter(self) if self.credential else None

    async def renew_auth_parameter(self, rejected: AuthParameter | None) -> AuthParameter | None:
        """Return a new OAuth token in place of `rejected`, or None if the credential has no tokens.

        A token can expire early or be revoked. The request that carried it counts as not run, so resend it once.
        """
        if not (self.credential and rejected and self.credential.invalidate_token(rejected)):
            return None
        self.attempt.mark_declined()
        return await self.get_auth_parameter()

    def mark_sent(self) -> None:
        """Record that the call may have run. Call this before the first byte of the request can be sent."""
        self.attempt.mark_sent()

    async def wait_for_imminent_deadline(self) -> None:
        """Sleep past the call's deadline if it is less than 0.1 s away.

        Use this when a service times out at the deadline that was propagated to it, so that the call ends like any
        other call that exceeds its deadline.
        """
        if self.remaining_seconds < 0.1:
            await asyncio.sleep(1)


class Adapter(Generic[SpecT, RequestT]):
    """Calls one tool over one protocol.

    Every relay creates an instance for every tool, so `__init__` must do no I/O and import no heavy library.
    """

    Spec: ClassVar[type[Any]] = ToolSpec
    credential_types: ClassVar[tuple[str, ...]] = ("bearer", "api_key", "basic", "oauth2")
    supports_query_auth: ClassVar[bool] = True  # whether an api_key credential can be a query parameter
    fixed_policy: ClassVar[dict[str, Any]] = {}
    server_name: str | None = None  # set if the replicas of a registered MCP server serve the tool

    def __init__(self, spec: SpecT, input_schema: dict[str, Any]) -> None:
        self.spec, self.input_schema = spec, input_schema

    @property
    def is_idempotent_by_default(self) -> bool:
        """Whether the tool is idempotent if its definition omits `idempotent`."""
        return False

    def validate_spec(self) -> None:
        """Raise `ValidationError` if the definition is invalid. Perform no I/O."""

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        """Raise `ValidationError` if `spec.endpoint` is malformed or fails the SSRF check."""
        validate_http_url("endpoint", self.spec.endpoint, denied_networks)

    def prepare_request(self, arguments: dict[str, Any]) -> RequestT:
        """Build the request that `send` takes. Runs once per call, on the event loop.

        Raise `ArgumentError` for an argument that the protocol cannot carry.
        """
        return arguments  # type: ignore[return-value]

    async def send(self, prepared: RequestT, tool_attempt: ToolAttempt) -> Raw | None:
        """Send `prepared` and return the result as JSON, or None for a success with no body.

        Raise `UpstreamRejection` or `UpstreamError` on failure. The coroutine may be cancelled.
        """
        raise NotImplementedError

    async def close(self) -> None:
        """Release resources. Called after the tool is changed or deleted, or the relay stops, once no call uses it."""
