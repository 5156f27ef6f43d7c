"""API views that manage subscriptions, and pull and acknowledge their messages."""

import secrets
import time
from functools import partial
from typing import Any, ClassVar

from msgspec import Struct
from rest_framework.request import Request

from agent_reach.wire.messages import AckRequest, PullRequest, PullResponse, ReleaseLeaseRequest, SubscriptionRequest
from agent_reach.wire.types import Name, StrictStruct
from messaging import actions, backlog_queries
from messaging.broker.commands import AckCommand, PullCommand, ReleaseCommand
from messaging.broker.message_broker import MessageBroker
from messaging.delivery.queue import AckAction
from messaging.grants import SubscriberGrants, build_not_found_problem
from messaging.models import Subscription
from reach_common import validation
from reach_common.errors import Problem
from reach_common.http.pagination import Page, PageQuery, paginate_queryset
from reach_common.redaction import redact_secrets
from reach_common.services import Inject
from registry.api.base import ApiView
from registry.models import Settings


class SubscriptionResponse(Struct):
    """A subscription. `backlog` counts its unacknowledged messages, including leased ones.

    It is `suspended`, and receives no messages, while no active API key of its owner may subscribe to all its topics.
    """

    owner: str
    name: str
    topics: list[str]
    lease_seconds: float
    max_attempts: int
    gap_seconds: float
    backlog: int
    oldest_seconds: float | None
    suspended: bool


class OwnerQuery(StrictStruct, frozen=True):
    owner: Name | None = None


def _serialize_subscription(grants: SubscriberGrants, subscription: Any) -> SubscriptionResponse:
    """Serialize a Subscription from `backlog_queries.annotate_oldest_arrival`."""
    oldest_arrived_at = subscription.oldest_arrived_at
    return SubscriptionResponse(
        owner=subscription.owner,
        name=subscription.name,
        topics=subscription.topics,
        lease_seconds=subscription.lease_seconds,
        max_attempts=subscription.max_attempts,
        gap_seconds=subscription.gap_seconds,
        backlog=subscription.backlog,
        oldest_seconds=oldest_arrived_at and round(time.time() - oldest_arrived_at, 3),
        suspended=grants.is_suspended(subscription),
    )


class SubscriptionsView(ApiView):
    def get(self, request: Request, query: PageQuery) -> Page[SubscriptionResponse]:
        """List this API key's subscriptions. An admin API key lists all subscriptions."""
        subscriptions = backlog_queries.annotate_oldest_arrival(Subscription.objects.all())
        if not self.caller.is_admin:
            subscriptions = subscriptions.filter(owner=self.caller.name)
        grants = SubscriberGrants(Settings.load_current())
        return paginate_queryset(subscriptions, query, partial(_serialize_subscription, grants))


class SubscriptionView(ApiView):
    def put(self, request: Request, name: str, body: SubscriptionRequest) -> SubscriptionResponse:
        """Create or update a subscription. It receives the messages that are published from now on."""
        actions.upsert_subscription(validation.convert_value(name, Name, path="name"), body, self.caller)
        return self.get(request, name)

    def get(self, request: Request, name: str) -> SubscriptionResponse:
        """Get a subscription."""
        subscriptions = Subscription.objects.filter(owner=self.caller.name, name=name)
        subscription = backlog_queries.annotate_oldest_arrival(subscriptions).first()
        if subscription is None:
            raise build_not_found_problem(name)
        return _serialize_subscription(SubscriberGrants(Settings.load_current(), subscription.owner), subscription)

    def delete(self, request: Request, name: str, query: OwnerQuery) -> None:
        """Delete a subscription and its backlog. An admin API key may specify another `owner`."""
        if query.owner not in (None, self.caller.name) and not self.caller.is_admin:
            raise Problem("forbidden", "Deleting a subscription of another `owner` requires an admin API key.")
        actions.delete_subscription(query.owner or self.caller.name, name, self.caller.actor)


class PullView(ApiView):
    broker = Inject(MessageBroker)

    async def post(self, request: Request, name: str, body: PullRequest) -> PullResponse:
        """Lease up to `max` messages, waiting up to `wait_ms` for the first."""
        # A message leased to a disconnected consumer is delayed for a full lease.
        self.api_request.watch_disconnect_now()
        lease_id = body.lease or 1 + secrets.randbelow(2**53)
        pull = PullCommand((self.caller.name, name), body.max, lease_id, self._get_current_subscribes_grant)
        return PullResponse(await self.broker.pull_messages(pull, body.wait_ms / 1000))

    def _get_current_subscribes_grant(self) -> tuple[str, ...]:
        current_caller = self.api_key_cache.get_by_id(self.caller.key_id)
        return current_caller.grants.subscribes if current_caller else ()


class ReleaseView(ApiView):
    broker = Inject(MessageBroker)

    async def post(self, request: Request, name: str, body: ReleaseLeaseRequest) -> None:
        """Requeue the messages that were pulled with this `lease`, without counting an attempt."""
        command = ReleaseCommand((self.caller.name, name), body.lease, self.caller.grants.subscribes)
        await self.broker.release_lease(command)


class AckBaseView(ApiView):
    ack_action: ClassVar[AckAction]
    broker = Inject(MessageBroker)

    async def post(self, request: Request, name: str, body: AckRequest) -> None:
        """`ack` completes leased messages, `nack` schedules a retry, and `extend` renews their leases.

        Valid receipts are always processed. A `lease_lost` error lists the invalid ones.
        """
        address, subscribes_grant = (self.caller.name, name), self.caller.grants.subscribes
        reason = redact_secrets(body.reason or "")
        command = AckCommand(address, self.ack_action, body.receipts, subscribes_grant, reason)
        if invalid_receipts := await self.broker.apply_ack_action(command):
            detail = (
                f"{len(invalid_receipts)} of {len(body.receipts)} receipts are no longer valid: the message was "
                "already acknowledged or rejected, or its lease expired."
            )
            raise Problem("lease_lost", detail, receipts=invalid_receipts)


class AckView(AckBaseView):
    ack_action = "ack"


class NackView(AckBaseView):
    ack_action = "nack"


class ExtendView(AckBaseView):
    ack_action = "extend"
