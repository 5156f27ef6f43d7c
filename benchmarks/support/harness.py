"""Starts the relay and the baseline proxies on loopback, each pinned to a CPU core, and stops them on exit."""

import argparse
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

from tests.support.clients.http_transport import Response
from tests.support.deployments.processes import read_rss_megabytes
from tests.support.deployments.relay_process import RelayProcess
from tests.support.environment import REPOSITORY_ROOT, get_clean_environment
from tests.support.polling import wait_until
from tests.support.ports import is_listening, reserve_port

PEERS_BIN_DIRECTORY = Path(os.environ.get("BENCHMARK_PEERS", REPOSITORY_ROOT / ".peers")) / "bin"
PROXY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
START_TIMEOUT_SECONDS = 120

_open_url = build_opener(ProxyHandler({})).open


class Target(NamedTuple):
    """A URL to POST calls to. If `capability` is set, the payload is wrapped in an `/api/reach` envelope."""

    url: str
    api_key: str = ""
    capability: str = ""

    def encode_body(self, payload: Any, **options: Any) -> bytes:
        envelope = {"capability": self.capability, "payload": payload, **options}
        return json.dumps(envelope if self.capability else payload).encode()


class RequestError(Exception):
    def __init__(self, path: str, response: Response) -> None:
        super().__init__(f"{path} returned {response}")
        self.response = response


class BenchmarkRelay(RelayProcess):
    """A relay process, with helpers for setting up a benchmark and for reading its resource usage."""

    api_key: str

    def post_json(self, path: str, /, **fields: Any) -> Any:
        return self.send_json("POST", path, fields)

    def send_json(self, method: str, path: str, body: Any) -> Any:
        """Return the response's JSON. Raise RequestError for a status of 400 or above."""
        response = self.request(method, path, body)
        if response.status >= 400:
            raise RequestError(path, response)
        return response.json()

    def create_pool(self, capability: str, ports: Sequence[int], **fields: Any) -> Target:
        """Define `capability` with an endpoint on each of `ports`, and return a target that may call it."""
        self.post_json("/api/capabilities", name=capability, **fields)
        for index, port in enumerate(ports):
            health_check_url = f"http://127.0.0.1:{port}/healthz"
            self.post_json(
                "/api/register",
                agent_id=f"{capability}-{index}",
                capabilities=[capability],
                health_check_url=health_check_url,
            )
        api_key = self.post_json("/api/keys", name=f"{capability}-caller", reaches=[capability])["key"]
        return Target(f"{self.url}/api/reach", api_key, capability)

    def read_cpu_seconds(self) -> float:
        """Return the CPU time of all the relay's threads, excluding child processes."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def read_total_rss_megabytes(self) -> float:
        """Return the resident memory of the relay and its children. Shared pages are counted once per process."""
        return sum(map(read_rss_megabytes, (self.process.pid, *self.list_child_pids())))


class BenchmarkHarness(ExitStack):
    """Owns a temporary directory and the processes of one benchmark, and removes them on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="reach-benchmark-")))
        self._admin_api_key = secrets.token_urlsafe()

    def start_process(
        self, core: int, *command: str | int | Path, environment: Mapping[str, str] | None = None, quiet: bool = True
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            ["taskset", "-c", str(core), *map(str, command)],
            env=get_clean_environment() | dict(environment or {}),
            stdout=subprocess.DEVNULL if quiet else None,
            cwd=REPOSITORY_ROOT,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def run_module(self, module: str, environment: Mapping[str, str]) -> None:
        """Run `python -m module` to completion on the relay's core, with its output on stdout."""
        if exit_status := self.start_process(
            PROXY_CORE, sys.executable, "-m", module, environment=environment, quiet=False
        ).wait():
            raise subprocess.CalledProcessError(exit_status, module)

    def write_file(self, text: str, suffix: str) -> Path:
        path = self.directory / f"{secrets.token_hex(4)}{suffix}"
        path.write_text(text)
        return path

    def start_stub(self, module: str, *arguments: str, core: int = LOAD_CORE) -> int:
        """Start `benchmarks.stubs.<module>`, and return its port when it listens."""
        port = reserve_port()
        self.start_process(core, sys.executable, "-m", f"benchmarks.stubs.{module}", port, *arguments)
        wait_until(lambda: is_listening(port), START_TIMEOUT_SECONDS)
        return port

    def start_relay(self, environment: Mapping[str, str] = {}, config_path: Path | None = None) -> BenchmarkRelay:
        """Start `agent-reach-relay`, including Celery, on this harness's data directory, and wait until it is ready."""
        arguments = ["--data-dir", self.directory / "data", *(["--config", config_path] if config_path else [])]
        environment = {**get_clean_environment(), **environment, "REACH_ADMIN_KEY": self._admin_api_key}
        relay = BenchmarkRelay(arguments, environment, self.directory, command_prefix=["taskset", "-c", PROXY_CORE])
        self.callback(_print_logged_problems, relay)
        self.callback(relay.kill)
        return relay.wait_until_ready()

    def start_envoy(
        self, ports: Sequence[int], cluster: Mapping[str, Any] = {}, route: Mapping[str, Any] = {}
    ) -> Target:
        port, type_prefix = reserve_port(), "type.googleapis.com/envoy.extensions.filters"
        routes = [{"match": {"prefix": "/"}, "route": {"cluster": "agents", **route}}]
        connection_manager = {
            "@type": f"{type_prefix}.network.http_connection_manager.v3.HttpConnectionManager",
            "stat_prefix": "relay",
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
            "http_filters": [{"name": "router", "typed_config": {"@type": f"{type_prefix}.http.router.v3.Router"}}],
        }
        listener = {
            **_build_envoy_address(port),
            "filter_chains": [{"filters": [{"name": "http", "typed_config": connection_manager}]}],
        }
        endpoints = [{"lb_endpoints": [{"endpoint": _build_envoy_address(upstream_port)} for upstream_port in ports]}]
        agent_cluster = {
            "name": "agents",
            "load_assignment": {"cluster_name": "agents", "endpoints": endpoints},
            **cluster,
        }
        config_path = self.write_file(
            json.dumps({"static_resources": {"listeners": [listener], "clusters": [agent_cluster]}}), ".json"
        )
        self.start_process(
            PROXY_CORE,
            PEERS_BIN_DIRECTORY / "envoy",
            "-c",
            config_path,
            "--concurrency",
            1,
            "-l",
            "error",
            "--disable-hot-restart",
        )
        wait_for_url(f"http://127.0.0.1:{port}/healthz")
        return Target(f"http://127.0.0.1:{port}/reach")

    def start_litellm(self, path: str, general_settings: Mapping[str, Any] = {}, **settings: Any) -> Target:
        port, api_key = reserve_port(), f"sk-{secrets.token_hex()}"
        settings |= {"model_list": [], "general_settings": {"master_key": api_key, **general_settings}}
        offline_resources = (
            "MODEL_COST_MAP",
            "ANTHROPIC_BETA_HEADERS",
            "AUTOROUTER_PRESETS",
            "BLOG_POSTS",
            "POLICY_TEMPLATES",
        )
        environment = {f"LITELLM_LOCAL_{name}": "True" for name in offline_resources}
        environment |= {"LITELLM_LOG": "CRITICAL", "LITELLM_MODE": "PRODUCTION"}
        options = "--config", self.write_file(json.dumps(settings), ".yaml"), "--host", "127.0.0.1", "--port", port
        self.start_process(PROXY_CORE, PEERS_BIN_DIRECTORY / "litellm", *options, environment=environment)
        wait_for_url(f"http://127.0.0.1:{port}/health/liveliness")
        return Target(f"http://127.0.0.1:{port}{path}", api_key)


def add_stores_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--stores", nargs=2, metavar=("DATABASE_URL", "REDIS_URL"), help="an empty PostgreSQL database, and Redis"
    )


def build_store_environment(stores: Sequence[str] | None) -> dict[str, str]:
    """Return the relay's environment variables for the --stores option, or none for the embedded deployment."""
    return (
        {"DATABASE_URL": stores[0], "REDIS_URL": stores[1], "REACH_SECRET_KEY": secrets.token_hex()} if stores else {}
    )


def measure_ms(operation: Callable[[], object]) -> float:
    started_at = time.monotonic()
    operation()
    return 1000 * (time.monotonic() - started_at)


def wait_for_url(url: str) -> None:
    def is_responding() -> bool:
        with suppress(OSError), _open_url(url, timeout=30):
            return True
        return False

    wait_until(is_responding, START_TIMEOUT_SECONDS)


def _print_logged_problems(relay: RelayProcess) -> None:
    """Print the relay's output from its first warning or error on, which leaves out the banner."""
    if match := re.search(r"^.* (WARNING|ERROR) (.*\n?)*", relay.output, re.MULTILINE):
        print(match[0], file=sys.stderr)


def _build_envoy_address(port: int) -> dict[str, Any]:
    return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}
