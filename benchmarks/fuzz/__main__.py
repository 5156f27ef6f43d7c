"""Runs Schemathesis against the relay's OpenAPI schema.

Fails on a 500, a traceback or a response that violates the schema. Generated input contains host names, which the relay
would resolve and call. So the command re-executes itself in a network namespace that has only loopback. That needs
Linux, and root or unprivileged user namespaces.
"""

import argparse
import json
import os
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.fuzz.fixtures import FuzzConfig
from benchmarks.support.harness import PEERS_BIN_DIRECTORY, BenchmarkHarness, BenchmarkRelay
from tests.support.deployments.database_servers import DatabaseServers
from tests.support.environment import REPOSITORY_ROOT

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# The API specifies these four 5xx statuses for a call that its provider did not complete.
SCHEMATHESIS_CONFIG = '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "4xx", "502", "503", "504", "508"]\n'
INHERITED_VARIABLES = "PATH", "PYTHONPATH", "LANG", "BENCHMARK_PEERS"  # no proxy, database or OTLP settings


def enter_namespace() -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        user_options = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
        command = ["unshare", "--net", *user_options, sys.executable, "-m", "benchmarks.fuzz", *sys.argv[1:]]
        os.execvpe("unshare", command, {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def start_upstreams(harness: BenchmarkHarness, relay: BenchmarkRelay) -> FuzzConfig:
    agent_port, mcp_port = harness.start_stub("http_agent"), harness.start_stub("mcp_server")
    database_path = harness.directory / "shop.db"
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("CREATE TABLE orders (id INTEGER)")
    return FuzzConfig(
        relay.url,
        relay.api_key,
        f"http://127.0.0.1:{agent_port}/",
        f"http://127.0.0.1:{mcp_port}/mcp",
        f"sqlite:///{database_path}",
    )


def run_schemathesis(harness: BenchmarkHarness, config: FuzzConfig, options: list[str]) -> int:
    command = [
        str(PEERS_BIN_DIRECTORY / "schemathesis"),
        "--config-file",
        str(harness.write_file(SCHEMATHESIS_CONFIG, ".toml")),
        "run",
    ]
    command += [
        f"{config.relay_url}/api/schema",
        "--header",
        f"Authorization: Bearer {config.admin_api_key}",
        "--checks",
        CHECKS,
    ]
    command += ["--generation-database", "none", "--no-shrink", "--continue-on-failure", "--request-timeout", "30"]
    command += ["--suppress-health-check", "all", "--warnings", "off", *options]
    environment = {
        "SCHEMATHESIS_HOOKS": "benchmarks.fuzz.hooks",
        "PYTHONPATH": str(REPOSITORY_ROOT),
        "FUZZ_CONFIG": json.dumps(config),
    }
    return subprocess.call(command, env=os.environ | environment, cwd=harness.directory)


def analyze_responses(responses_path: Path, relay_log: str) -> list[str]:
    """Print the response counts by status and code, and return the failures that Schemathesis cannot detect."""
    rows = [line.split("\t") for line in responses_path.read_text().splitlines()]
    requested_operations, successful_operations = (
        {row[0] for row in rows},
        {operation for operation, status, _ in rows if status.startswith("2")},
    )
    outcomes = Counter(f"{status} {code}".strip() for _, status, code in rows)
    print(
        f"\n{len(rows):,} requests to {len(requested_operations)} operations, "
        f"of which {len(successful_operations)} succeeded at least once"
    )
    print(*(f"{count:>7,}  {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    failures = [
        f"{operation} never succeeded, so its response was not validated."
        for operation in sorted(requested_operations - successful_operations)
    ]
    failures += [
        f"{name} returned the code `unavailable`." for name in {row[0] for row in rows if row[2] == "unavailable"}
    ]
    return failures + ([f"The relay's log has a traceback:\n{relay_log}"] if "Traceback" in relay_log else [])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fuzz", description=__doc__, allow_abbrev=False)
    parser.epilog = "Other options go to `schemathesis run`, such as --include-path-regex or --phases."
    parser.add_argument("--production", action="store_true", help="run on temporary PostgreSQL and Redis servers")
    parser.add_argument("--seed", default="1")
    parser.add_argument("--max-examples", default="50", help="random cases for each operation")
    arguments, extra_options = parser.parse_known_args()
    enter_namespace()
    with BenchmarkHarness() as harness:
        servers = harness.enter_context(closing(DatabaseServers())) if arguments.production else None
        environment = servers.create_database() if servers else {}
        relay = harness.start_relay(environment, harness.write_file("log_sample_rate: 1", ".yaml"))
        config = start_upstreams(harness, relay)
        options = ["--seed", arguments.seed, "--max-examples", arguments.max_examples, "--phases", "coverage,fuzzing"]
        exit_status = run_schemathesis(harness, config, options + extra_options)
        relay.stop()  # flushes buffered writes, which can also fail
        failures = analyze_responses(harness.directory / "responses.tsv", relay.output)
    sys.exit("\n".join(failures) or exit_status)


if __name__ == "__main__":
    main()
