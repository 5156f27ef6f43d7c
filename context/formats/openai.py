"""OpenAI chat message types and their token counts.

The `New*` types are what agents append. The `Chat*` types are the normalized form that windows contain.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from agent_reach.wire.types import StrictStruct, make_pattern_constraint
from context.tokenizer import count_tokens

# OpenAI adds three framing tokens and the role to each message, and three tokens to start the reply. The framing of a
# tool call is undocumented, so its overhead is an overestimate, and call ids are counted too.
MESSAGE_OVERHEAD_TOKENS = 4
TOOL_CALL_OVERHEAD_TOKENS = 8
WINDOW_OVERHEAD_TOKENS = 3

Role = Literal["system", "developer", "user", "assistant", "tool"]
Label = Annotated[
    str, make_pattern_constraint("[a-z0-9][a-z0-9._:-]*", "a label of lower-case letters, digits and . _ : -", 64)
]
ToolCallId = Annotated[str, make_pattern_constraint("[!-~]+", "printable ASCII with no spaces", 256)]
FunctionName = Annotated[str, Meta(min_length=1, max_length=64)]
ParticipantName = Annotated[
    str, make_pattern_constraint(r"[^\s<|\\/>]+", r"a name with no spaces and none of < > | \ /", 64)
]

INSTRUCTION_ROLES = ("system", "developer")


class TextPart(StrictStruct, frozen=True):
    type: Literal["text"]
    text: str


class ChatFunction(StrictStruct, frozen=True):
    name: FunctionName
    arguments: str


class ChatToolCall(StrictStruct, frozen=True):
    id: ToolCallId
    type: Literal["function"]
    function: ChatFunction


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str | list[TextPart] | None
    name: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    @property
    def texts(self) -> list[str]:
        return [self.content] if isinstance(self.content, str) else [part.text for part in self.content or ()]

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


class NewFunction(Struct, frozen=True):
    name: FunctionName
    arguments: str


class NewToolCall(Struct, frozen=True):
    id: ToolCallId
    function: NewFunction
    type: Literal["function"] | None = "function"


class NewContentPart(Struct, frozen=True):
    """A content part. Only the type `text` is supported, because other types have no token count.

    Unknown fields are ignored, so that the error for an unsupported part names its `type`.
    """

    type: Literal["text"]
    text: str


class NewMessage(Struct, frozen=True, omit_defaults=True):
    """A chat message. An assistant message may have additional fields. Those fields and its reasoning are stored in the
    history, but are never included in a window.
    """

    role: Role
    content: str | Annotated[list[NewContentPart], Meta(max_length=1000)] | None = None
    name: ParticipantName | None = None
    tool_calls: Annotated[list[NewToolCall], Meta(max_length=128)] | None = None
    tool_call_id: ToolCallId | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    audio: None = None
    function_call: None = None

    pinned: bool = False
    kind: Label | None = None
    tags: Annotated[list[Label], Meta(max_length=20)] = []


def count_message_tokens(message: ChatMessage) -> int:
    texts = message.texts
    token_count = MESSAGE_OVERHEAD_TOKENS + sum(map(count_tokens, texts)) + max(len(texts) - 1, 0)
    if message.name:
        token_count += 1 + count_tokens(message.name)
    if message.tool_call_id:
        token_count += count_tokens(message.tool_call_id)
    for call in message.tool_calls or ():
        token_count += (
            TOOL_CALL_OVERHEAD_TOKENS
            + count_tokens(call.id)
            + count_tokens(call.function.name)
            + count_tokens(call.function.arguments)
        )
    return token_count


def build_placeholder_result(call_id: str) -> ChatMessage:
    """Return a placeholder for a missing tool result. OpenAI and Anthropic reject a call that has none."""
    return ChatMessage("tool", "[No result yet]", tool_call_id=call_id)
