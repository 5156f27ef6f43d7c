"""Counts failed or slow calls when one endpoint of a pool develops a fault, against tuned Envoy and HAProxy.

For each fault, every proxy has its own pool and receives the same calls at the same times.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import aiohttp
import uvloop

from benchmarks.support.fault_model import FAULTS, LoadProfile, sample_narrow_latency
from benchmarks.support.harness import LOAD_CORE, PROXY_CORE, BenchmarkHarness, BenchmarkRelay, Target, wait_for_url
from tests.support.ports import reserve_port

BASELINES = ("Envoy", "HAProxy")
PROXIES = ("relay", *BASELINES, "relay, idempotent")
MAX_CALLS_PER_SECOND = 900  # total of the concurrent trials, so that two cores are not saturated


@dataclass
class Trial:
    """One proxy under one fault, with its results. `ports[0]` is the faulty endpoint."""

    proxy: str
    fault: str
    target: Target
    faulty_process: subprocess.Popen[bytes]
    ports: list[int]
    failed_or_slow_count: int = 0
    failed_count: int = 0
    execution_counts: Counter[str] = field(default_factory=Counter)


def start_tuned_envoy(harness: BenchmarkHarness, ports: list[int], profile: LoadProfile) -> Target:
    """Start Envoy with least-request balancing, our breaker's two ejection rules, and connect retries."""
    outlier_detection = {
        "consecutive_5xx": 5,
        "failure_percentage_threshold": 30,
        "failure_percentage_request_volume": 20,
        "failure_percentage_minimum_hosts": 1,
        "enforcing_failure_percentage": 100,
        "interval": "5s",
        "base_ejection_time": "30s",
        "max_ejection_percent": 100,
        "successful_active_health_check_uneject_host": False,
    }
    health_check = {"timeout": "5s", "interval": "10s", "unhealthy_threshold": 3, "healthy_threshold": 1}
    cluster = {
        "lb_policy": "LEAST_REQUEST",
        "outlier_detection": outlier_detection,
        "health_checks": [{**health_check, "http_health_check": {"path": "/healthz"}}],
    }
    host_predicate = {
        "name": "previous_hosts",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate"
        },
    }
    retry_policy = {
        "retry_on": "connect-failure",
        "num_retries": 3,
        "retry_host_predicate": [host_predicate],
        "host_selection_retry_max_attempts": 10,
        "retry_back_off": {"base_interval": "0.001s"},
    }
    return harness.start_envoy(
        ports, cluster, {"timeout": f"{profile.deadline_seconds:.3f}s", "retry_policy": retry_policy}
    )


def start_tuned_haproxy(harness: BenchmarkHarness, ports: list[int], profile: LoadProfile) -> Target:
    """Start HAProxy with leastconn, a 30 s ejection after 5 consecutive errors, and connect retries."""
    port = reserve_port()
    servers = "\n".join(f"  server agent{upstream_port} 127.0.0.1:{upstream_port}" for upstream_port in ports)
    config = f"""
global
  nbthread 1
  maxconn 4000
listen agents
  bind 127.0.0.1:{port}
  mode http
  balance leastconn
  timeout connect 2s
  timeout client 1h
  timeout server {round(profile.deadline_seconds * 1000)}ms
  retries 3
  option redispatch 1
  option httpchk GET /healthz
  # The check that was already due counts as the first of two, so it stays out for the 30 s between them.
  default-server check inter 10s fastinter 30s downinter 30s rise 2
  default-server observe layer7 error-limit 5 on-error mark-down
{servers}
"""
    harness.start_process(PROXY_CORE, "haproxy", "-db", "-q", "-f", harness.write_file(config, ".cfg"))
    wait_for_url(f"http://127.0.0.1:{port}/healthz")
    return Target(f"http://127.0.0.1:{port}/reach")


def prepare_trials(
    harness: BenchmarkHarness, relay: BenchmarkRelay, profile: LoadProfile, faults: list[str]
) -> list[Trial]:
    pools = {
        (name, fault): [reserve_port() for _ in range(profile.endpoint_count)] for fault in faults for name in PROXIES
    }
    agent_command = [sys.executable, "-m", "benchmarks.stubs.scripted_agents"]
    harness.start_process(LOAD_CORE, *agent_command, *(port for ports in pools.values() for port in ports[1:]))
    faulty_processes = {
        pool: harness.start_process(LOAD_CORE, *agent_command, f"{ports[0]}:{pool[1]}") for pool, ports in pools.items()
    }
    trials = []
    for (name, fault), ports in pools.items():
        for port in ports:
            wait_for_url(f"http://127.0.0.1:{port}/healthz")
        if name in BASELINES:
            target = (start_tuned_envoy if name == "Envoy" else start_tuned_haproxy)(harness, ports, profile)
        else:
            target = relay.create_pool(f"pool_{ports[0]}", ports, idempotent=name != "relay")
        trials.append(Trial(name, fault, target, faulty_processes[name, fault], ports))
    return trials


async def run_trials(trials: list[Trial], profile: LoadProfile, seed: int) -> None:
    async def send_call(trial: Trial, call_id: str, seconds: float, faulty: bool) -> None:
        payload = {"id": call_id, "seconds": seconds, "faulty": faulty}
        body = trial.target.encode_body(payload, timeout_ms=round(profile.deadline_seconds * 1000))
        headers = {"Authorization": f"Bearer {trial.target.api_key}"}
        started_at, succeeded = time.monotonic(), False
        with suppress(aiohttp.ClientError):  # HAProxy propagates a broken upstream connection
            async with session.post(trial.target.url, data=body, headers=headers) as response:
                await response.read()
                succeeded = response.status == 200
        trial.failed_count += not succeeded
        trial.failed_or_slow_count += profile.is_failed_or_slow(succeeded, time.monotonic() - started_at)

    async def count_executions(trial: Trial, port: int) -> None:
        async with session.get(f"http://127.0.0.1:{port}/runs") as response:
            trial.execution_counts.update(
                call_id for call_id in await response.json() if call_id.startswith(f"{trial.ports[0]}-")
            )

    async def kill_after_warm_up() -> None:
        await asyncio.sleep(profile.warm_up_seconds)
        for trial in trials:
            if trial.fault == "killed":
                await count_executions(trial, trial.ports[0])
                trial.faulty_process.kill()

    random = Random(seed)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(kill_after_warm_up())
            load_started_at = time.monotonic()
            for index, arrival_offset in enumerate(profile.generate_arrivals(random)):
                await asyncio.sleep(load_started_at + arrival_offset - time.monotonic())
                seconds = profile.latency_seconds * sample_narrow_latency(random)
                for trial in trials:
                    task_group.create_task(
                        send_call(
                            trial, f"{trial.ports[0]}-{index}", seconds, arrival_offset >= profile.warm_up_seconds
                        )
                    )
        for trial in trials:
            for port in trial.ports[trial.fault == "killed" : 2]:  # one port of each agent process
                await count_executions(trial, port)


def run_round(profile: LoadProfile, seed: int) -> list[Trial]:
    faults_per_batch = max(1, int(MAX_CALLS_PER_SECOND / profile.calls_per_second / len(PROXIES)))
    trials = []
    for start in range(0, len(FAULTS), faults_per_batch):
        with BenchmarkHarness() as harness:
            batch = prepare_trials(
                harness, harness.start_relay(), profile, list(FAULTS[start : start + faults_per_batch])
            )
            time.sleep(1)  # for the first health checks
            uvloop.run(run_trials(batch, profile, seed))
        trials += batch
    return trials


def print_report(profile: LoadProfile, trials: list[Trial], rounds: int) -> None:
    failed_or_slow_counts: Counter[tuple[str, str]] = Counter()
    for trial in trials:
        failed_or_slow_counts[trial.proxy, trial.fault] += trial.failed_or_slow_count
    print(f"\n| {profile} | {' | '.join(FAULTS)} | All |\n|---|{'--:|' * (len(FAULTS) + 1)}")
    for name in PROXIES:
        counts = [failed_or_slow_counts[name, fault] / rounds for fault in FAULTS]
        print(f"| {name} | {' | '.join(f'{count:.1f}' for count in [*counts, sum(counts)])} |")
    best_baseline_count = sum(min(failed_or_slow_counts[baseline, fault] for baseline in BASELINES) for fault in FAULTS)
    ratio = sum(failed_or_slow_counts["relay", fault] for fault in FAULTS) / best_baseline_count
    print(f"\nFailed or slow calls, relative to the better baseline in each fault: {ratio:.2f}")
    duplicate_count = sum(
        count > 1 for trial in trials if trial.proxy == "relay" for count in trial.execution_counts.values()
    )
    failed_count = sum(trial.failed_count for trial in trials if trial.proxy == "relay, idempotent")
    print(
        f"Non-idempotent calls that ran twice: {duplicate_count}. Idempotent calls that failed: {failed_count}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoints", type=int, default=5)
    parser.add_argument("--rate", type=float, default=40, help="calls per second")
    parser.add_argument("--latency", type=float, default=0.06, help="of a healthy endpoint, in seconds")
    parser.add_argument("--seconds", type=float, default=20, help="of each fault, after half as long without a fault")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    profile = LoadProfile(options.endpoints, options.rate, options.latency, options.seconds)
    print_report(
        profile, [trial for seed in range(options.rounds) for trial in run_round(profile, seed)], options.rounds
    )


if __name__ == "__main__":
    main()
