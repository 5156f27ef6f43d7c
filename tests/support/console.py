"""Writes what the console reports on directly to the active deployment's database, and reads back its findings."""

import time

from django.db import connection
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext
from django.urls import resolve
from django.utils import timezone

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from console import actions, tasks
from console.models import Finding
from console.queries.fleet_status import FleetStatus
from console.queries.status_summary import summarize_status
from messaging.models import DeadLetter, Delivery, Message, Subscription
from registry.actions.endpoints import EndpointUpdate, update_endpoint
from registry.actions.health import record_breaker_transition
from registry.models import Endpoint, Settings
from routing.actions import store_call_log_entries
from tests.support.environment import make_unique_name
from tests.support.factories import store_statistics
from toolbox.actions import parse_definitions, save_tools

ACTOR = "a test"
TRACE_ID = "a" * 32
BREAKER_REASON = "5 consecutive failures"
MARKUP = "<img src=x onerror=alert(1)>"


def open_breaker(agent_id, channel="http"):
    _set_breaker_state(agent_id, channel, "open", BREAKER_REASON)


def close_breaker(agent_id, channel="http"):
    _set_breaker_state(agent_id, channel, "closed", "a probe succeeded")


def _set_breaker_state(agent_id, channel, state, reason):
    previous_since = Endpoint.objects.get(agent_id=agent_id).breaker_statuses[channel].since
    since = max(timezone.now().timestamp(), previous_since + 0.001)  # an older transition would be ignored
    record_breaker_transition(agent_id, channel, BreakerStatus(state, reason, since, since + 600 * (state == "open")))


def set_drained(agent_id, is_drained=True):
    update_endpoint(agent_id, EndpointUpdate(drained=is_drained), ACTOR)


def log_call(**fields):
    """Store a call log entry, by default for a timeout of the capability `pay`."""
    defaults = {"at": timezone.now(), "trace_id": TRACE_ID, "capability": "pay", "caller": "shop", "status": 504}
    defaults |= {"outcome": "timeout", "latency_ms": 1, "payload_bytes": 0, "attempts": [], "passed_over": {}}
    store_call_log_entries([defaults | fields])


def define_tools(*names, actor=ACTOR, **values):
    save_tools(
        parse_definitions([{"name": name, "endpoint": "http://127.0.0.1:1/", **values} for name in names]), actor
    )


def store_tool_calls(name, count, attempt_outcome="ok", call_outcome="ok"):
    """Store `count` calls of 100 ms, with one attempt each."""
    store_statistics("attempt", count, f"tool:{name}", f"tool:{name}", outcome=attempt_outcome)
    store_statistics("call", count, f"tool:{name}", f"tool:{name}", outcome=call_outcome)


def create_message(topic="order.created", publisher="shop", **fields):
    defaults = {"name": make_unique_name("message"), "span": make_unique_name("s"), "trace_id": TRACE_ID}
    defaults |= {"hops": 0, "path": "[]", "at": timezone.now().timestamp(), "payload": "1"}
    return Message.objects.create(topic=topic, publisher=publisher, **defaults | fields)


def create_subscription(owner, *topics, backlog=0, oldest_age_seconds=0):
    """Create `owner`/inbox. With a `backlog`, only the oldest delivery is stored."""
    subscription = Subscription.objects.create(
        owner=owner, name="inbox", topics=topics, backlog=backlog, lease_seconds=30, max_attempts=3, gap_seconds=5
    )
    if backlog:
        fields = {"sequence": -1, "size": 1, "attempt": 0, "arrived_at": time.time() - oldest_age_seconds}
        Delivery.objects.create(subscription=subscription, message=create_message(), **fields)
    return subscription


def create_dead_letter(topic="order.created", subscription=None, **message_fields):
    owner, reason = (subscription.owner, "max_attempts") if subscription else ("shop", "no_subscriber")
    message = create_message(topic, **message_fields)
    return DeadLetter.objects.create(message=message, subscription=subscription, owner=owner, reason=reason)


def detect_findings():
    """Run the periodic task, and return the active findings, most severe first."""
    tasks.update_findings()
    return sorted(Finding.filter_active(), key=lambda finding: (finding.sort_key, finding.title))


def detect_finding_kinds():
    return [finding.kind for finding in detect_findings()]


def dismiss_finding(finding):
    actions.dismiss_finding(finding.pk, finding.last_row_id, ACTOR)


def compute_status_summary():
    tasks.update_findings()
    return summarize_status(FleetStatus.load(Settings.load_current()))


def count_page_queries(user, path):
    """Render the page at `path` in this thread, with no middleware, and return the number of its queries."""
    request, match = RequestFactory().get(path), resolve(path.partition("?")[0])
    request.user = user
    with CaptureQueriesContext(connection) as queries:
        assert match.func(request, **match.kwargs).status_code == 200
    return len(queries)
