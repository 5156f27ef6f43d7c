"""`Handle`, the object that `register` returns."""

import re
import secrets
import socket
from typing import Any

import msgspec
from msgspec.structs import asdict

from agent_reach.errors import InvalidRequest
from agent_reach.handlers.handler import Handler, HandlerFunction
from agent_reach.lifecycle import ServiceHandle
from agent_reach.provider.channels import BindAddress, import_channel_modules
from agent_reach.provider.registration import RegistrationClient
from agent_reach.relay_client import RelayClient
from agent_reach.wire.types import AgentEndpoint, Registration


class Handle(ServiceHandle):
    """A registered endpoint. It stays registered until `close` or process exit."""

    _service: RegistrationClient

    def __init__(
        self, endpoint: AgentEndpoint, function: HandlerFunction | None, address: BindAddress, relay_client: RelayClient
    ) -> None:
        registration = _build_registration(endpoint, function)
        handler = None
        if function:
            import_channel_modules(endpoint.supported_channels)
            handler = Handler(function, may_use_caller_loop="in_process" in endpoint.supported_channels)
        super().__init__(RegistrationClient(registration, handler, address, relay_client))
        self._service.start()

    @property
    def endpoint(self) -> Registration:
        """The endpoint as registered, including generated fields."""
        return self._service.endpoint

    @property
    def agent_id(self) -> str:
        return self.endpoint.agent_id

    @property
    def pending_capabilities(self) -> list[str]:
        """The capabilities that await an operator's approval."""
        return self._service.pending_capabilities

    def _keep_in_process_calls(self) -> None:
        self._service.keep_in_process_calls()


def _build_registration(endpoint: AgentEndpoint, function: HandlerFunction | None) -> Registration:
    """Validate `endpoint`, and generate any missing `instance_id`, `agent_id` and `auth_token`."""
    try:
        msgspec.json.encode(endpoint)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"endpoint is not JSON serializable: {error}", "invalid_request") from None
    is_http = endpoint.protocol == "http"
    if (is_http and not endpoint.capabilities) or isinstance(endpoint.capabilities, str):
        detail = f'capabilities must be a non-empty list, such as ["search"], not {endpoint.capabilities!r}.'
        raise InvalidRequest(detail, "invalid_request")
    if function and not is_http:
        detail = f"handler must be None for protocol={endpoint.protocol!r}, because that endpoint runs its own server."
        raise InvalidRequest(detail, "invalid_request")
    if not callable(function) and (function or "mq" in endpoint.supported_channels):
        raise InvalidRequest(f"handler must be callable, not {type(function).__name__}.", "invalid_request")
    host = re.sub("[^A-Za-z0-9]+", "-", socket.gethostname().partition(".")[0]).strip("-")[:40] or "host"
    instance_id = endpoint.instance_id or f"{host}-{secrets.token_hex(4)}"
    generated_fields: dict[str, Any] = {
        "instance_id": instance_id,
        # The relay deletes an endpoint whose ID ends in `@instance_id` some days after it deregisters.
        "agent_id": endpoint.agent_id or f"{(endpoint.capabilities or [endpoint.protocol])[0]}@{instance_id}",
        "auth_token": endpoint.auth_token or (secrets.token_urlsafe(32) if function else None),
    }
    return Registration(**asdict(endpoint) | generated_fields)
