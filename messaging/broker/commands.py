"""The commands of a group commit. The transaction sets the `result` of each."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agent_reach.wire.messages import DeliveredMessage
from messaging.delivery.queue import AckAction
from messaging.models import SubscriptionAddress
from messaging.publishing.ingest import PublishCommand
from reach_common.errors import Problem


@dataclass(eq=False)
class AckCommand:
    """Acknowledge, reject or extend the leased deliveries that `receipts` identify."""

    address: SubscriptionAddress
    action: AckAction
    receipts: list[str]
    subscribes_grant: tuple[str, ...]
    reason: str = ""
    result: list[str] | Problem = field(default_factory=list)  # the invalid receipts


@dataclass(eq=False)
class ReleaseCommand:
    """Requeue the deliveries of `lease_id` without counting an attempt."""

    address: SubscriptionAddress
    lease_id: int
    subscribes_grant: tuple[str, ...]
    result: Problem | None = None


@dataclass(eq=False)
class PullCommand:
    """Lease up to `max_count` messages. The command joins each batch until it has a result or is abandoned."""

    address: SubscriptionAddress
    max_count: int
    lease_id: int
    get_subscribes_grant: Callable[[], tuple[str, ...]]  # the grant may change during a 60 s long poll
    is_abandoned: bool = False
    result: list[DeliveredMessage] | Problem = field(default_factory=list)


Command = PublishCommand | AckCommand | ReleaseCommand | PullCommand


@dataclass
class CommandBatch:
    """The input of one transaction.

    The pulls of a subscription are served if it is in `due_addresses`, or if one of `commands` affects it.
    """

    commands: list[Command]
    waiting_pulls: dict[SubscriptionAddress, list[PullCommand]]  # all of the relay's, oldest first
    due_addresses: set[SubscriptionAddress]


@dataclass
class CommitResult:
    """The effects of a transaction, from which the broker wakes waiters and retries deferred commands."""

    next_ready_at: dict[SubscriptionAddress, float | None] = field(default_factory=dict)  # per locked subscription
    answered_request_ids: list[int] = field(default_factory=list)
    deferred_commands: list[Command] = field(default_factory=list)
