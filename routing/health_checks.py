"""Endpoint health checks: a GET of `health_check_url`, a protocol-specific probe, or the age of the last heartbeat."""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from yarl import URL

from reach_common import crypto
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import Problem
from reach_common.redaction import redact_secrets
from reach_common.secret_forms import collect_endpoint_secrets
from registry import config
from registry.actions.health import EARLY_CLAIM_TOLERANCE, HealthCheckResult, record_check_results, record_manual_check
from registry.models import Endpoint
from routing import upstream_protocols
from routing.transports.http_client import ConnectError, HttpClient, ProtocolError

MAX_PROBE_TIMEOUT_SECONDS = 5.0
MIN_PROBE_TIMEOUT_SECONDS = 0.8
MAX_CONCURRENT_PROBES = 1000
STORE_INTERVAL_SECONDS = 0.25
ROUTINE_BATCH_SIZE, NON_ROUTINE_BATCH_SIZE = 200, 20  # results per transaction, which blocks other writers

logger = logging.getLogger(__name__)

_executor = DatabaseExecutor("health")


async def check_endpoints(endpoints: Sequence[Endpoint], settings: config.Settings) -> None:
    """Check `endpoints` concurrently. Results are stored as they arrive, so a hung probe delays no other."""
    http_client = HttpClient(settings.parse_deny_networks())
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_PROBES)

    async def check_endpoint(endpoint: Endpoint) -> HealthCheckResult | None:
        if not endpoint.health_check_url:
            return HealthCheckResult(endpoint, _check_heartbeat(endpoint))
        async with semaphore:
            return await _check_with_probe(endpoint, http_client, settings)

    pending_tasks = {asyncio.create_task(check_endpoint(endpoint)) for endpoint in endpoints}
    try:
        while pending_tasks:
            done_tasks, pending_tasks = await asyncio.wait(pending_tasks, timeout=STORE_INTERVAL_SECONDS)
            results = [result for task in done_tasks if (result := task.result())]
            for is_routine, batch_size in ((False, NON_ROUTINE_BATCH_SIZE), (True, ROUTINE_BATCH_SIZE)):
                matching_results = [result for result in results if result.matches_stored_health is is_routine]
                for start in range(0, len(matching_results), batch_size):
                    # No deadline: no caller is waiting, and a timeout in the queue would lose the remaining results.
                    await _executor.run_with_deadline(
                        None, partial(record_check_results, matching_results[start : start + batch_size])
                    )
    finally:
        for task in pending_tasks:
            task.cancel()
        await http_client.close()


async def probe_now(endpoint: Endpoint, settings: config.Settings, actor: str) -> HealthCheckResult:
    if not endpoint.health_check_url:
        raise Problem("invalid_request", f"{endpoint} has no health_check_url to probe.")
    http_client = HttpClient(settings.parse_deny_networks())
    try:
        result = await _check_with_probe(endpoint, http_client, settings)
    finally:
        await http_client.close()
    if result is None:
        raise Problem("unavailable", "The probe failed with an error in the relay. Retry shortly.")
    await _executor.run_with_timeout(record_manual_check, result, actor)
    return result


async def _check_with_probe(
    endpoint: Endpoint, http_client: HttpClient, settings: config.Settings
) -> HealthCheckResult | None:
    """Probe `endpoint`. Return None after a local error, which indicates nothing about the endpoint."""
    timeout_seconds = min(
        MAX_PROBE_TIMEOUT_SECONDS, max(0.8 * settings.health_check.interval_seconds, MIN_PROBE_TIMEOUT_SECONDS)
    )
    try:
        failure_reason = await _send_probe(endpoint, http_client, timeout_seconds)
    except ConnectError as error:
        if error.is_local:
            return None
        failure_reason = str(error)
    except Exception:  # one endpoint's error must not discard the other results
        logger.exception("The probe of %s failed", endpoint.agent_id)
        return None
    if failure_reason:
        token = crypto.decrypt_secret(endpoint.encrypted_token)
        failure_reason = redact_secrets(
            failure_reason, collect_endpoint_secrets(token, endpoint.url, endpoint.health_check_url)
        )
    return HealthCheckResult(endpoint, failure_reason)


def _check_heartbeat(endpoint: Endpoint) -> str | None:
    """Return a failure reason if no heartbeat arrived since the previous check, or else None.

    A check counts at most one miss, however old the heartbeat is, so that a relay outage evicts no endpoint.
    """
    assert endpoint.heartbeat_at
    assert endpoint.check_claimed_at
    has_heartbeat = endpoint.heartbeat_at >= endpoint.check_claimed_at - EARLY_CLAIM_TOLERANCE
    return None if has_heartbeat else "no heartbeat received"


async def _send_probe(endpoint: Endpoint, http_client: HttpClient, timeout_seconds: float) -> str | None:
    """Return the failure reason, or None if `endpoint` is healthy."""
    protocol = upstream_protocols.protocols_by_name.get(endpoint.protocol)
    try:
        async with asyncio.timeout(timeout_seconds):
            if protocol:
                return await protocol.probe_endpoint(endpoint, http_client)
            return await _send_http_probe(endpoint, http_client, timeout_seconds)
    except TimeoutError:
        return f"no response within {timeout_seconds:g} s"
    except ProtocolError as error:
        return str(error)


async def _send_http_probe(endpoint: Endpoint, http_client: HttpClient, timeout_seconds: float) -> str | None:
    headers = {"Connection": "close"}
    token = crypto.decrypt_secret(endpoint.encrypted_token)
    if token and URL(endpoint.health_check_url).origin() == URL(endpoint.url or endpoint.health_check_url).origin():
        headers["Authorization"] = f"Bearer {token}"
    connection = await http_client.connect(endpoint.health_check_url, timeout_seconds)
    try:
        status = (await connection.send("GET", headers)).status
    finally:
        connection.close()
    return None if 200 <= status < 300 else f"returned HTTP {status}"
