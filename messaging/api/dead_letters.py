"""API views that list, replay and drop dead letters."""

import re
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from django.db.models import Q, QuerySet
from msgspec import Meta, Raw, Struct
from rest_framework.request import Request

from agent_reach.wire.messages import Topic
from agent_reach.wire.types import Name, StrictStruct
from messaging import actions
from messaging.models import DeadLetter
from reach_common.errors import Problem, ValidationError
from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from registry.api.base import ApiView
from registry.auth.drf import IsAdmin, IsAdminOrReadOnly

DeadLetterReason = Literal["no_subscriber", "max_attempts", "hop_limit", "forbidden"]
DeadLetterId = Annotated[int, Meta(ge=0, le=2**62)]
# A fixed-length tuple would generate `prefixItems`, which some OpenAPI tools do not support.
PathEntry = Annotated[tuple[str, ...], Meta(min_length=2, max_length=2)]


class DeadLetterResponse(Struct):
    """A dead letter. `path` has the publisher and topic of each message from its first ancestor to itself.

    In list responses, `payload` is null.
    """

    id: int
    message_id: str
    topic: str
    publisher: str
    key: str | None
    subscription: str | None
    reason: str
    detail: str
    hops: int
    path: Sequence[PathEntry]
    trace_id: str
    at: datetime
    payload: Raw


class DeadLetterFilter(StrictStruct, frozen=True):
    """Selects the dead letters that match all of the given fields. Set `all` to select every dead letter."""

    ids: Annotated[list[DeadLetterId], Meta(max_length=10_000)] | None = None
    topic: Topic | None = None
    reason: DeadLetterReason | None = None
    owner: Name | None = None
    all: bool = False

    def build_queryset(self) -> QuerySet[DeadLetter]:
        lookups = {"pk__in": self.ids, "message__topic": self.topic, "reason": self.reason, "owner": self.owner}
        filters = {name: value for name, value in lookups.items() if value is not None}
        if not (filters or self.all):
            raise ValidationError("", "Select dead letters with `ids`, `topic`, `reason` or `owner`, or set `all`.")
        return DeadLetter.objects.filter(**filters)


class ReplayResponse(Struct):
    """`kept` counts the dead letters that were not replayed: those that have no active subscription with capacity, and
    requests that timed out.
    """

    replayed: int
    kept: int


class DropResponse(Struct):
    dropped: int


def _serialize_dead_letter(dead_letter: DeadLetter) -> DeadLetterResponse:
    message = dead_letter.message
    return DeadLetterResponse(
        id=dead_letter.pk,
        message_id=message.name,
        topic=message.topic,
        publisher=message.publisher,
        key=message.key,
        subscription=dead_letter.subscription.name if dead_letter.subscription else None,
        reason=dead_letter.reason,
        detail=dead_letter.detail,
        hops=message.hops,
        path=message.path_entries,
        trace_id=message.trace_id,
        at=dead_letter.at,
        payload=Raw(b"null"),
    )


def _build_topic_filter(grant: tuple[str, ...]) -> Q:
    """Return the SQL equivalent of `is_granted(grant, topic)`. An empty grant matches no topic."""
    if "*" in grant:
        return Q()
    alternatives = "|".join(".*".join(map(re.escape, pattern.split("*"))) for pattern in grant)
    return Q(message__topic__regex=f"^({alternatives})$")


class DeadLetterBaseView(ApiView):
    def get_visible_dead_letters(self) -> QuerySet[DeadLetter]:
        dead_letters = DeadLetter.objects.select_related("message", "subscription").defer("message__payload")
        if self.caller.is_admin:
            return dead_letters
        received_filter = Q(subscription__isnull=False) & _build_topic_filter(self.caller.grants.subscribes)
        published_filter = Q(subscription=None) & _build_topic_filter(self.caller.grants.produces)
        return dead_letters.filter(received_filter | published_filter, owner=self.caller.name)

    def filter_by_id(self, letter_id: int) -> QuerySet[DeadLetter]:
        """Return a queryset with only the dead letter `letter_id`. Raise `not_found` if it is not visible."""
        if not (dead_letters := self.get_visible_dead_letters().filter(pk=letter_id)):
            raise Problem("not_found", f"Dead letter {letter_id} does not exist, or is not visible to this API key.")
        return dead_letters


class DeadLettersView(DeadLetterBaseView):
    def get(self, request: Request, query: PageQuery) -> Page[DeadLetterResponse]:
        """List the dead letters of this API key's subscriptions, and its published messages that reached no
        subscription. An admin API key lists all dead letters.
        """
        return paginate_queryset(self.get_visible_dead_letters(), query, _serialize_dead_letter)


class DeadLetterView(DeadLetterBaseView):
    permission_classes = [IsAdminOrReadOnly]

    def get(self, request: Request, letter_id: int) -> DeadLetterResponse:
        """Get a dead letter, including its payload."""
        dead_letter = self.filter_by_id(letter_id)[0]
        response = _serialize_dead_letter(dead_letter)
        response.payload = Raw(dead_letter.message.payload)
        return response

    def delete(self, request: Request, letter_id: int) -> None:
        """Drop a dead letter."""
        actions.drop_dead_letters(self.filter_by_id(letter_id), self.caller.actor)


class ReplayView(DeadLetterBaseView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, letter_id: int) -> ReplayResponse:
        """Replay a dead letter to the subscription that failed it, or else to those that now match its topic."""
        dead_letters = self.filter_by_id(letter_id)
        if dead_letters.filter(message__expires_at__lte=time.time()).exists():
            raise Problem(
                "invalid_request", f"Dead letter {letter_id} is a request that timed out. It can only be dropped."
            )
        response = ReplayResponse(*actions.replay_dead_letters(dead_letters, self.caller.actor))
        if not response.replayed:
            raise Problem(
                "no_endpoint",
                f"Dead letter {letter_id} was not replayed: it matches no active subscription, or one that has "
                "reached messages.max_backlog.",
            )
        return response


class ReplayManyView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, body: DeadLetterFilter) -> ReplayResponse:
        """Replay dead letters in bulk."""
        return ReplayResponse(*actions.replay_dead_letters(body.build_queryset(), self.caller.actor))


class DropManyView(ApiView):
    permission_classes = [IsAdmin]

    def post(self, request: Request, body: DeadLetterFilter) -> DropResponse:
        """Drop dead letters in bulk."""
        return DropResponse(actions.drop_dead_letters(body.build_queryset(), self.caller.actor))
