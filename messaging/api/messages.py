"""API views that publish messages and requests."""

import time
from contextlib import AbstractContextManager

from msgspec import Struct
from rest_framework.request import Request

from agent_reach.wire.messages import (
    MAX_BATCH_SIZE,
    MAX_MESSAGE_BYTES,
    DeliveredMessage,
    PublishRequest,
    PublishResponse,
    RequestReplyRequest,
)
from messaging.broker.message_broker import MessageBroker
from messaging.broker.reply_waiter import ReplyWaiter
from messaging.publishing.ingest import PublishCommand
from reach_common.errors import Problem, ValidationError
from reach_common.services import Inject
from registry.api.base import ApiView
from registry.auth.grants import is_granted
from registry.auth.key_cache import Caller
from registry.auth.revocation import build_revocation_error


class BatchPublishResponse(Struct):
    """`results` has one entry per message. `duplicate` is true if all of the messages are duplicates."""

    duplicate: bool
    results: list[PublishResponse]


class PublishBaseView(ApiView):
    request_headers = {"traceparent": "The W3C trace that the message belongs to"}

    broker = Inject(MessageBroker)

    def guard_access(self) -> AbstractContextManager[None]:
        return self.access_enforcer.create_guard(self.caller, self._check_name_is_active)

    def build_publish_command(self, messages: list[PublishRequest], reply_deadline: float = 0) -> PublishCommand:
        """Authorize and validate `messages`, and return the command that publishes them."""
        for topic in {message.topic for message in messages}:
            if not is_granted(self.caller.grants.produces, topic):
                detail = f"This API key may not publish to {topic}. Ask an operator to add it to the `produces` grant."
                raise Problem("forbidden", detail)
        for message in messages:
            if len(message.payload) > MAX_MESSAGE_BYTES:
                raise Problem(
                    "too_large",
                    f"The payload of message {message.id} has {len(message.payload):,} bytes, and the limit is "
                    f"{MAX_MESSAGE_BYTES:,}. Send a reference to the data instead.",
                )
            if message.sequence is not None and not message.key:
                raise ValidationError("sequence", "requires an ordering key in `key`.")
        for ordering_key in {message.key for message in messages}:
            if ordering_key and self.api_key_cache.get_by_api_key(ordering_key.encode()):
                raise ValidationError(
                    "key",
                    "is the ordering key, which subscribers can read, but its value is an API key. In the client, "
                    "pass an API key as api_key=.",
                )
        return PublishCommand(
            publisher=self.caller.name,
            messages=messages,
            trace_id=self.api_request.trace_id,
            parent_span_id=self.api_request.parent_span,
            reply_deadline=reply_deadline,
            subscribes_grant=self.caller.grants.subscribes,
        )

    def _check_name_is_active(self, _: Caller | None) -> Problem | None:
        """Accept any active API key of the caller's name, so that a request in flight survives a rotation."""
        return None if self.caller.name in self.api_key_cache.active_names else build_revocation_error()


class MessagesView(PublishBaseView):
    success_status = 202

    async def post(
        self, request: Request, body: PublishRequest | list[PublishRequest]
    ) -> PublishResponse | BatchPublishResponse:
        """Publish a message, or a list of messages atomically. Status 202 means that they are committed."""
        if not isinstance(body, list):
            return (await self.broker.publish_messages(self.build_publish_command([body])))[0]
        if len(body) > MAX_BATCH_SIZE:
            raise Problem("too_large", f"The batch has {len(body):,} messages, and the limit is {MAX_BATCH_SIZE:,}.")
        results = await self.broker.publish_messages(self.build_publish_command(body))
        return BatchPublishResponse(bool(results) and all(result.duplicate for result in results), results)


class MessageRequestsView(PublishBaseView):
    reply_waiter = Inject(ReplyWaiter)

    async def post(self, request: Request, body: RequestReplyRequest) -> DeliveredMessage:
        """Publish a request, and wait for the first message whose `reply_to` is the request's `id`."""
        command = self.build_publish_command([body], time.time() + body.timeout_ms / 1000)
        deadline = time.monotonic() + body.timeout_ms / 1000
        await self.broker.publish_messages(command)
        if reply := await self.reply_waiter.wait_for_reply(command.pending_request_id, deadline):
            return reply
        detail = (
            f"Request {body.id} received no reply within timeout_ms={body.timeout_ms}. "
            "It will no longer be delivered, but a consumer that already has it may still finish."
        )
        raise Problem("timeout", detail, delivered="unknown")
