"""The page on which to investigate each kind of finding."""

from typing import NamedTuple

from django.urls import reverse

from console import page_urls
from console.models import Finding
from messaging.models import DeadLetter
from registry.models import TOOL_PREFIX

Kind = Finding.Kind


class NextStep(NamedTuple):
    label: str
    url: str


def get_next_step(finding: Finding) -> NextStep:
    if finding.kind == Kind.DEAD_LETTERS:
        is_by_topic = finding.reason in (DeadLetter.Reason.NO_SUBSCRIBER, DeadLetter.Reason.HOP_LIMIT)
        subject_filter = {"topic" if is_by_topic else "subscription": finding.subject}
        query = subject_filter | {"reason": finding.reason, "up_to": str(finding.last_row_id)}
        return NextStep("View dead letters", reverse("dead-letters", query=query))
    if finding.kind == Kind.REQUEST_TIMEOUTS:
        return NextStep("View requests", reverse("timed-out-requests", query={"up_to": finding.last_row_id}))
    if finding.kind in (Kind.BACKLOG_FULL, Kind.CONSUMER_LAG):
        return NextStep("View subscription", reverse("subscriptions", query={"subscription": finding.subject}))
    return _get_routing_step(finding)


def _get_routing_step(finding: Finding) -> NextStep:
    calls_url = reverse("calls", query={"capability": finding.capability})
    if finding.agent_id:
        page_url = page_urls.get_endpoint_url(finding.agent_id)
    else:
        page_url = page_urls.get_capability_url(finding.capability)
    if finding.capability.startswith(TOOL_PREFIX):
        throttling_step = NextStep("View limits", f"{page_url}#policy")
    else:
        throttling_step = NextStep("Lower weight", page_url)
    drift_span = "1h" if finding.history_bucket_minutes == 1 else "7d"
    unacknowledged_calls_url = f"{calls_url}&outcome=in_doubt&newer_than_row={finding.last_acknowledged_id}"
    return {
        Kind.NO_PROVIDER: NextStep("View providers", page_url),
        Kind.LAST_PROVIDER: NextStep("View providers", page_url),
        Kind.FAILED_CALLS: NextStep("View failed calls", f"{calls_url}&outcome=failed"),
        Kind.FAILED_ATTEMPTS: NextStep("View errors", f"{page_url}#errors"),
        Kind.SLOW_TOOL: NextStep("View latency", f"{page_url}?span=24h"),
        Kind.LATENCY_DRIFT: NextStep("View latency", f"{page_url}?span={drift_span}"),
        Kind.UNKNOWN_OUTCOME: NextStep("Review calls", unacknowledged_calls_url),
        Kind.THROTTLED: throttling_step,
        Kind.UNSUPPORTED_VERSION: NextStep("View versions", f"{page_url}#versions"),
        Kind.UNROUTABLE: NextStep("View callers", f"{calls_url}&outcome=failed"),
        Kind.LOAD_SKEW: NextStep("Compare providers", page_url),
    }[Kind(finding.kind)]
