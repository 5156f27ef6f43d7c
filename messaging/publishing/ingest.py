"""Message ingestion: deduplication, backlog and hop limits, reply matching and fan-out to subscriptions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from random import getrandbits

import msgspec

from agent_reach.wire.messages import PublishRequest, PublishResponse
from messaging.delivery import request_expiry
from messaging.delivery.queue import LockedQueues
from messaging.models import DeadLetter
from messaging.publishing.correlation import CorrelationResolver
from messaging.publishing.quotas import MESSAGE_OVERHEAD_BYTES, StorageQuotas
from messaging.sql import message_table
from messaging.sql.message_table import MessageIdentity, MessageIdMatch, NewMessageRow
from messaging.subscription_cache import SubscriptionSnapshot
from reach_common.errors import Problem


@dataclass(eq=False)
class PublishCommand:
    """The messages of one API request, which are accepted or rejected atomically."""

    publisher: str
    messages: Sequence[PublishRequest]
    trace_id: str
    parent_span_id: str
    reply_deadline: float = 0  # Unix time, counted from the request's arrival; 0 if no reply is expected
    subscribes_grant: tuple[str, ...] = ()  # must cover the topic of a request that the publisher replies to
    result: list[PublishResponse] | Problem = field(default_factory=list)
    pending_request_id: int = 0  # set by `ingest_messages` if `reply_deadline` is set

    def get_identity(self, message: PublishRequest) -> MessageIdentity:
        return message.id, self.publisher, message.topic


@dataclass(slots=True)
class _NewMessage:
    """A message that is not a known duplicate."""

    row: NewMessageRow
    response: PublishResponse
    replied_request: MessageIdMatch | None
    expires_at: float | None = None


def ingest_messages(
    commands: list[PublishCommand], snapshot: SubscriptionSnapshot, quotas: StorageQuotas, queues: LockedQueues
) -> list[int]:
    """Store and enqueue the messages of `commands`, and set each command's `result`.

    Return the ids of the PendingRequests that were answered.
    """
    ingestion = _Ingestion(commands, snapshot, quotas, queues)
    accepted_commands = []
    for command in commands:
        try:
            command.result = ingestion.accept_command(command)
        except Problem as problem:
            command.result = problem
        else:
            accepted_commands.append(command)
    ingestion.insert_messages()
    answered_request_ids = ingestion.record_replies()
    ingestion.fan_out_messages()
    for command in accepted_commands:
        if command.reply_deadline:
            command.pending_request_id = ingestion.register_request(command)
    return answered_request_ids


class _Ingestion:
    """The state of one call of `ingest_messages`, which calls the public methods in order."""

    def __init__(
        self,
        commands: list[PublishCommand],
        snapshot: SubscriptionSnapshot,
        quotas: StorageQuotas,
        queues: LockedQueues,
    ) -> None:
        self._snapshot = snapshot
        self._config = snapshot.settings.messages
        self._quotas = quotas
        self._queues = queues
        messages = [message for command in commands for message in command.messages]
        self._existing_messages = message_table.find_existing_messages({message.id for message in messages})
        self._resolver = CorrelationResolver(messages, snapshot, queues.now)
        self._accepted_messages: dict[MessageIdentity, _NewMessage] = {}
        self._accepted_delivery_counts: Counter[int] = Counter()  # by subscription id
        self._inserted_ids: dict[MessageIdentity, int] = {}

    def accept_command(self, command: PublishCommand) -> list[PublishResponse]:
        """Accept all messages of `command` and return their responses, or raise a Problem and accept none."""
        new_messages: dict[MessageIdentity, _NewMessage] = {}
        responses = []
        for message in command.messages:
            identity, payload = command.get_identity(message), bytes(message.payload)
            digest = blake2b(msgspec.json.format(payload, indent=-1), digest_size=16).hexdigest()
            previous_digest = self._find_digest(identity, new_messages)
            response = PublishResponse(message.id, duplicate=previous_digest is not None)
            responses.append(response)
            if previous_digest is None:
                row = self._build_row(command, message, payload, digest)
                new_messages[identity] = _NewMessage(row, response, self._find_replied_request(command, message))
            elif previous_digest != digest and not message.keep_first:
                detail = f"Message id {message.id} was already published to {message.topic} with a different payload."
                raise Problem("idempotency_mismatch", f"{detail} Use a new id.")
        if new_messages:  # a duplicate stores nothing, so it is never rejected
            delivery_counts = self._check_backlog_capacity(list(new_messages.values()))
            self._charge_quotas(command.publisher, list(new_messages.values()))
            self._accepted_delivery_counts += delivery_counts
            self._accepted_messages |= new_messages
        if command.reply_deadline:
            request_identity = command.get_identity(command.messages[0])
            if request_identity in self._accepted_messages:
                self._accepted_messages[request_identity].expires_at = command.reply_deadline
        return responses

    def insert_messages(self) -> None:
        """Insert the accepted messages. Those that another relay inserted first become duplicates."""
        self._inserted_ids = message_table.insert_messages(message.row for message in self._accepted_messages.values())
        for identity in self._accepted_messages.keys() - self._inserted_ids.keys():
            self._accepted_messages.pop(identity).response.duplicate = True

    def record_replies(self) -> list[int]:
        """Record each reply in its PendingRequest, and return the ids of those."""
        answered_request_ids = []
        for identity, message in self._accepted_messages.items():
            if (request := message.replied_request) and request.pending_request_id:
                request_expiry.record_reply(request, self._inserted_ids[identity], self._queues.now)
                answered_request_ids.append(request.pending_request_id)
        return answered_request_ids

    def fan_out_messages(self) -> None:
        """Enqueue each message in the subscriptions that match its topic, or else store it as a dead letter."""
        dead_letters = []
        for identity, message in self._accepted_messages.items():
            row, message_id = message.row, self._inserted_ids[identity]
            size_bytes = row.payload_bytes
            if reason := self._find_dead_letter_reason(message):
                detail = self._describe_dead_letter(row, reason)
                dead_letters.append(
                    DeadLetter(
                        message_id=message_id, owner=row.publisher, reason=reason, detail=detail, size=size_bytes
                    )
                )
                continue
            for subscription in self._snapshot.match_topic(row.topic):
                queue = self._queues[subscription.pk]
                queue.enqueue_message(message_id, row.key, row.sequence, size_bytes, message.expires_at)
        DeadLetter.objects.bulk_create(dead_letters)

    def register_request(self, command: PublishCommand) -> int:
        """Record that `command` waits for a reply, and return the id of the PendingRequest."""
        request = command.messages[0]
        identity = command.get_identity(request)
        if message_id := self._inserted_ids.get(identity):
            return request_expiry.register_pending_request(message_id, command.reply_deadline)
        if identity not in self._existing_messages:  # another relay inserted it concurrently
            self._existing_messages |= message_table.find_existing_messages([request.id])
        message_id = self._existing_messages[identity].id
        pending_request_id = request_expiry.register_pending_request(message_id, command.reply_deadline)
        request_expiry.requeue_expired_deliveries(message_id, command.reply_deadline, self._queues)
        return pending_request_id

    def _find_digest(self, identity: MessageIdentity, new_messages: dict[MessageIdentity, _NewMessage]) -> str | None:
        """Return the payload digest of the earlier message with `identity`, if there is one."""
        if unsaved_message := new_messages.get(identity) or self._accepted_messages.get(identity):
            return unsaved_message.row.digest
        existing_message = self._existing_messages.get(identity)
        return existing_message.digest if existing_message else None

    def _find_replied_request(self, command: PublishCommand, message: PublishRequest) -> MessageIdMatch | None:
        if not message.reply_to:
            return None
        return self._resolver.resolve_request(command.publisher, message, command.subscribes_grant)

    def _build_row(
        self, command: PublishCommand, message: PublishRequest, payload: bytes, digest: str
    ) -> NewMessageRow:
        parent = self._resolver.resolve_parent(command.publisher, message) if message.parent else None
        ancestor_path = msgspec.json.decode(parent.path) if parent else ()
        return NewMessageRow(
            name=message.id,
            publisher=command.publisher,
            topic=message.topic,
            digest=digest,
            key=message.key,
            sequence=message.sequence,
            reply_to=message.reply_to,
            hops=parent.hops + 1 if parent else 0,
            path=msgspec.json.encode([*ancestor_path, (command.publisher, message.topic)]).decode(),
            trace_id=parent.trace_id if parent else command.trace_id,
            parent_span=parent.span if parent else command.parent_span_id,
            span=f"{getrandbits(64) or 1:016x}",
            at=self._queues.now,
            payload=payload.decode(),
        )

    def _find_dead_letter_reason(self, message: _NewMessage) -> DeadLetter.Reason | None:
        has_subscribers = bool(self._snapshot.match_topic(message.row.topic))
        if message.replied_request and not has_subscribers:  # the requester is its only recipient
            return None
        if message.row.hops > self._config.max_hops:
            return DeadLetter.Reason.HOP_LIMIT
        return None if has_subscribers else DeadLetter.Reason.NO_SUBSCRIBER

    def _describe_dead_letter(self, row: NewMessageRow, reason: DeadLetter.Reason) -> str:
        if reason == DeadLetter.Reason.NO_SUBSCRIBER:
            return f"No subscription matches {row.topic}."
        path = " → ".join(f"{publisher} ({topic})" for publisher, topic in msgspec.json.decode(row.path))
        return f"The message exceeds messages.max_hops={self._config.max_hops}: {path}."

    def _check_backlog_capacity(self, messages: list[_NewMessage]) -> Counter[int]:
        """Return how many deliveries `messages` add to each subscription. Raise if one would exceed `max_backlog`."""
        max_backlog = self._config.max_backlog
        delivery_counts = Counter(
            subscription.pk for message in messages for subscription in self._snapshot.match_topic(message.row.topic)
        )
        for subscription_id, delivery_count in delivery_counts.items():
            backlog = self._queues[subscription_id].backlog + self._accepted_delivery_counts[subscription_id]
            if backlog + delivery_count > max_backlog:
                detail = f"A subscription to this topic would exceed messages.max_backlog={max_backlog}. Retry later."
                raise Problem("overloaded", detail, retry_after_seconds=1)
        return delivery_counts

    def _charge_quotas(self, publisher: str, messages: list[_NewMessage]) -> None:
        published_bytes = dead_letter_bytes = 0
        backlog_bytes_by_owner: Counter[str] = Counter()
        for message in messages:
            size_bytes = message.row.payload_bytes + MESSAGE_OVERHEAD_BYTES
            published_bytes += size_bytes + len(message.row.path)
            if self._find_dead_letter_reason(message):
                dead_letter_bytes += size_bytes
                continue
            for subscription in self._snapshot.match_topic(message.row.topic):
                backlog_bytes_by_owner[subscription.owner] += size_bytes
        self._quotas.charge_publish(publisher, published_bytes, dead_letter_bytes, backlog_bytes_by_owner)
