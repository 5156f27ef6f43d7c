"""Records which endpoint holds the tasks and contexts in the responses to one A2A request."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from uuid import UUID, uuid5

import msgspec
from msgspec import Raw

from protocols.a2a.models import Affinity, ContextAffinity, TaskAffinity
from protocols.a2a.request_parser import A2aResponse
from protocols.a2a.server.affinity_store import TaskAffinityStore
from protocols.a2a.wire import A2aResult
from reach_common.db.executor import DatabaseUnavailable
from reach_common.errors import Problem
from routing.call import Call

CONTEXT_ALIAS_NAMESPACE = UUID("6d1c4f0e-52b7-4a39-9c8e-a2a0c7e15b44")  # changing it orphans every aliased context
MIN_STORE_TIMEOUT_SECONDS = 0.25  # so that a response just before the deadline can still be recorded
NON_A2A_STORE_TIMEOUT_SECONDS = 1


class AffinityRecorder:
    def __init__(self, store: TaskAffinityStore, call: Call, capability: str, context_id: str | None) -> None:
        self._store, self._call, self._capability = store, call, capability
        self.context_id = context_id  # as the caller knows it
        self.context_alias = ""  # the id that the agent sees for a caller-supplied `context_id`
        self.has_streamed = False
        self._task_affinity: TaskAffinity | None = None
        self._recorded_context_id: str | None = None

    def enable_context_alias(self) -> None:
        self.context_alias = str(uuid5(CONTEXT_ALIAS_NAMESPACE, f"{self._call.caller.name}\n{self.context_id}"))

    def continue_task(self, affinity: TaskAffinity) -> None:
        self._task_affinity, self.context_id = affinity, affinity.context_id
        if affinity.has_context_alias:
            self.enable_context_alias()

    def get_store_timeout_seconds(self) -> float:
        """Return the time left until the call's deadline, which each stream event resets, as a database timeout."""
        reference_time = self._call.started_at if self.has_streamed else time.monotonic()
        return max(self._call.deadline - reference_time, MIN_STORE_TIMEOUT_SECONDS)

    async def record_response(self, agent_id: str, response: A2aResponse, *, is_non_a2a: bool = False) -> Raw:
        """Store new or changed affinity for `response`, and return its result with the context alias replaced.

        With `is_non_a2a`, a failed write is ignored: such an agent has no tasks and never sees the context id.
        """
        known_task = self._task_affinity
        if known_task and known_task.task_id != response.result.effective_task_id:
            known_task = None
        if affinities := self._build_changed_affinities(agent_id, response.result, known_task):
            timeout_seconds = self.get_store_timeout_seconds()
            if is_non_a2a:
                timeout_seconds = min(timeout_seconds, NON_A2A_STORE_TIMEOUT_SECONDS)
            try:
                await self._store.save_affinities(affinities, timeout_seconds)
            except DatabaseUnavailable as error:
                if not (known_task or is_non_a2a):  # a lost state update is fetched again later
                    detail = f"{agent_id} received the message, but the relay could not store its task or context."
                    raise Problem("unavailable", f"{detail} The database is unavailable.", delivered="yes") from error
        if not self.context_alias:
            return response.raw_result
        encoded_alias, encoded_context_id = map(msgspec.json.encode, (self.context_alias, self.context_id))
        return Raw(bytes(response.raw_result).replace(encoded_alias, encoded_context_id))

    def _build_changed_affinities(
        self, agent_id: str, result: A2aResult, known_task: TaskAffinity | None
    ) -> list[Affinity]:
        has_context_alias = bool(self.context_alias) and result.context_id in (self.context_alias, None, "")
        context_id = (self.context_id if has_context_alias else result.context_id or self.context_id) or ""
        now = datetime.now(UTC)
        fields = {
            "owner": self._call.caller.name,
            "capability": self._capability,
            "agent_id": agent_id,
            "context_id": context_id,
            "has_context_alias": has_context_alias,
            "used_at": now,
        }
        affinities: list[Affinity] = []
        # A request for an old task must not move its context back to that task's endpoint.
        if context_id and context_id != self._recorded_context_id and not self._call.request.is_continuation:
            self._recorded_context_id = context_id
            affinities.append(ContextAffinity(**fields))
        if (task_id := result.effective_task_id) and (known_task is None or _has_task_changed(result, known_task)):
            changed_at = _parse_status_time(result) or now
            self._task_affinity = TaskAffinity(task_id=task_id, state=result.state, changed_at=changed_at, **fields)
            affinities.append(self._task_affinity)
        return affinities


def _has_task_changed(result: A2aResult, affinity: TaskAffinity) -> bool:
    if result.state not in ("", affinity.state):
        return True
    return result.is_task and _parse_status_time(result) not in (None, affinity.changed_at)


def _parse_status_time(result: A2aResult) -> datetime | None:
    with suppress(ValueError, OverflowError):
        timestamp = datetime.fromisoformat((result.status and result.status.timestamp) or "")
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return None
