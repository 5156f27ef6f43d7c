"""Creates a smoke run's temporary resources on the relay under unique names, and deletes them afterwards.

The run's agents have their own API key. A deregistered endpoint still advertises its capabilities, so deleting a
capability would create an approval request for it, unless the endpoint's API key is revoked first.
"""

import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

from agent_reach import AccessDenied, AgentEndpoint, Client, Handle, Message, NoProvider, ReachError
from agent_reach.cli.exit_codes import CommandError
from agent_reach.messaging.subscription import Subscription

T = TypeVar("T")

DEADLINE_MS = 10_000
PROPAGATION_SECONDS = 1  # until a change has reached every relay


class TimedResult(NamedTuple):
    result: Any
    latency_ms: float


class SmokeFixture:
    def __init__(self, admin_client: Client, url: str | None, advertise_host: str | None) -> None:
        self.admin_client = admin_client
        self.run_name = f"smoke_{secrets.token_hex(4)}"
        self._url, self._advertise_host = url, advertise_host
        self._handles: list[Handle | Subscription] = []
        self._subscription_paths: list[str] = []  # deleted with the run's own API key
        self._resource_paths: list[str] = []  # in deletion order
        self._changed_at = 0.0
        self._has_received_call = False

    def __enter__(self) -> Self:
        try:
            with _defer_interrupts():
                self._create_api_key()
        except KeyboardInterrupt:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        with _defer_interrupts():
            for handle in self._handles:
                handle.close()
            paths = [*self._subscription_paths, *self._resource_paths]
            for index, path in enumerate(paths):
                try:
                    (self.client if path in self._subscription_paths else self.admin_client).api("DELETE", path)
                except ReachError as error:
                    if error.code != "not_found":
                        raise CommandError.from_reach_error(error, self._format_cleanup_hint(paths[index:])) from None
            if self._subscription_paths:  # deleting a subscription can dead-letter a message in flight
                self.admin_client.api("POST", "/api/dead-letters/drop", {"owner": self.run_name})

    def create_resource(self, collection_path: str, suffix: str, **fields: Any) -> str:
        """Create a named resource that is deleted when the run ends, and return its name."""
        name = f"{self.run_name}_{suffix}"
        with _defer_interrupts():
            # Record the path first, because a failed request may still create the resource.
            self._resource_paths.append(f"{collection_path}/{name}")
            self.admin_client.api("POST", collection_path, {"name": name, **fields})
        self._changed_at = time.monotonic()
        return name

    def start_agent(self, suffix: str, function: Callable[[Any], Any]) -> str:
        """Serve `function` under a new capability until the run ends, and return the capability's name."""

        def handle_call(payload: Any) -> Any:
            self._has_received_call = True
            return function(payload)

        def register_endpoint() -> Handle:
            with _defer_interrupts():
                handle = self.client.register(endpoint, handler=handle_call, advertise_host=self._advertise_host)
                self._handles.append(handle)
            return handle.wait_ready()

        capability = self.create_resource(
            "/api/capabilities", suffix, description="Temporary resource of `agent-reach smoke`"
        )
        endpoint = AgentEndpoint(capabilities=[capability])
        self._retry_until_propagated(register_endpoint)
        self._changed_at = time.monotonic()
        return capability

    def call_capability(self, capability: str, payload: Any) -> TimedResult:
        """Call `capability` through the relay over HTTP, although its handler is in this process."""
        return self._measure_latency(
            lambda: self.client.reach(capability, payload, channels=["http"], timeout_ms=DEADLINE_MS)
        )

    def call_tool(self, name: str, arguments: Any) -> TimedResult:
        return self._measure_latency(lambda: self.client.call_tool(name, arguments, timeout_ms=DEADLINE_MS))

    def start_subscriber(self, suffix: str, function: Callable[[Message], Any], concurrency: int = 1) -> str:
        """Subscribe `function` to a new topic until the run ends. Return the name of both topic and subscription."""
        topic = f"{self.run_name}_{suffix}"
        with _defer_interrupts():
            self._subscription_paths.append(f"/api/subscriptions/{topic}")
            handle = self.client.subscribe(topic, name=topic, concurrency=concurrency)(function)
            self._handles.append(handle)
            handle.wait_ready()
        return topic

    def send_request(self, topic: str, payload: Any) -> TimedResult:
        with _defer_interrupts():  # an unanswered request would stay in the console until an operator acknowledges it
            return self._measure_latency(lambda: self.client.request(topic, payload, timeout_ms=DEADLINE_MS))

    def get_backlog(self, topic: str) -> int:
        return int(self.client.api("GET", f"/api/subscriptions/{topic}")["backlog"])

    def get_error_hint(self, error: ReachError) -> str:
        """Return a networking hint if `error` suggests that the relay cannot reach this host, and otherwise ""."""
        is_address_refused = error.problem.get("field") == "health_check_url"
        is_call_failure = error.code in ("no_endpoint", "upstream_error", "timeout") and bool(self._handles)
        if self._has_received_call or not (is_address_refused or is_call_failure):
            return ""
        return (
            "The relay cannot connect to the smoke test's agents. Set --advertise-host to the name at which it reaches "
            "this host (host.docker.internal, from a container), and check the firewall and deny_networks."
        )

    def _format_cleanup_hint(self, paths: list[str]) -> str:
        admin_paths = ", ".join(path for path in paths if path not in self._subscription_paths)
        subscription_hint = (
            "delete its subscriptions in the console, and " if paths[0] in self._subscription_paths else ""
        )
        return f"To clean up after {self.run_name}, {subscription_hint}DELETE in this order: {admin_paths}."

    def _measure_latency(self, operation: Callable[[], Any]) -> TimedResult:
        def run_timed() -> TimedResult:
            started_at = time.monotonic()
            return TimedResult(operation(), round((time.monotonic() - started_at) * 1000, 1))

        return self._retry_until_propagated(run_timed)

    def _retry_until_propagated(self, operation: Callable[[], T]) -> T:
        """Run `operation`, and retry while a relay behind a load balancer may not have the latest change."""
        while True:
            is_propagating = time.monotonic() < self._changed_at + PROPAGATION_SECONDS
            try:
                return operation()
            except ReachError as error:
                may_be_replication_lag = isinstance(error, NoProvider | AccessDenied) or error.code == "not_found"
                if not (is_propagating and may_be_replication_lag) or error.problem.get("attempts"):
                    raise
                time.sleep(0.1)

    def _create_api_key(self) -> None:
        grants = {kind: [f"{self.run_name}_*"] for kind in ("provides", "reaches", "tools", "subscribes", "produces")}
        try:
            api_key = self.admin_client.api("POST", "/api/keys", {"name": self.run_name, **grants})
        except AccessDenied as error:
            hint = "smoke creates an API key and capabilities, so set AGENT_REACH_KEY to an admin API key."
            raise CommandError.from_reach_error(error, hint) from None
        self._resource_paths.append(f"/api/keys/{api_key['id']}")
        self.client = Client(self._url, api_key["key"])
        self._changed_at = time.monotonic()


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block exits. An interrupted request could take effect after the cleanup."""
    received_signals: list[int] = []
    signal_numbers = signal.SIGINT, signal.SIGTERM
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda signal_number, _: received_signals.append(signal_number))
        for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        raise KeyboardInterrupt
