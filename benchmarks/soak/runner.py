"""Runs one soak scenario: continuous load, and a sequence of faults with a recovery after each."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from agent_reach import Context, ReachError
from benchmarks.soak.deployment import STABLE_RELAY, SoakDeployment
from benchmarks.soak.event_log import CallRecord, Execution
from benchmarks.soak.faults import FaultWindow, Outage
from benchmarks.soak.fixtures import STABLE_AGENT, SUBSCRIBERS
from benchmarks.soak.load import LoadGenerator
from benchmarks.soak.recovery import RECOVERY_TIMEOUT_SECONDS, wait_for_endpoints, wait_for_recovery
from benchmarks.soak.resource_usage import ResourceUsage, sample_resource_usage
from tests.support.deployments.processes import list_child_pids

FAULT_GAP_SECONDS = 4


@dataclass
class SoakResult:
    seconds: float
    calls: list[CallRecord]
    executions: list[Execution]
    stored_append_counts: Counter[str]  # by call id, read from the contexts at the end
    outages: list[Outage]
    usage: dict[str, list[ResourceUsage]]

    def list_unhandled_messages(self) -> list[tuple[str, str]]:
        """Return (message id, subscription) for each accepted message that no agent has logged."""
        handled_deliveries = {(execution.id, execution.subscription) for execution in self.executions}
        expected_deliveries = [
            (call.id, subscription) for call in self.list_successful_calls("message") for subscription in SUBSCRIBERS
        ]
        return [delivery for delivery in expected_deliveries if delivery not in handled_deliveries]

    def list_successful_calls(self, kind: str) -> list[CallRecord]:
        return [call for call in self.calls if call.kind == kind and call.code == "ok"]


def run_scenario(
    deployment: SoakDeployment, fault_windows: Iterator[FaultWindow], seconds: float, seed: int
) -> SoakResult:
    event_log, api_key = deployment.event_log, deployment.create_caller_key()
    load, outages = LoadGenerator(deployment.relay_urls, api_key, event_log, seed), []
    stable_pids = {name: deployment.processes[name].process.pid for name in (STABLE_RELAY, STABLE_AGENT)}
    stable_pids |= zip(["Celery"], list_child_pids(stable_pids[STABLE_RELAY]), strict=False)  # embedded deployment only
    wait_for_endpoints(deployment)
    started_at = time.monotonic()
    with load.run_in_background(), sample_resource_usage(stable_pids) as usage:
        if unmet_conditions := wait_for_recovery(deployment, started_at):
            raise SystemExit(f"Unmet conditions before any fault: {', '.join(unmet_conditions)}")
        while time.monotonic() < started_at + seconds:
            outages.append(outage := _inject_faults(deployment, load, next(fault_windows)))
            state = f"missing: {', '.join(outage.unmet_conditions)}" if outage.unmet_conditions else "recovered"
            print(
                f"{time.strftime('%X')} {outage.name}, {outage.repaired_at - outage.started_at:.0f} s; "
                f"{outage.recovered_at - outage.repaired_at:.0f} s later, {state}",
                flush=True,
            )
    result = SoakResult(
        time.monotonic() - started_at, event_log.calls, event_log.read_executions(), Counter(), outages, usage
    )
    deadline = time.monotonic() + RECOVERY_TIMEOUT_SECONDS
    while result.list_unhandled_messages() and time.monotonic() < deadline:
        time.sleep(1)
        result.executions = event_log.read_executions()
    for name in {call.group for call in result.list_successful_calls("append")}:
        with suppress(ReachError):  # an unreadable context counts as lost
            history = Context(name, relay_url=deployment.stable_relay.url, key=api_key).history()
            result.stored_append_counts.update(entry["message"]["content"] for entry in history)
    return result


def _inject_faults(deployment: SoakDeployment, load: LoadGenerator, window: FaultWindow) -> Outage:
    """Inject the faults of `window`, repair them, and wait for recovery.

    No call failures are injected during recovery, because such a call could be a breaker's probe.
    """
    load.injects_call_failures = True
    time.sleep(FAULT_GAP_SECONDS)
    started_at = time.monotonic()
    with ExitStack() as active_faults:
        for fault in window.faults:
            active_faults.enter_context(fault.inject())
        time.sleep(window.seconds)
        load.injects_call_failures = False
    repaired_at = time.monotonic()
    unmet_conditions = wait_for_recovery(deployment, repaired_at)
    return Outage(window, started_at, repaired_at, time.monotonic(), unmet_conditions)
