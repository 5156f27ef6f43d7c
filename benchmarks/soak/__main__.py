"""Kills and pauses the processes of a production deployment under load, then fills an embedded deployment's disk.

Exits with status 1 if an invariant is violated. Needs Linux, with PostgreSQL and Redis installed.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

import msgspec

from benchmarks.soak import full_disk, production
from benchmarks.soak.invariants import INVARIANT_CHECKS
from benchmarks.soak.report import format_report
from benchmarks.soak.runner import run_scenario
from benchmarks.support.harness import BenchmarkHarness


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="on PostgreSQL and Redis; 0 skips that scenario")
    parser.add_argument("--disk-minutes", type=float, default=2, help="on the small disk; 0 skips that scenario")
    parser.add_argument("--seed", type=int, default=1, help="of the requests, and of the faults' order and durations")
    parser.add_argument(
        "--logs", type=Path, help="a directory in which to keep the event log and each process's output"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that cleanup stops the child processes

    has_violations, initial_times = False, os.times()
    for name, set_up_scenario, minutes in (
        ("production", production.set_up_scenario, options.minutes),
        ("full-disk", full_disk.set_up_scenario, options.disk_minutes),
    ):
        if minutes <= 0:
            continue
        with BenchmarkHarness() as harness:
            log_directory = (options.logs or harness.directory).resolve() / name
            result = run_scenario(*set_up_scenario(harness, log_directory, options.seed), 60 * minutes, options.seed)
            (log_directory / "calls.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(result.calls))
            (log_directory / "usage.json").write_bytes(msgspec.json.encode(result.usage))
        violations = {invariant: list(check(result)) for invariant, check in INVARIANT_CHECKS.items()}
        has_violations |= any(violations.values())
        print(f"\n## {name}, seed {options.seed}\n\n{format_report(result, violations)}\n", flush=True)
    final_times = os.times()
    cpu_seconds = sum(final_times[:4]) - sum(initial_times[:4])
    print(f"All processes together used {cpu_seconds / (final_times.elapsed - initial_times.elapsed):.2f} of a core.")
    return int(has_violations)


if __name__ == "__main__":
    sys.exit(main())
