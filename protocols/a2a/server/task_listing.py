"""Serves ListTasks from the relay's affinity records.

It cannot be forwarded: an agent's list would include other callers' tasks, and omit those on other endpoints.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from django.core import signing
from django.db.models import Q, QuerySet
from msgspec import Meta, Raw, Struct

from agent_reach.dispatch.pool import HealthPriority, Pool
from agent_reach.wire.types import MAX_BODY_BYTES
from protocols.a2a import request_parser, wire
from protocols.a2a.models import TaskAffinity
from protocols.a2a.request_parser import A2aRequest
from protocols.a2a.server.affinity_store import TaskAffinityStore
from protocols.a2a.server.task_routing import TaskRouter
from protocols.a2a.wire import A2aId, Operation
from protocols.jsonrpc import JsonRpcError
from reach_common import validation
from reach_common.db.executor import DatabaseExecutor, DatabaseUnavailable
from reach_common.errors import Problem, ValidationError
from routing.call import Call

DEFAULT_PAGE_SIZE = 50
MAX_REFRESHED_TASKS = 100
MAX_CONCURRENT_FETCHES = 8
FETCH_TIMEOUT_SECONDS = 3  # for all requests of one `_fetch_tasks` call
# Includes interrupted states: a caller may have sent the input and disconnected before the response.
NON_TERMINAL_STATES = (*wire.RUNNING_STATES, wire.AUTH_REQUIRED, wire.INPUT_REQUIRED)

_db_executor = DatabaseExecutor("a2a-lists")


class ListTasksParams(Struct, rename="camel"):
    context_id: A2aId | None = None
    status: str | int | None = None
    page_size: Annotated[int, Meta(ge=1, le=100)] | None = None
    page_token: str | None = None
    history_length: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    include_artifacts: bool | None = None


class TaskLister:
    def __init__(self, router: TaskRouter, affinity_store: TaskAffinityStore) -> None:
        self._router, self._affinity_store = router, affinity_store

    async def list_tasks(
        self, request: A2aRequest, pool: Pool, owner: str, build_call: Callable[[], Call]
    ) -> dict[str, Any]:
        """Return one page of the tasks that `owner` has with `pool`, the most recently changed first."""
        query = _parse_params(request.params)
        owner_tasks = TaskAffinity.objects.filter(owner=owner, capability=pool.name).exclude(state="")
        owner_tasks = owner_tasks.order_by("-changed_at", "-id")
        if query.context_id:
            owner_tasks = owner_tasks.filter(context_id=query.context_id)
        matching_tasks, page_size = _filter_tasks(owner_tasks, query), query.page_size or DEFAULT_PAGE_SIZE
        remaining_tasks = matching_tasks.filter(_build_cursor_filter(query.page_token))

        if not query.page_token:  # refreshing on a later page would move tasks across the cursor
            unfinished_tasks = owner_tasks.filter(state__in=NON_TERMINAL_STATES)[:MAX_REFRESHED_TASKS]
            unfinished_rows = await _db_executor.run_with_timeout(lambda: list(unfinished_tasks))
            await self._fetch_tasks(unfinished_rows, pool, 0, build_call)
        rows, total_count = await _db_executor.run_with_timeout(
            lambda: (list(remaining_tasks[: page_size + 1]), matching_tasks.count())
        )
        page, full_tasks = rows[:page_size], {}
        if query.include_artifacts or query.history_length:
            full_tasks = await self._fetch_tasks(page, pool, query.history_length, build_call)
        return {
            "tasks": [_serialize_task(affinity, full_tasks.get(affinity.task_id), query) for affinity in page],
            "nextPageToken": signing.dumps([page[-1].changed_at.isoformat(), page[-1].pk]) if rows[page_size:] else "",
            "pageSize": page_size,
            "totalSize": total_count,
        }

    async def _fetch_tasks(
        self, affinities: Sequence[TaskAffinity], pool: Pool, history_length: int | None, build_call: Callable[[], Call]
    ) -> dict[str, Raw]:
        """Fetch tasks from their agents, which also updates their affinity records.

        Return, by id, the tasks that arrived within `FETCH_TIMEOUT_SECONDS` and together fit in `MAX_BODY_BYTES`.
        """
        tasks_by_id: dict[str, Raw] = {}
        pending_affinities = iter(affinities)

        async def fetch_pending_tasks() -> None:
            for affinity in pending_affinities:
                task = await self._fetch_task(affinity, pool, history_length, build_call())
                if task and sum(map(len, tasks_by_id.values())) + len(task) <= MAX_BODY_BYTES:
                    tasks_by_id[affinity.task_id] = task

        with suppress(TimeoutError):
            async with asyncio.timeout(FETCH_TIMEOUT_SECONDS), asyncio.TaskGroup() as workers:
                for _ in affinities[:MAX_CONCURRENT_FETCHES]:
                    workers.create_task(fetch_pending_tasks())
        return tasks_by_id

    async def _fetch_task(
        self, affinity: TaskAffinity, pool: Pool, history_length: int | None, call: Call
    ) -> Raw | None:
        member = self._router.find_pool_member(pool, affinity.agent_id)
        if member is None or member.host.health_priority is HealthPriority.UNREACHABLE:
            return None
        params = {"id": affinity.task_id} | ({} if history_length is None else {"historyLength": history_length})
        request = A2aRequest(Operation.GET, "1.0", 1, params, affinity.task_id)
        try:
            return await self._router.dispatch_request(call, pool, request)
        except Problem:
            return None
        except JsonRpcError as error:
            if error.code == wire.TASK_NOT_FOUND and affinity.state in NON_TERMINAL_STATES:  # the agent lost the task
                affinity.state, affinity.pk = wire.UNKNOWN, None
                with suppress(DatabaseUnavailable):
                    await self._affinity_store.save_affinities([affinity])
            return None


def _parse_params(params: dict[str, Any]) -> ListTasksParams:
    """A2A 1.0 accepts each field name in both snake case and camel case."""
    camel_case_names = {field.name: field.encode_name for field in msgspec.structs.fields(ListTasksParams)}
    normalized_params = {camel_case_names.get(name, name): value for name, value in params.items()}
    return validation.decode_json(msgspec.json.encode(normalized_params), ListTasksParams)


def _filter_tasks(tasks: QuerySet[TaskAffinity], query: ListTasksParams) -> QuerySet[TaskAffinity]:
    state = wire.STATE_BY_WIRE_VALUE.get(query.status or 0)
    if state is None:
        raise ValidationError("status", f"must be one of {', '.join(wire.TASK_STATES[1:])}.")
    if state != wire.UNKNOWN:
        tasks = tasks.filter(state=state)
    if not query.status_timestamp_after:
        return tasks
    try:
        return tasks.filter(changed_at__gte=query.status_timestamp_after.astimezone(UTC))
    except OverflowError:
        raise ValidationError("statusTimestampAfter", "is outside the years 1 to 9999.") from None


def _build_cursor_filter(page_token: str | None) -> Q:
    if not page_token:
        return Q()
    try:
        changed_at, pk = signing.loads(page_token)
    except (signing.BadSignature, ValueError):
        raise ValidationError("pageToken", "is not a nextPageToken from this relay.") from None
    return Q(changed_at__lt=changed_at) | Q(changed_at=changed_at, pk__lt=pk)


def _serialize_task(affinity: TaskAffinity, full_task: Raw | None, query: ListTasksParams) -> dict[str, Any]:
    if full_task is None:
        status = {"state": affinity.state, "timestamp": affinity.changed_at}
        return {"id": affinity.task_id, "contextId": affinity.context_id, "status": status}
    task: dict[str, Any] = {"artifacts": [], **request_parser.parse_object(full_task, "")}
    if not query.include_artifacts:
        del task["artifacts"]
    if query.history_length == 0:
        task.pop("history", None)
    return task
