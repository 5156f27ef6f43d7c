"""What both soak scenarios share: relays, agents, and API keys for agents and callers."""

import json
import secrets
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.soak.event_log import EventLog
from benchmarks.soak.fixtures import AGENTS, SUBSCRIBERS, TOPIC, build_relay_config
from benchmarks.soak.managed_process import ManagedProcess
from benchmarks.support.harness import BenchmarkHarness, BenchmarkRelay
from tests.support.environment import get_clean_environment
from tests.support.ports import reserve_port

STABLE_RELAY = "relay-1"  # never killed


class SoakDeployment:
    def __init__(self, harness: BenchmarkHarness, log_directory: Path, environment: Mapping[str, str]) -> None:
        log_directory.mkdir(parents=True, exist_ok=True)
        self.event_log = EventLog(log_directory / "runs.jsonl")
        self.processes: dict[str, ManagedProcess | BenchmarkRelay] = {}
        self._relays: dict[str, BenchmarkRelay] = {}
        self._harness, self._log_directory, self._tool_port = harness, log_directory, reserve_port()
        self._environment = {**environment, "REACH_ADMIN_KEY": secrets.token_urlsafe()}

    @property
    def stable_relay(self) -> BenchmarkRelay:
        return self._relays[STABLE_RELAY]

    @property
    def relay_urls(self) -> dict[str, str]:
        return {name: relay.url for name, relay in self._relays.items()}

    def start_relay(self, name: str, *options: str | Path, command_prefix: Sequence[str | Path] = ()) -> None:
        config_path = self._harness.write_file(json.dumps(build_relay_config(self._tool_port)), ".yaml")
        self.processes[name] = self._relays[name] = relay = BenchmarkRelay(
            ["--config", config_path, *options],
            get_clean_environment() | self._environment,
            self._harness.directory,
            command_prefix=command_prefix,
            log_path=self._log_directory / f"{name}.log",
        )
        self._harness.callback(relay.kill)
        relay.wait_until_ready()

    def start_celery(self, name: str) -> None:
        self._start_process(name, ["celery", "-A", "reach_project.celery", name], self._environment)

    def start_agents(self) -> None:
        """Start the agents, with alternating relay preference.

        Create their subscriptions first, so that no message is missed.
        """
        api_key = self.stable_relay.post_json("/api/keys", name="agents", provides=["*"], subscribes=["*"])["key"]
        agent_client = self.stable_relay.with_api_key(api_key)
        for name in SUBSCRIBERS:
            agent_client.request("PUT", f"/api/subscriptions/{name}", {"topics": [TOPIC]}).assert_ok()
        for index, name in enumerate(AGENTS):
            relay_urls = ",".join(list(self.relay_urls.values())[:: 1 if index % 2 else -1])
            command = sys.executable, "-m", "benchmarks.soak.agent", name, self.event_log.path, self._tool_port
            self._start_process(name, command, {"AGENT_REACH_URL": relay_urls, "AGENT_REACH_KEY": api_key})

    def create_caller_key(self) -> str:
        return str(
            self.stable_relay.post_json("/api/keys", name="callers", reaches=["*"], tools=["*"], produces=["*"])["key"]
        )

    def _start_process(self, name: str, command: Sequence[str | int | Path], environment: Mapping[str, str]) -> None:
        self.processes[name] = process = ManagedProcess(command, environment, self._log_directory / f"{name}.log")
        process.start()
        self._harness.callback(process.kill)
