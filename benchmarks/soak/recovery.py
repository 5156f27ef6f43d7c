"""Detects recovery from a fault, from the calls and health checks since it was repaired."""

import time
from datetime import UTC, datetime, timedelta

from agent_reach import Client, ReachError
from benchmarks.soak.deployment import SoakDeployment
from benchmarks.soak.fixtures import AGENTS, SUBSCRIBERS
from benchmarks.soak.load import REQUESTS_PER_SECOND
from tests.support.polling import wait_until

RECOVERY_TIMEOUT_SECONDS = 60  # a breaker stays open for 30 s, and health checks run every 10 s
ENDPOINTS = [f"{agent}{suffix}" for agent in AGENTS for suffix in ("", "-limited", "-stream")]


def wait_for_endpoints(deployment: SoakDeployment) -> None:
    wait_until(lambda: not _list_missing_health_checks(deployment, 0), RECOVERY_TIMEOUT_SECONDS)


def wait_for_recovery(deployment: SoakDeployment, since: float) -> list[str]:
    """Wait up to RECOVERY_TIMEOUT_SECONDS from `since`, and return the recovery conditions that are still unmet."""
    while (
        unmet_conditions := _list_unmet_conditions(deployment, since)
    ) and time.monotonic() < since + RECOVERY_TIMEOUT_SECONDS:
        time.sleep(1)
    return unmet_conditions


def _list_unmet_conditions(deployment: SoakDeployment, since: float) -> list[str]:
    exited_processes = [
        f"{name} has exited" for name, process in deployment.processes.items() if process.process.poll() is not None
    ]
    return (
        exited_processes or _list_missing_traffic(deployment, since) or _list_missing_health_checks(deployment, since)
    )


def _list_missing_traffic(deployment: SoakDeployment, since: float) -> list[str]:
    calls = [call for call in deployment.event_log.calls if call.started_at > since and call.code == "ok"]
    call_ids = {call.id for call in calls}
    successful_routes = {(call.kind, call.relays) for call in calls}
    active_handlers = {
        (execution.agent, execution.subscription)
        for execution in deployment.event_log.read_executions()
        if execution.id in call_ids
    }
    active_subscriptions = {subscription for _, subscription in active_handlers}
    return [
        *(
            f"{kind} through {relay}"
            for kind in REQUESTS_PER_SECOND
            for relay in deployment.relay_urls
            if (kind, (relay,)) not in successful_routes
        ),
        *(f"calls to {agent}" for agent in AGENTS if (agent, "") not in active_handlers),
        *(f"messages to {subscription}" for subscription in SUBSCRIBERS if subscription not in active_subscriptions),
    ]


def _list_missing_health_checks(deployment: SoakDeployment, since: float) -> list[str]:
    """Describe each endpoint that lacks a closed breaker or a passed health check after `since`.

    Such a check shows that beat, Redis, the worker and the database all work.
    """
    repaired_at = datetime.now(UTC) - timedelta(seconds=time.monotonic() - since)
    try:
        client = Client(deployment.stable_relay.url, deployment.stable_relay.api_key)
        endpoints = client.api("GET", "/api/endpoints")["results"]
    except ReachError as error:
        return [f"the list of endpoints ({error.code})"]
    healthy_ids = {
        endpoint["agent_id"]
        for endpoint in endpoints
        if (endpoint["health"], endpoint["breaker"]) == ("healthy", "closed")
        and endpoint["checked_at"]
        and datetime.fromisoformat(endpoint["checked_at"]) > repaired_at
    }
    return [f"a fresh health check and a closed breaker for {name}" for name in ENDPOINTS if name not in healthy_ids]
