"""Generates load with wrk."""

import json
import subprocess
import sys
import time
from typing import NamedTuple

from benchmarks.support.harness import LOAD_CORE, BenchmarkHarness, Target

CONNECTION_COUNT = 32
WRK_REPORT_SCRIPT = """
done = function(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  local rate = summary.requests / summary.duration * 1e6
  io.write(string.format("\\n[%f, %f, %d]", rate, latency:percentile(50) / 1000, failed))
end
"""


class WrkResult(NamedTuple):
    rate: float
    p50_ms: float
    error_count: int


def run_wrk(
    harness: BenchmarkHarness, target: Target, body: bytes, connection_count: int, seconds: int, lua_script: str = ""
) -> WrkResult:
    """POST `body` to `target` with wrk for `seconds`. Exit if any request fails."""
    script_path = harness.write_file(
        f'wrk.method = "POST"\nwrk.body = [==[{body.decode()}]==]\n{lua_script}{WRK_REPORT_SCRIPT}', ".lua"
    )
    headers = ["-H", "Content-Type: application/json", "-H", f"Authorization: Bearer {target.api_key}"]
    options = [f"-c{connection_count}", f"-d{seconds}s", "-t1", "--timeout", "30s", "-s", str(script_path), *headers]
    output = subprocess.check_output(["taskset", "-c", str(LOAD_CORE), "wrk", *options, target.url], text=True)
    result = WrkResult(*json.loads(output.splitlines()[-1]))
    if result.error_count:
        sys.exit(f"No result: {result.error_count} calls to {target.url} failed.")
    time.sleep(1.5)  # lets buffered writes finish, so that they do not affect the next run
    return result
