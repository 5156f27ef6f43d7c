"""Converts the result of an agent that does not use A2A to an A2A message."""

from collections.abc import Sequence
from uuid import uuid4

import msgspec
from msgspec import Raw

from agent_reach.wire import json_validation, sse
from agent_reach.wire.types import MAX_BODY_BYTES
from protocols.a2a import message_parts
from protocols.a2a.request_parser import A2aResponse
from protocols.a2a.wire import A2aResult, Version
from reach_common.errors import Problem


class EventBuffer:
    """Collects the agent's SSE events. They belong to no task, so they become the parts of one message."""

    def __init__(self) -> None:
        self.values: list[Raw] = []
        self._byte_count = 0

    async def add_events(self, sse_chunk: bytes) -> None:
        self._byte_count += len(sse_chunk)
        if self._byte_count > MAX_BODY_BYTES:
            detail = f"The agent's events exceed {MAX_BODY_BYTES // 2**20} MiB in total."
            raise Problem("invalid_result", detail, delivered="yes")
        for _, data in sse.parse_events(sse_chunk):
            try:
                self.values.append(json_validation.validate_json(data))
            except ValueError:
                self.values.append(Raw(msgspec.json.encode(data.decode(errors="replace"))))


def build_message_response(values: Sequence[Raw], version: Version, context_id: str | None) -> A2aResponse:
    """Return an agent message with one part per value. Without a `context_id`, it starts a new context."""
    context_id = context_id or str(uuid4())
    message = message_parts.build_message(values, "agent", version) | {"contextId": context_id}
    result = msgspec.json.encode({"message": message} if version == "1.0" else message)
    return A2aResponse(Raw(result), A2aResult(context_id=context_id))
