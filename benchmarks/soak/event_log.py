"""The outcomes that callers saw and the executions that agents logged, independent of the relay's own records.

All timestamps are from `time.monotonic()`, which on Linux is shared by all processes.
"""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

import msgspec


@dataclass
class CallRecord:
    """One request and its outcome. Requests with the same Idempotency-Key have the same `id`."""

    kind: str
    id: str
    relays: tuple[str, ...]
    deadline_seconds: float  # enforced by the relay
    client_timeout_seconds: float  # enforced by the client when a relay is paused
    is_expected_to_fail: bool = False  # the payload tells the agent to fail, or to exceed the deadline
    group: str = ""  # a message's ordering key, or an append's context id
    started_at: float = field(default_factory=time.monotonic)
    responded_at: float | None = None  # for a stream, the time of its first event
    ended_at: float | None = None
    max_idle_seconds: float = 0  # between a stream's events
    code: str = "unfinished"
    delivered: str = "unknown"
    execution_id: str = ""  # of the execution whose result was returned


class Execution(msgspec.Struct):
    """An agent started the call `id`, or finished handling the message `id` from `subscription`."""

    id: str
    agent: str
    execution_id: str
    timestamp: float
    subscription: str = ""


class ExecutionLogWriter:
    """Appends executions to the log. Each line is one unbuffered write, so it survives a SIGKILL."""

    def __init__(self, path: Path, agent: str) -> None:
        self._file, self._agent = path.open("ab", buffering=0), agent

    def record_execution(self, id: str, subscription: str = "") -> str:
        execution = Execution(id, self._agent, os.urandom(6).hex(), time.monotonic(), subscription)
        self._file.write(msgspec.json.encode(execution) + b"\n")
        return execution.execution_id


class EventLog:
    def __init__(self, path: Path) -> None:
        path.write_bytes(b"")
        self.path = path
        self.calls: list[CallRecord] = []
        self._executions: list[Execution] = []
        self._read_offset = 0

    def read_executions(self) -> list[Execution]:
        with self.path.open("rb") as file:
            file.seek(self._read_offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
        self._read_offset += len(complete_lines + newline)
        self._executions += msgspec.json.Decoder(Execution).decode_lines(complete_lines)
        return self._executions
