"""Resolves the `parent` and `reply_to` ids of a message.

Ids are not globally unique. Only messages that match one of the publisher's own subscriptions are candidates.
"""

from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from agent_reach.wire.messages import PublishRequest
from messaging.sql import message_table
from messaging.sql.message_table import MessageIdMatch
from messaging.subscription_cache import SubscriptionSnapshot
from reach_common.errors import ValidationError
from registry.auth.grants import is_granted


class DeliveryState(IntEnum):
    """The state of a candidate in the publisher's own subscription. A higher value is a better match."""

    NOT_QUEUED = 0
    QUEUED = 1
    LEASED = 2


class Candidate(NamedTuple):
    state: DeliveryState
    message: MessageIdMatch


class CorrelationResolver:
    """Loads the candidates for a whole batch of messages at once."""

    def __init__(self, messages: Iterable[PublishRequest], snapshot: SubscriptionSnapshot, now: float) -> None:
        self._now = now
        self._candidates: defaultdict[tuple[str, str], list[Candidate]] = defaultdict(list)  # by (owner, message name)
        referenced_names = {name for message in messages for name in (message.parent, message.reply_to) if name}
        for match in message_table.find_message_id_matches(referenced_names):
            for subscription in snapshot.match_topic(match.topic):
                if match.subscription_id != subscription.pk:
                    state = DeliveryState.NOT_QUEUED
                else:
                    state = DeliveryState.LEASED if match.lease_id else DeliveryState.QUEUED
                self._candidates[subscription.owner, match.name].append(Candidate(state, match))

    def resolve_parent(self, publisher: str, message: PublishRequest) -> MessageIdMatch | None:
        """Return the parent of `message`, or None if there is no candidate.

        Of the messages that `publisher` is handling, choose the one with the most hops, so that no loop is missed. If
        there is none, choose the newest candidate.
        """

        def rank_candidate(candidate: Candidate) -> tuple[int, int, int]:
            hops = 0 if candidate.state == DeliveryState.NOT_QUEUED else candidate.message.hops
            return candidate.state, hops, candidate.message.id

        candidates = self._find_candidates(publisher, message, message.parent)
        return max(candidates, key=rank_candidate).message if candidates else None

    def resolve_request(
        self, publisher: str, message: PublishRequest, subscribes_grant: tuple[str, ...]
    ) -> MessageIdMatch | None:
        """Return the request that `message` replies to, among those that `subscribes_grant` covers.

        Raise ValidationError if `reply_to` is ambiguous, because the reply could reach the wrong requester.
        """

        def rank_candidate(candidate: Candidate) -> tuple[bool, bool, bool]:
            is_unanswered = not candidate.message.reply_id
            is_awaited = (candidate.message.reply_deadline or 0) > self._now
            return candidate.state == DeliveryState.LEASED, is_unanswered, is_awaited

        candidates = [
            candidate
            for candidate in self._find_candidates(publisher, message, message.reply_to)
            if candidate.message.reply_deadline and is_granted(subscribes_grant, candidate.message.topic)
        ]
        if not candidates:
            return None
        best_rank = max(map(rank_candidate, candidates))
        best_matches = [candidate.message for candidate in candidates if rank_candidate(candidate) == best_rank]
        if len({match.id for match in best_matches}) > 1 and not best_matches[0].reply_id:
            raise ValidationError("reply_to", "matches more than one request. Set `origin` to its publisher and topic.")
        return best_matches[0]

    def _find_candidates(self, publisher: str, message: PublishRequest, name: str | None) -> list[Candidate]:
        """Return the candidates for `name`. `origin` qualifies `parent`, or `reply_to` if there is no parent."""
        candidates, origin = self._candidates.get((publisher, name or ""), []), message.origin
        if origin is None or message.parent not in (None, name):
            return candidates
        return [
            candidate
            for candidate in candidates
            if candidate.message.publisher == origin.publisher and candidate.message.topic == origin.topic
        ]
