"""Runs all benchmarks, or those named. Benchmarks that depend on the database run on both deployments."""

import argparse
import subprocess
import sys
from contextlib import closing

from tests.support.deployments.database_servers import DatabaseServers

DATABASE_BENCHMARKS = ["interfaces", "features", "scale", "console", "messages", "context", "protocols.a2a_throughput"]
EMBEDDED_ONLY_BENCHMARKS = [
    "overhead",
    "fault_tolerance",
    "concurrency_memory",
    "overload",
    "simulation",
    "client",
    "tools.http_throughput",
    "tools.blocking_adapters",
    "tools.openapi_import",
    "protocols.mcp_throughput",
]


def run_benchmark(name: str, deployment: str, *options: str) -> None:
    print(f"\n## {name}, {deployment}\n", flush=True)
    if exit_status := subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options]):
        sys.exit(exit_status)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=", ".join(DATABASE_BENCHMARKS + EMBEDDED_ONLY_BENCHMARKS)
    )
    for name in parser.parse_args().names or DATABASE_BENCHMARKS + EMBEDDED_ONLY_BENCHMARKS:
        run_benchmark(name, "embedded")
        if name in DATABASE_BENCHMARKS:
            with closing(DatabaseServers()) as servers:
                environment = servers.create_database()
                run_benchmark(name, "production", "--stores", environment["DATABASE_URL"], environment["REDIS_URL"])


if __name__ == "__main__":
    main()
