"""Request and response types of the publish/subscribe API."""

from typing import Annotated

from msgspec import Meta, Raw, Struct

from agent_reach.wire.types import Milliseconds, Name, StrictStruct, make_pattern_constraint

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_BATCH_SIZE = 1000

Topic = Annotated[
    str, make_pattern_constraint("[A-Za-z0-9_:-]+([.][A-Za-z0-9_:-]+)*", "a topic, such as order.created", 200)
]
TopicPattern = Annotated[str, make_pattern_constraint("[A-Za-z0-9_.:*-]+", "a topic, in which * matches any text", 200)]
SingleLineText = Annotated[str, make_pattern_constraint(r"[^\x00-\x1f]+", "one line of text", 200)]
LeaseNumber = Annotated[int, Meta(ge=1, le=2**53)]
Receipt = Annotated[str, make_pattern_constraint("[0-9]{1,18}[.][0-9]{1,18}", "a receipt from a pull response", 40)]


class MessageOrigin(StrictStruct, frozen=True):
    """The publisher and topic within which a message id is unique."""

    publisher: Name
    topic: Topic


class PublishRequest(StrictStruct, frozen=True, omit_defaults=True):
    """A message to publish.

    `parent` is the id of the message being handled, and `reply_to` is the id of the request being answered. Ids are
    unique only per publisher and topic, so `origin` identifies those of the parent. With `keep_first`, a repeated `id`
    with a different payload is treated as a duplicate instead of a mismatch.
    """

    id: SingleLineText
    topic: Topic
    payload: Raw
    key: SingleLineText | None = None
    sequence: Annotated[int, Meta(ge=0, le=2**53)] | None = None
    parent: SingleLineText | None = None
    reply_to: SingleLineText | None = None
    origin: MessageOrigin | None = None
    keep_first: bool = False


class RequestReplyRequest(PublishRequest, frozen=True):
    """A message to publish, whose reply is awaited for up to `timeout_ms`."""

    timeout_ms: Milliseconds = 30_000


class PublishResponse(Struct):
    id: str
    duplicate: bool


class SubscriptionSpec(StrictStruct, frozen=True):
    """Subscription settings. `gap_seconds` is how long a message with a `sequence` waits for its predecessors."""

    topics: Annotated[list[TopicPattern], Meta(min_length=1, max_length=100)]
    lease_seconds: Annotated[float, Meta(ge=0.5, le=43_200)] = 30
    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    gap_seconds: Annotated[float, Meta(ge=0, le=3600)] = 5


class HandlerIdentity(StrictStruct, frozen=True):
    """Identifies the function that consumes a subscription. Two identities match if they share a fingerprint."""

    name: SingleLineText
    fingerprints: Annotated[list[SingleLineText], Meta(min_length=1, max_length=32)]


class SubscriptionRequest(SubscriptionSpec, frozen=True):
    """Creates or updates a subscription.

    The first `handler` is retained. With `is_default_name`, a request from a different handler is rejected.
    """

    handler: HandlerIdentity | None = None
    is_default_name: bool = False


class PullRequest(StrictStruct, frozen=True):
    """Leases up to `max` messages.

    `lease` is a random number that the client can use to release the messages if the response is lost.
    """

    lease: LeaseNumber | None = None
    max: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] = 1
    wait_ms: Annotated[int, Meta(ge=0, le=60_000)] = 0


class ReleaseLeaseRequest(StrictStruct, frozen=True):
    lease: LeaseNumber


class DeliveredMessage(Struct):
    id: str
    topic: str
    payload: Raw
    key: str | None
    sequence: int | None
    hops: int
    publisher: str
    reply_to: str | None
    traceparent: str
    attempt: int = 0
    receipt: str = ""


class PullResponse(Struct):
    messages: list[DeliveredMessage]


class AckRequest(StrictStruct, frozen=True):
    """The receipts of the deliveries to act on. For a nack, `reason` is stored for the dead letter."""

    receipts: Annotated[list[Receipt], Meta(max_length=MAX_BATCH_SIZE)]
    reason: SingleLineText | None = None
