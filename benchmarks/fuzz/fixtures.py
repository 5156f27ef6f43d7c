"""Resources for generated requests to refer to.

Each method creates one, or restores it after a request has changed it. This module runs in the Schemathesis process, so
it imports nothing from the relay.
"""

import json
from contextlib import closing
from http.client import HTTPConnection
from itertools import count
from typing import Any, NamedTuple

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "description": "Which order"}}}


class FuzzConfig(NamedTuple):
    relay_url: str
    admin_api_key: str
    agent_url: str
    mcp_server_url: str
    database_url: str


class FuzzFixtures:
    def __init__(self, config: FuzzConfig) -> None:
        self.config, self._name_counter = config, count()
        self._unprivileged_key = self.send_request("POST", "keys", name="asker")["key"]
        self.default_policy = self.send_request("GET", "policy")
        self.protected_key_ids = [str(key["id"]) for key in self.send_request("GET", "keys")["results"]]
        common_fields = {"description": "Finds an order.", "endpoint": config.agent_url, "input_schema": SCHEMA}
        self.tool_definitions: list[dict[str, Any]] = [
            common_fields | {"name": "over_http", "auth": "token", "output_schema": {"passages": "array"}},
            common_fields
            | {"name": "over_get", "method": "GET", "endpoint": config.agent_url + "{id}"}
            | {"input_schema": {"id": "string"}},
            common_fields
            | {"name": "over_graphql", "protocol": "graphql", "operation": "query($id: Int) { order(id: $id) }"},
            common_fields
            | {"name": "over_sql", "protocol": "sql", "endpoint": config.database_url, "statement": "SELECT :id"},
            common_fields | {"name": "over_capability", "protocol": "capability", "endpoint": "echo"},
            common_fields | {"name": "over_soap", "protocol": "soap", "operation": "Find"},
            common_fields
            | {"name": "over_grpc", "protocol": "grpc", "method": "shop.Orders/Find"}
            | {"endpoint": config.agent_url.replace("http", "grpc").rstrip("/")},
        ]

    def send_request(self, method: str, path: str, api_key: str = "", /, **fields: Any) -> Any:
        with closing(HTTPConnection(self.config.relay_url.removeprefix("http://"), timeout=30)) as connection:
            headers = {"Authorization": f"Bearer {api_key or self.config.admin_api_key}"}
            connection.request(method, f"/api/{path}", json.dumps(fields).encode(), headers)
            response = connection.getresponse()
            body = response.read()
        if response.status >= 300 and (method, response.status) not in (("DELETE", 404), ("POST", 504)):
            raise RuntimeError(f"Fixture set-up failed: {method} {path} returned {body!r}")
        return json.loads(body or "null")

    def generate_name(self, prefix: str) -> str:
        return f"{prefix}_{next(self._name_counter)}"

    def create_capability(self, name: str = "") -> str:
        name = name or self.generate_name("capability")
        self.send_request("POST", "capabilities", name=name, policy={})
        self.send_request("POST", f"capabilities/{name}/schemas", version="1", input_schema=True)
        return name

    def register_endpoint(self) -> str:
        """Register an endpoint that provides `echo`, and return its agent id."""
        self.create_capability("echo")
        registration = {
            "capabilities": ["echo"],
            "url": self.config.agent_url,
            "supported_channels": ["http", "in_process"],
        }
        self.send_request("POST", "register", agent_id="echo-1", **registration)
        self.send_request("PATCH", "endpoints/echo-1", drained=False)
        return "echo-1"

    def create_pending_capability(self) -> str:
        tag = self.generate_name("asked")
        self.send_request(
            "POST",
            "register",
            self._unprivileged_key,
            agent_id="asker-1",
            capabilities=[tag],
            url=self.config.agent_url,
        )
        return tag

    def create_pending_tool(self) -> str:
        self.send_request("DELETE", "tools/search")
        server = {"url": self.config.mcp_server_url, "metadata": {"server": self.generate_name("server")}}
        self.send_request("POST", "register", self._unprivileged_key, agent_id="server-1", protocol="mcp", **server)
        return "search"

    def create_tool(self, index: int) -> str:
        self.create_credential("token")
        self.register_endpoint()
        return str(self.send_request("POST", "tools", **self.tool_definitions[index])["definition"]["name"])

    def create_credential(self, name: str = "spare") -> str:
        self.send_request("PUT", f"credentials/{name}", type="bearer", secret="a-token")
        return name

    def create_api_key(self) -> int:
        return int(self.send_request("POST", "keys", name=self.generate_name("key"))["id"])

    def create_subscription(self) -> str:
        """Create a subscription with one pending message, and return its name."""
        self.send_request("PUT", "subscriptions/inbox", topics=["order.*"])
        self.send_request(
            "POST", "messages", id=self.generate_name("message"), topic="order.created", payload={"id": 1}
        )
        return "inbox"

    def pull_receipts(self) -> list[str]:
        response = self.send_request("POST", f"subscriptions/{self.create_subscription()}/pull")
        return [message["receipt"] for message in response["messages"]]

    def create_completed_request(self) -> dict[str, Any]:
        """Publish a request and its reply, and return the request's fields."""
        request = {"id": self.generate_name("request"), "topic": "order.asked", "payload": 1}
        self.create_subscription()
        self.send_request("POST", "requests", **request, timeout_ms=1)
        self.send_request(
            "POST", "messages", id=self.generate_name("reply"), topic="order.told", payload=2, reply_to=request["id"]
        )
        return request

    def create_dead_letter(self) -> int:
        self.send_request("PUT", "subscriptions/failing", topics=["lost"], max_attempts=1)
        self.send_request("POST", "messages", id=self.generate_name("message"), topic="lost", payload={"id": 1})
        messages = self.send_request("POST", "subscriptions/failing/pull", max=100)["messages"]
        self.send_request("POST", "subscriptions/failing/nack", receipts=[message["receipt"] for message in messages])
        return int(
            max(dead_letter["id"] for dead_letter in self.send_request("GET", "dead-letters?limit=1000")["results"])
        )

    def create_context(self) -> str:
        """Create a context with one message and the state entry `goal`, and return its id."""
        self.send_request(
            "POST", "contexts/talk/messages", messages=[{"role": "user", "content": "Where is my order?"}]
        )
        self.send_request("PUT", "contexts/talk/state/goal", value="Find it")
        return "talk"
