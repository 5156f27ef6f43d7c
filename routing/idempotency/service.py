"""Runs a call with an Idempotency-Key at most once. For 24 hours, every relay replays the stored response.

The idempotency record is committed before the call is sent. The call then continues even if its caller disconnects.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec
from django.utils import timezone

from agent_reach.concurrency.background_tasks import BackgroundTasks
from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS, DatabaseUnavailable
from reach_common.db.group_commit import Batcher
from reach_common.errors import Problem, convert_to_problem
from reach_common.http.asgi import ApiResponse
from registry.quotas import check_quota
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.call import Call
from routing.idempotency import store
from routing.models import IdempotencyRecord
from routing.observability.recorder import Recorder
from routing.pipeline import errors
from routing.table import RoutingTable
from routing.usage import MIB
from routing.validation import CallValidator

OVERDUE_AFTER = timedelta(seconds=30)  # after the deadline, with a margin for clock skew
MIN_STORE_WAIT_SECONDS, MAX_STORE_WAIT_SECONDS = 0.05, 1  # how long a response waits to be stored
REPLAYED_HEADER = b"idempotent-replayed", b"true"

Operation = Callable[[], Awaitable[object]]


class IdempotencyService:
    def __init__(
        self,
        *,
        validator: CallValidator,
        table: RoutingTable,
        recorder: Recorder,
        follower: JournalFollower,
        heartbeat: RelayHeartbeat,
    ) -> None:
        self._validator = validator
        self._table = table
        self._recorder = recorder
        self._follower = follower
        self._heartbeat = heartbeat
        self._reservation_writer = Batcher("idempotency-reservations", partial(store.reserve_records, heartbeat))
        self._completion_writer = Batcher("idempotency-completions", store.complete_records)
        self._detached_tasks = BackgroundTasks()

    async def run_or_replay(
        self, call: Call, idempotency_key: str, operation: Operation, result_format: str = ""
    ) -> ApiResponse:
        """Return the stored response, or run `operation` and store its response. Raise an error that is not stored.

        A response is replayed only for the same `result_format`.
        """
        with self._record_refusal(call):
            self._validator.authorize_replay(call)
        record = _build_record(call, idempotency_key, result_format, self._heartbeat.id)
        return await asyncio.shield(self._detached_tasks.start(self._reserve_and_run(call, record, operation)))

    async def wait_for_detached_calls(self) -> None:
        """Wait for the calls that are still running after their callers disconnected."""
        await self._detached_tasks.wait_all()

    async def close(self) -> None:
        await self._detached_tasks.cancel_all()
        await asyncio.gather(self._reservation_writer.close(), self._completion_writer.close())

    async def _reserve_and_run(self, call: Call, record: IdempotencyRecord, operation: Operation) -> ApiResponse:
        timeout_seconds = min(call.database_deadline - time.monotonic(), DATABASE_TIMEOUT_SECONDS)
        try:
            stored_record, stored_bytes = await self._reserve_record(record, timeout_seconds)
        except DatabaseUnavailable as error:
            raise errors.build_timeout_problem(call) if call.has_short_deadline else error from None
        if stored_record.call_id != call.id:
            return _build_replay_response(stored_record, record)

        try:
            self._check_result_quota(call, stored_bytes)
            response = ApiResponse.from_json(await operation())
        except Exception as error:
            problem = convert_to_problem(error)
            if problem.delivered == "no":
                await self._complete_record(call, record)
                raise problem from None
            response = ApiResponse.from_problem(problem, call.trace_id)
        record.status, record.body = response.status, response.body
        await self._complete_record(call, record)
        return response

    @contextmanager
    def _record_refusal(self, call: Call) -> Iterator[None]:
        """Record a Problem that refuses `call` before it reaches the dispatcher, which records all later ones."""
        try:
            yield
        except Problem as problem:
            self._recorder.record_call_failure(call, problem)
            raise

    def _check_result_quota(self, call: Call, stored_bytes: int) -> None:
        """Reject `call` only if the quota is already exceeded, since the size of its result is not yet known."""
        remedy = "Wait for stored results to expire after 24 hours"
        with self._record_refusal(call):
            check_quota(call.caller, self._table.settings.quotas, "idempotent_results_mib", stored_bytes / MIB, remedy)

    async def _reserve_record(self, record: IdempotencyRecord, timeout_seconds: float) -> store.Reservation:
        write_future = self._reservation_writer.submit_item(record)
        await asyncio.wait([write_future], timeout=max(0, timeout_seconds))
        is_reserved = write_future.done() and not write_future.exception()
        # The record may still commit, for a call that is never sent.
        if not is_reserved and not self._reservation_writer.cancel_item(write_future):
            write_future.add_done_callback(partial(self._schedule_completion, record, only_if_failed=False))
        if not write_future.done():
            raise DatabaseUnavailable
        return write_future.result()

    async def _complete_record(self, call: Call, record: IdempotencyRecord) -> None:
        write_future = self._completion_writer.submit_item(record)
        write_future.add_done_callback(partial(self._schedule_completion, record, only_if_failed=True))
        timeout_seconds = min(max(call.deadline - time.monotonic(), MIN_STORE_WAIT_SECONDS), MAX_STORE_WAIT_SECONDS)
        await asyncio.wait([write_future], timeout=timeout_seconds)

    def _schedule_completion(
        self, record: IdempotencyRecord, write_future: asyncio.Future[Any], *, only_if_failed: bool
    ) -> None:
        """Complete `record` in the background after `write_future` ends, retrying until the database is available."""
        if write_future.exception() or not only_if_failed:
            self._follower.write_behind(partial(store.complete_records, [record]))


def _build_record(call: Call, idempotency_key: str, result_format: str, relay_id: str) -> IdempotencyRecord:
    now, fingerprint_prefix = timezone.now(), f"{call.capability}\n{call.schema_version or ''}\n".encode()
    if result_format:
        fingerprint_prefix += f"format {result_format}\n".encode()
    return IdempotencyRecord(
        owner=call.caller.name,
        key=idempotency_key,
        fingerprint=sha256(fingerprint_prefix + msgspec.json.format(bytes(call.payload), indent=-1)).hexdigest(),
        call_id=call.id,
        trace_id=call.trace_id,
        relay_id=relay_id,
        claimed_at=now,
        overdue_at=now + timedelta(seconds=call.deadline - call.started_at) + OVERDUE_AFTER,
    )


def _build_replay_response(stored_record: IdempotencyRecord, record: IdempotencyRecord) -> ApiResponse:
    if stored_record.fingerprint != record.fingerprint:
        detail = "This Idempotency-Key was used with another capability, version, payload or protocol. Use a new one."
        raise Problem("idempotency_mismatch", detail)
    if stored_record.status is None:
        detail = "A call with this Idempotency-Key is still running. Retry to get its response."
        raise Problem("in_progress", detail, delivered="unknown", retry_after_seconds=1)
    content_type = b"application/json" if stored_record.status == 200 else b"application/problem+json"
    response = ApiResponse.from_json(msgspec.Raw(bytes(stored_record.body)), stored_record.status, content_type)
    response.headers.append(REPLAYED_HEADER)
    return response
