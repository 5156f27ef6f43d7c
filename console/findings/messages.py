"""Findings about messaging: dead letters, timed-out requests and subscription backlogs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from django.db.models import Count, Max, OuterRef, QuerySet, Subquery

from console.formatting import (
    format_count,
    format_counts,
    format_duration,
)
from console.models import Finding
from console.queries import id_ranges
from messaging import backlog_queries
from messaging.models import DeadLetter, Message, PendingRequest, Subscription
from registry.models import Settings

MAX_SCANNED_ROWS = 10_000  # applies separately to dead letters and to requests
MAX_TOPICS_PER_REASON = 10  # more are merged into one finding, because publishers can invent topics
Reason = DeadLetter.Reason


class DeadLetterGroup(NamedTuple):
    """Dead letters with the same cause."""

    subject: str  # their subscription, else their topic; empty if the group spans many topics
    reason: str
    topic_counts: Counter[str]
    last_id: int

    def format_title(self, is_truncated: bool = False) -> str:
        count_text = format_count(self.topic_counts.total(), "dead letter")
        location = self.subject or format_count(len(self.topic_counts), "topic")
        cause_text = {
            Reason.MAX_ATTEMPTS: f"in {location}: max attempts exceeded",
            Reason.FORBIDDEN: f"in {location}: missing grant",
            Reason.NO_SUBSCRIBER: f"on {location}: no subscriber",
            Reason.HOP_LIMIT: f"on {location}: hop limit exceeded",
        }[Reason(self.reason)]
        return f"{'At least ' if is_truncated else ''}{count_text} {cause_text}"


def iter_findings() -> Iterator[Finding]:
    yield from _iter_dead_letter_findings()
    yield from _iter_timeout_findings()
    yield from _iter_backlog_findings()


def group_dead_letters(dead_letters: QuerySet[DeadLetter]) -> list[DeadLetterGroup]:
    """Group `dead_letters` by cause, largest group first."""
    topic_counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    last_ids: Counter[tuple[str, str]] = Counter()
    columns = "owner", "subscription__name", "reason", "topic"
    # A subquery, because with a join PostgreSQL may scan the whole message table.
    message_topic = Subquery(Message.objects.filter(pk=OuterRef("message")).values("topic"))
    rows = list(
        dead_letters.annotate(topic=message_topic).order_by().values_list(*columns).annotate(Count("id"), Max("id"))
    )
    topic_count_by_reason = Counter(reason for reason, _ in {row[2:4] for row in rows})
    for owner, name, reason, topic, count, last_id in rows:
        topic_subject = topic if topic_count_by_reason[reason] <= MAX_TOPICS_PER_REASON else ""
        cause = f"{owner}/{name}" if name else topic_subject, reason
        topic_counts[cause][topic] += count
        last_ids[cause] = max(last_ids[cause], last_id)
    groups = [DeadLetterGroup(*cause, topic_counts[cause], last_ids[cause]) for cause in topic_counts]
    return sorted(groups, key=lambda group: -group.topic_counts.total())


def _iter_dead_letter_findings() -> Iterator[Finding]:
    id_range = id_ranges.get_latest_range(DeadLetter, MAX_SCANNED_ROWS)
    groups = group_dead_letters(DeadLetter.objects.filter(id_range.condition))
    details = dict(DeadLetter.objects.filter(pk__in=[group.last_id for group in groups]).values_list("pk", "detail"))
    for group in groups:
        topics_text = "" if group.subject in group.topic_counts else f"Topics: {format_counts(group.topic_counts, 3)}. "
        yield Finding(
            kind=Finding.Kind.DEAD_LETTERS,
            subject=group.subject,
            reason=group.reason,
            title=group.format_title(id_range.has_older),
            evidence=f"{topics_text}Latest error: {details.get(group.last_id, '')}",
            last_row_id=group.last_id,
        )
    if id_range.has_older:  # a flood of newer dead letters must not clear a finding whose rows still exist
        current_causes = {(group.subject, group.reason) for group in groups}
        open_findings = Finding.objects.filter(
            kind=Finding.Kind.DEAD_LETTERS, cleared_at=None, last_row_id__in=DeadLetter.objects.values("pk")
        )
        yield from (
            finding
            for finding in open_findings.filter(last_row_id__lt=id_range.first_id)
            if (finding.subject, finding.reason) not in current_causes
        )


def _iter_timeout_findings() -> Iterator[Finding]:
    """Yield a finding for timed-out requests.

    Those with no reply are indexed. Those with a late reply are searched for only in the latest `MAX_SCANNED_ROWS`.
    """
    timed_out_requests = PendingRequest.filter_timed_out().order_by().values_list("pk", "message__topic")
    unanswered_topics = dict(timed_out_requests.filter(reply=None)[:MAX_SCANNED_ROWS])
    late_topics = dict(
        timed_out_requests.filter(id_ranges.get_latest_range(PendingRequest, MAX_SCANNED_ROWS).condition, is_late=True)
    )
    if topics := unanswered_topics | late_topics:
        is_truncated = len(unanswered_topics) == MAX_SCANNED_ROWS
        late_replies_text = f" {len(late_topics):,} got a late reply." if late_topics else ""
        yield Finding(
            kind=Finding.Kind.REQUEST_TIMEOUTS,
            title=f"{'At least ' if is_truncated else ''}{format_count(len(topics), 'request')} timed out",
            evidence=f"No reply within the timeout on {format_counts(Counter(topics.values()), 3)}.{late_replies_text}",
            last_row_id=max(topics),
        )


def _iter_backlog_findings() -> Iterator[Finding]:
    max_backlog = Settings.load_current().messages.max_backlog
    for stats in backlog_queries.get_backlog_stats(Subscription.objects.filter(backlog__gt=0)):
        name, backlog_size = str(stats.subscription), stats.subscription.backlog
        backlog_text = f"Backlog: {format_count(backlog_size, 'message')}."
        age_text = f" Oldest message: {format_duration(stats.oldest_age)}." if stats.oldest_age else ""
        if stats.is_suspended:
            kind, state = Finding.Kind.CONSUMER_LAG, "suspended"
            evidence = (
                "No active API key of its owner may subscribe to all of its topics, so it receives no messages. "
                f"{backlog_text} Restore the grant, or delete the subscription."
            )
        elif backlog_size >= backlog_queries.NEARLY_FULL_RATIO * max_backlog:
            kind, state = Finding.Kind.BACKLOG_FULL, "full" if backlog_size >= max_backlog else "nearly full"
            evidence = f"{backlog_text} Publishes are rejected at max_backlog={max_backlog}.{age_text}"
        elif stats.is_overdue:
            kind, state, evidence = Finding.Kind.CONSUMER_LAG, "lagging", backlog_text + age_text
        else:
            continue
        yield Finding(kind=kind, subject=name, title=f"{name} is {state}", evidence=evidence)
