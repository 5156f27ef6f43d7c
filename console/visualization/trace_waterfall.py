"""One trace as a waterfall: calls, attempts and messages, each nested under the span that caused it."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Exists, OuterRef, Subquery

from agent_reach.dispatch.outcome import FAULT_OUTCOMES
from console import formatting
from console.charts import Tick
from console.severity import Severity
from messaging.models import DeadLetter, Delivery, Message, Subscription
from routing.models import CallLogEntry

MAX_CALLS = MAX_MESSAGES = 200
MAX_INDENT_DEPTH = 9


@dataclass(eq=False)
class CallSpan:
    """A call, or one of its attempts if `attempt` is set.

    `start_ms` is relative to the start of the trace. `left` and `width` are the bar's geometry, as percentages.
    """

    call: CallLogEntry
    attempt: dict[str, Any] | None
    start_ms: float
    duration_ms: float
    depth: int = 0
    left: str = ""
    width: str = ""

    @property
    def kind(self) -> str:
        return "attempt" if self.attempt else "call"

    @property
    def severity(self) -> Severity:
        outcome = self.attempt["outcome"] if self.attempt else self.call.outcome
        if outcome in ("ok", "abandoned"):
            return Severity.OK if outcome == "ok" else Severity.NEUTRAL
        is_fault = outcome in FAULT_OUTCOMES or (not self.attempt and self.call.status >= 500)
        return Severity.CRITICAL if is_fault else Severity.WARNING

    @property
    def skip_reasons(self) -> list[tuple[str, str]]:
        """The endpoints that were skipped, as (formatted agent ids, reason) pairs grouped by reason."""
        agent_ids_by_reason: defaultdict[str, list[str]] = defaultdict(list)
        for agent_id, reason in self.call.passed_over.items():
            agent_ids_by_reason[reason].append(agent_id)
        return [(formatting.format_list(agent_ids), reason) for reason, agent_ids in agent_ids_by_reason.items()]


@dataclass(eq=False)
class MessageSpan:
    """A published message. Its duration is zero, because the time at which it was handled is not recorded."""

    message: Message
    start_ms: float
    is_unacknowledged: bool  # by at least one subscription
    dead_letter_id: int | None
    duration_ms: float = 0
    depth: int = 0
    left: str = ""
    width: str = ""
    kind: str = "message"

    @property
    def severity(self) -> Severity:
        if self.dead_letter_id:
            return Severity.CRITICAL
        return Severity.NEUTRAL if self.is_unacknowledged else Severity.OK


class Waterfall(NamedTuple):
    spans: list[CallSpan | MessageSpan]
    started_at: datetime
    ticks: list[Tick]
    duration_ms: float
    call_count: int
    message_count: int
    is_truncated: bool  # the trace exceeds MAX_CALLS or MAX_MESSAGES
    has_orphans: bool  # some calls have a parent call that is not in the log


def build_waterfall(trace_id: str) -> Waterfall | None:
    """Build the waterfall of `trace_id`, or return None if it has no logged call or message."""
    # A call is logged when it ends, so the root has the highest id. Ordering by hops keeps it within the limit.
    call_rows = list(CallLogEntry.objects.filter(trace_id=trace_id).order_by("hops", "id")[: MAX_CALLS + 1])
    calls = sorted(call_rows[:MAX_CALLS], key=lambda call: (call.at, call.hops))
    message_pk = OuterRef("pk")
    # Deliveries of deleted subscriptions are pruned later.
    has_subscription = Exists(Subscription.objects.filter(pk=OuterRef("subscription")))
    message_rows = list(
        Message.objects.filter(trace_id=trace_id)
        .defer("payload")
        .annotate(
            is_unacknowledged=Exists(Delivery.objects.filter(has_subscription, message=message_pk)),
            first_dead_letter_id=Subquery(DeadLetter.objects.filter(message=message_pk).order_by().values("pk")[:1]),
        )[: MAX_MESSAGES + 1]  # unordered, because sorting would read every row
    )
    if not (calls or message_rows):
        return None
    messages = sorted(message_rows, key=lambda message: message.pk)[:MAX_MESSAGES]
    started_at = min([*(call.at for call in calls), *(message.published_at for message in messages)])
    message_spans = {
        message.span: MessageSpan(
            message,
            (message.published_at - started_at).total_seconds() * 1000,
            message.is_unacknowledged,
            message.first_dead_letter_id,
        )
        for message in messages
    }
    children: defaultdict[CallSpan | MessageSpan | None, list[CallSpan | MessageSpan]] = defaultdict(list)
    call_spans = [
        CallSpan(call, None, (call.at - started_at).total_seconds() * 1000, call.latency_ms) for call in calls
    ]
    attempt_spans = {}
    for call_span in call_spans:
        for attempt in call_span.call.attempts:
            attempt_spans[attempt["span"]] = CallSpan(
                call_span.call, attempt, call_span.start_ms + attempt["start_ms"], attempt["latency_ms"]
            )
            children[call_span].append(attempt_spans[attempt["span"]])
    call_span_by_id = {call_span.call.call_id[:16]: call_span for call_span in call_spans if call_span.call.call_id}
    parents: dict[str, CallSpan | MessageSpan] = {**call_span_by_id, **attempt_spans, **message_spans}
    for call_span in call_spans:
        parent = parents.get(call_span.call.parent_span) or _find_enclosing_attempt(call_span, attempt_spans)
        children[parent].append(call_span)
    for message_span in message_spans.values():
        children[parents.get(message_span.message.parent_span)].append(message_span)
    for siblings in children.values():
        siblings.sort(key=lambda span: span.start_ms)

    spans, stack = [], children[None][::-1]
    while stack:
        spans.append(span := stack.pop())
        for child in reversed(children[span]):
            child.depth = min(span.depth + 1, MAX_INDENT_DEPTH)
            stack.append(child)
    duration_ms = max(max(span.start_ms + span.duration_ms for span in spans), 1 if message_spans else 0.001)
    for span in spans:
        span.left = f"{min(100 * span.start_ms / duration_ms, 99.6):.2f}%"
        span.width = f"{max(100 * span.duration_ms / duration_ms, 0.4):.2f}%"
    ticks = [
        Tick(f"{25 * quarter}%", formatting.format_latency(duration_ms * quarter / 4000) if quarter else "0")
        for quarter in range(5)
    ]
    is_truncated = len(call_rows) > MAX_CALLS or len(message_rows) > MAX_MESSAGES
    has_orphans = any(isinstance(root, CallSpan) and root.call.hops for root in children[None])
    return Waterfall(spans, started_at, ticks, duration_ms, len(calls), len(message_spans), is_truncated, has_orphans)


def _find_enclosing_attempt(call_span: CallSpan, attempt_spans: dict[str, CallSpan]) -> CallSpan | None:
    """Infer the parent of `call_span` from its start time and hop count, or return None if that is ambiguous.

    This is needed when an agent with its own tracing reports one of its own spans as the parent.
    """
    candidates = [
        attempt_span
        for attempt_span in attempt_spans.values()
        if attempt_span.call.hops == call_span.call.hops - 1
        and attempt_span.start_ms <= call_span.start_ms <= attempt_span.start_ms + attempt_span.duration_ms
    ]
    return candidates[0] if len(candidates) == 1 else None
