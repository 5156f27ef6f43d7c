"""A synchronous client of a relay's HTTP API."""

import json
from collections.abc import Mapping
from typing import Any

from tests.support.clients.http_transport import (
    DEFAULT_TIMEOUT_SECONDS,
    Response,
    ResponseStream,
    TcpTransport,
    Transport,
)
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until

Headers = Mapping[str, str] | None


class ApiClient:
    """Sends requests with one API key. `target` is a URL or a transport."""

    def __init__(
        self, target: str | Transport, api_key: str | None, name: str = "admin", key_id: int | None = None
    ) -> None:
        self.transport = TcpTransport(target) if isinstance(target, str) else target
        self.api_key, self.name, self.key_id = api_key, name, key_id

    @property
    def url(self) -> str:
        """The relay's URL. An in-process relay starts to listen when this is first read."""
        return self.transport.get_url()

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def with_relay(self, relay: "ApiClient") -> "ApiClient":
        return ApiClient(relay.transport, self.api_key, self.name, self.key_id)

    def with_api_key(self, api_key: str | None) -> "ApiClient":
        return ApiClient(self.transport, api_key)

    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: Headers = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> Response:
        """Send a request. A dict or list `body` is encoded as JSON, and an iterator of bytes is sent chunked."""
        return self.transport.send_request(method, path, _encode_body(body), self._add_api_key(headers), timeout)

    def open_stream(
        self,
        method: str,
        path: str,
        body: Any = None,
        headers: Headers = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> ResponseStream:
        """Send a request, and return without waiting for the response."""
        return self.transport.open_stream(method, path, _encode_body(body), self._add_api_key(headers), timeout)

    def get(self, path: str) -> Response:
        return self.request("GET", path)

    def post(self, path: str, /, **fields: Any) -> Response:
        return self.request("POST", path, fields)

    def patch(self, path: str, /, **fields: Any) -> Response:
        return self.request("PATCH", path, fields)

    def delete(self, path: str) -> Response:
        return self.request("DELETE", path)

    def reach(self, capability: str, payload: Any = None, headers: Headers = None, **options: Any) -> Response:
        return self.request("POST", "/api/reach", {"capability": capability, "payload": payload, **options}, headers)

    def start_call(
        self, capability: str, payload: Any = None, headers: Headers = None, **options: Any
    ) -> ResponseStream:
        """Send the request of `reach`, and return without waiting for the response."""
        body = {"capability": capability, "payload": payload, **options}
        return self.open_stream("POST", "/api/reach", body, headers)

    def abandon_call(self, capability: str, agent: Any, **options: Any) -> Any:
        """Start a call, and disconnect as soon as the stub `agent` has it. Return the agent's `ReceivedRequest`."""
        call_index = len(agent.calls)
        with self.start_call(capability, **options):
            wait_until(lambda: len(agent.calls) > call_index)
        return agent.calls[call_index]

    def call_tool(self, name: str, arguments: Any = None, headers: Headers = None, **options: Any) -> Response:
        body = {"arguments": {} if arguments is None else arguments, **options}
        return self.request("POST", f"/api/tools/{name}/call", body, headers)

    def create_api_key(self, name: str | None = None, **grants: Any) -> "ApiClient":
        """Return a client with a new API key."""
        name = name or make_unique_name("key")
        created = self.post("/api/keys", name=name, **grants).assert_ok()
        return ApiClient(self.transport, created["key"], name, created["id"])

    def create_capability(self, **fields: Any) -> str:
        response = self.post("/api/capabilities", **{"name": make_unique_name("capability")} | fields)
        return str(response.assert_ok()["name"])

    def create_tool(self, **fields: Any) -> str:
        response = self.post("/api/tools", **{"name": make_unique_name("tool")} | fields)
        return str(response.assert_ok()["definition"]["name"])

    def create_credential(self, **fields: Any) -> str:
        response = self.request("PUT", f"/api/credentials/{make_unique_name('credential')}", fields)
        return str(response.assert_ok()["name"])

    def register(self, agent: Any, *capabilities: str, health_check: bool = False, **fields: Any) -> Response:
        """Register a stub agent. With `health_check` it has a health check URL, and is healthy on return."""
        address = {"health_check_url": agent.health_url} if health_check else {"url": agent.url}
        response = self.post("/api/register", agent_id=agent.id, capabilities=capabilities, **address, **fields)
        response.assert_ok()
        if health_check:
            self.wait_for_endpoint(agent, health="healthy")
        return response

    def get_endpoint(self, agent: Any) -> Any:
        return self.get(f"/api/endpoints/{agent.id}").assert_ok().json()

    def wait_for_endpoint(self, agent: Any, **expected_fields: Any) -> None:
        wait_until(lambda: expected_fields.items() <= self.get_endpoint(agent).items())
        self.patch(f"/api/endpoints/{agent.id}")  # the relay syncs its routing table before it responds to a write

    def _add_api_key(self, headers: Headers) -> dict[str, str]:
        authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {**authorization, **(headers or {})}


def _encode_body(body: Any) -> Any:
    if isinstance(body, dict | list):
        body = json.dumps(body)
    return body.encode() if isinstance(body, str) else body
