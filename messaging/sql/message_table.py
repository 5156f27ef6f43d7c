"""Statements on `messaging_message`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Raw

from agent_reach.wire.messages import DeliveredMessage
from reach_common.db.raw_sql import execute_in_batches, insert_rows

MessageIdentity = tuple[str, str, str]  # (name, publisher, topic)


class NewMessageRow(NamedTuple):
    """A message to insert. The field names are the column names."""

    name: str
    publisher: str
    topic: str
    digest: str
    key: str | None
    sequence: int | None
    reply_to: str | None
    hops: int
    path: str
    trace_id: str
    parent_span: str
    span: str
    at: float
    payload: str

    @property
    def payload_bytes(self) -> int:
        return len(self.payload) if self.payload.isascii() else len(self.payload.encode())


class ExistingMessage(NamedTuple):
    id: int
    digest: str


class MessageIdMatch(NamedTuple):
    """A message with a given API `id`, joined to one of its deliveries and to its PendingRequest, if any."""

    id: int
    name: str
    publisher: str
    topic: str
    hops: int
    path: str
    trace_id: str
    span: str
    subscription_id: int | None
    lease_id: int | None
    pending_request_id: int | None
    reply_id: int | None
    reply_deadline: float | None


def find_existing_messages(names: Collection[str]) -> dict[MessageIdentity, ExistingMessage]:
    """Return the stored messages whose name is in `names`."""
    sql = "SELECT name, publisher, topic, id, digest FROM messaging_message WHERE name IN ({})"
    return {
        (name, publisher, topic): ExistingMessage(message_id, digest)
        for name, publisher, topic, message_id, digest in execute_in_batches(sql, names)
    }


def find_message_id_matches(names: Collection[str]) -> list[MessageIdMatch]:
    """Return the messages whose name is in `names`: one match per delivery, or one if there is no delivery."""
    sql = (
        "SELECT m.id, m.name, m.publisher, m.topic, m.hops, m.path, m.trace_id, m.span, d.subscription_id, d.lease, "
        "r.id, r.reply_id, r.deadline FROM messaging_message m LEFT JOIN messaging_delivery d ON d.message_id = m.id "
        "LEFT JOIN messaging_pendingrequest r ON r.message_id = m.id WHERE m.name IN ({})"
    )
    return [MessageIdMatch(*row) for row in execute_in_batches(sql, names)]


def insert_messages(messages: Iterable[NewMessageRow]) -> dict[MessageIdentity, int]:
    """Insert `messages` and return their ids. A message that another relay inserted first is omitted."""
    suffix_sql = "ON CONFLICT DO NOTHING RETURNING name, publisher, topic, id"
    rows = insert_rows("messaging_message", NewMessageRow._fields, sorted(messages), suffix_sql)
    return {(name, publisher, topic): message_id for name, publisher, topic, message_id in rows}


def load_messages(message_ids: Collection[int]) -> dict[int, DeliveredMessage]:
    """Return the API representation of each message by id, with `attempt` 0 and an empty `receipt`."""
    sql = (
        "SELECT id, name, topic, payload, key, sequence, hops, publisher, reply_to, trace_id, span "
        "FROM messaging_message WHERE id IN ({})"
    )
    messages = {}
    for row in execute_in_batches(sql, message_ids):
        message_id, name, topic, payload, ordering_key, sequence, hops, publisher, reply_to, trace_id, span_id = row
        traceparent = f"00-{trace_id}-{span_id}-01"
        messages[message_id] = DeliveredMessage(
            name, topic, Raw(payload), ordering_key, sequence, hops, publisher, reply_to, traceparent
        )
    return messages
