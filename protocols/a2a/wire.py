"""The constants of A2A 1.0 and 0.3, and the few fields of a result that the relay parses.

The official SDK's types drop unknown fields, and loading them takes a tenth of the relay's memory. They are therefore
used only to translate between versions.
"""

from enum import Enum
from typing import Annotated, Literal

import msgspec
from msgspec import Raw, Struct

from agent_reach.wire.types import make_pattern_constraint
from protocols.jsonrpc import ABSENT, MalformedResponse

Version = Literal["1.0", "0.3"]
VERSIONS: tuple[Version, ...] = ("1.0", "0.3")
CARD_PATH = ".well-known/agent-card.json"

TASK_NOT_FOUND = -32001
TASK_NOT_CANCELABLE = -32002
PUSH_NOT_SUPPORTED = -32003
UNSUPPORTED_OPERATION = -32004
CONTENT_TYPE_NOT_SUPPORTED = -32005
INVALID_AGENT_RESPONSE = -32006
EXTENDED_AGENT_CARD_NOT_CONFIGURED = -32007
EXTENSION_SUPPORT_REQUIRED = -32008
VERSION_NOT_SUPPORTED = -32009

MAX_ID_LENGTH = 255
A2aId = Annotated[str, make_pattern_constraint(r"[^\x00]*", "text without a NUL character", MAX_ID_LENGTH)]

# The 1.0 names, in the order of their protobuf enum values.
TASK_STATES = UNKNOWN, SUBMITTED, WORKING, COMPLETED, FAILED, CANCELED, INPUT_REQUIRED, REJECTED, AUTH_REQUIRED = (
    "TASK_STATE_UNSPECIFIED",
    "TASK_STATE_SUBMITTED",
    "TASK_STATE_WORKING",
    "TASK_STATE_COMPLETED",
    "TASK_STATE_FAILED",
    "TASK_STATE_CANCELED",
    "TASK_STATE_INPUT_REQUIRED",
    "TASK_STATE_REJECTED",
    "TASK_STATE_AUTH_REQUIRED",
)
RUNNING_STATES = SUBMITTED, WORKING
TERMINAL_STATES = COMPLETED, FAILED, CANCELED, REJECTED
V03_STATE_NAMES = {state: state.removeprefix("TASK_STATE_").lower().replace("_", "-") for state in TASK_STATES}
STATE_BY_WIRE_VALUE: dict[str | int, str] = {
    wire_value: state
    for number, state in enumerate(TASK_STATES)
    for wire_value in (number, state, V03_STATE_NAMES[state])
}


class Operation(Enum):
    """An A2A operation. Its value is the pair of its method names in 1.0 and 0.3."""

    SEND = "SendMessage", "message/send"
    STREAM = "SendStreamingMessage", "message/stream"
    GET = "GetTask", "tasks/get"
    CANCEL = "CancelTask", "tasks/cancel"
    SUBSCRIBE = "SubscribeToTask", "tasks/resubscribe"
    LIST = "ListTasks", ""
    CARD = "GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard"

    def get_method_name(self, version: Version) -> str:
        return self.value[VERSIONS.index(version)]


MESSAGE_OPERATIONS = Operation.SEND, Operation.STREAM
STREAMING_OPERATIONS = Operation.STREAM, Operation.SUBSCRIBE
BARE_TASK_OPERATIONS = Operation.GET, Operation.CANCEL  # 1.0 wraps all other results; see `_ResultEnvelope`


def parse_version(text: str) -> Version | None:
    """Return the supported version that `text` names, ignoring any patch number, or None."""
    return next((version for version in VERSIONS if f"{text}.".startswith(f"{version}.")), None)


class TaskStatus(Struct):
    state: str | int = UNKNOWN
    timestamp: str | None = None
    message: Raw = ABSENT


class A2aResult(Struct, rename="camel"):
    """A task, a message or a task update, in either version."""

    id: A2aId | None = None
    task_id: A2aId | None = None
    context_id: A2aId | None = None
    status: TaskStatus | None = None
    parts: Raw = ABSENT
    artifact: Raw = ABSENT
    artifacts: Raw = ABSENT
    history: Raw = ABSENT

    @property
    def is_task(self) -> bool:
        return bool(self.id and self.status and not self.task_id)

    @property
    def is_task_update(self) -> bool:
        return bool(self.task_id and (self.status or self.artifact))

    @property
    def effective_task_id(self) -> str | None:
        """The id of this task, or of the task that this message or update belongs to."""
        return self.id if self.is_task else self.task_id

    @property
    def state(self) -> str:
        """The 1.0 name of the task's state, or "" if there is no status."""
        return STATE_BY_WIRE_VALUE.get(self.status.state, UNKNOWN) if self.status else ""


class _ResultEnvelope(Struct, rename="camel"):
    """An A2A 1.0 result, in which one member is set."""

    task: A2aResult | None = None
    message: A2aResult | None = None
    status_update: A2aResult | None = None
    artifact_update: A2aResult | None = None


_decode_result = msgspec.json.Decoder(A2aResult).decode
_decode_envelope = msgspec.json.Decoder(_ResultEnvelope).decode


def parse_result(raw_result: Raw, operation: Operation, version: Version) -> A2aResult:
    """Parse the result of `operation`, or raise `MalformedResponse`."""
    result: A2aResult | None
    try:
        if version == "0.3" or operation in BARE_TASK_OPERATIONS:
            result = _decode_result(raw_result)
        else:
            envelope = _decode_envelope(raw_result)
            result = envelope.task or envelope.message or envelope.status_update or envelope.artifact_update
    except msgspec.DecodeError as error:
        raise MalformedResponse(f"not a valid A2A {version} result ({str(error)[:200]})") from None
    if result is None or not (result.is_task or result.parts or result.is_task_update):
        raise MalformedResponse(f"not an A2A {version} task, message or task update")
    if operation in BARE_TASK_OPERATIONS and not result.is_task:
        raise MalformedResponse(f"not an A2A {version} task")
    return result
