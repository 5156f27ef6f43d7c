"""Shared parts of the context views: database executors, query types and tracing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from agent_reach.wire.types import Name, StrictStruct
from context.access import ContextRef
from context.api.surrogates import reject_lone_surrogates
from reach_common import validation
from reach_common.db.executor import DatabaseExecutor
from reach_common.errors import Problem, ValidationError
from reach_common.http.pagination import PageQuery
from reach_common.services import Inject
from routing.api.base import CallView
from routing.call import Call
from routing.observability import call_log
from routing.observability.call_log import CallResult
from routing.observability.recorder import SUCCESS_RESULT, Recorder
from routing.table import RoutingTable

# Separate executors, so that a window never queues behind writers that are blocked on a lock.
read_executor = DatabaseExecutor("context-reads", thread_count=2)
write_executor = DatabaseExecutor("context-writes", thread_count=2)

Owner = Annotated[Name, Meta(description="The context's owner. Defaults to the caller, or else to its sharer.")]


class OwnerQuery(StrictStruct, frozen=True):
    owner: Owner | None = None


class OwnerPageQuery(PageQuery, frozen=True):
    owner: Owner | None = None


def parse_context_ref(name: str, query: OwnerQuery | OwnerPageQuery) -> ContextRef:
    return ContextRef(validate_name(name), query.owner)


def validate_name(name: str, field: str = "id") -> str:
    return str(validation.convert_value(name, Name, path=field))


class TracedView(CallView):
    """Base class of the views that record their operation in the caller's trace."""

    table = Inject(RoutingTable)
    recorder = Inject(Recorder)

    request_headers = {name: CallView.request_headers[name] for name in ("Reach-Hops", "traceparent")}

    def guard_access(self) -> AbstractContextManager[None]:
        return self.access_enforcer.create_guard(self.caller)

    def decode_body(self, body: bytes, body_type: type) -> Any:
        try:
            return super().decode_body(body, body_type)
        except ValidationError as error:
            if not error.field:
                reject_lone_surrogates(body)
            raise

    @contextmanager
    def trace_operation(self, operation: str, name: str, body: object) -> Iterator[Call]:
        """Log and export `operation` as a call. No capability serves it, so statistics exclude it."""
        call = self.build_call(f"context:{operation}", msgspec.Raw(msgspec.json.encode(body)))
        description = f"Context {validate_name(name)}."
        if self.recorder.trace_exporter:
            self.recorder.trace_exporter.set_sampling_flag(call)
        try:
            yield call
        except Problem as problem:
            self.recorder.sampler.force_sampling(call.trace_id)
            # Log neither the error detail nor a nested field name, because both can quote message content.
            field_name = (problem.extensions.get("field") or "").partition(".")[0]
            result = CallResult(problem.code, problem.status, problem.delivered, f"{description} {field_name}")
            self._record_call(call, result)
            raise
        self._record_call(call, SUCCESS_RESULT._replace(detail=" ".join([description, *call.logged_warnings])))

    def _record_call(self, call: Call, result: CallResult) -> None:
        if self.recorder.sampler.is_sampled(call.trace_id):
            self.recorder.enqueue_log_rows(call_log.build_call_row(call, "", result), None)
        if self.recorder.trace_exporter:
            self.recorder.trace_exporter.export_call(call, result)
