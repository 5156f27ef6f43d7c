"""Exports traces over OTLP. It is imported only if the standard OTEL_* environment variables enable it.

A call's spans are created when it ends, with the span ids that were sent to its agents, so that the agents' own spans
become their children.
"""

import os
import time

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, SpanContext, SpanKind, StatusCode, TraceFlags

from agent_reach.dispatch.outcome import FAULT_OUTCOMES
from routing.call import Call
from routing.observability import call_log

NANOSECONDS_PER_SECOND = 1_000_000_000


class FixedIdGenerator(IdGenerator):
    """Returns the ids assigned to it, so that a span can be created with a predetermined id."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class TraceExporter:
    def __init__(self) -> None:
        self._id_generator = FixedIdGenerator()
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "agent-reach"}))
        self._provider = TracerProvider(resource=resource, id_generator=self._id_generator, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_create_span_exporter()))
        self._tracer = self._provider.get_tracer("agent_reach")

    def set_sampling_flag(self, call: Call) -> None:
        """Make the sampling decision, and store it in `call.request.trace_flags`, which is propagated to agents."""
        sampling_result = self._provider.sampler.should_sample(
            _build_parent_context(call), int(call.trace_id, 16), _format_span_name(call)
        )
        is_sampled = sampling_result.decision is Decision.RECORD_AND_SAMPLE
        call.update_request(trace_flags=f"{int(call.request.trace_flags, 16) & ~1 | is_sampled:02x}")

    def export_call(self, call: Call, result: call_log.CallResult) -> None:
        if not int(call.request.trace_flags, 16) & 1:
            return
        now_ns = time.time_ns()
        started_ns = now_ns - int((time.monotonic() - call.started_at) * NANOSECONDS_PER_SECOND)
        attributes = {"capability": call.capability, "caller": call.caller.name, **result._asdict()}
        self._id_generator.trace_id, self._id_generator.span_id = int(call.trace_id, 16), int(call.id[:16], 16)
        call_span = self._tracer.start_span(
            _format_span_name(call),
            _build_parent_context(call),
            SpanKind.SERVER,
            _build_span_attributes(attributes),
            start_time=started_ns,
        )
        for attempt in call.state.attempts:
            attributes = call_log.serialize_attempt(attempt, call)
            self._id_generator.span_id = int(attributes.pop("span"), 16)
            offset_ns, duration_ns = (
                int(attributes.pop(name) * NANOSECONDS_PER_SECOND / 1000) for name in ("start_ms", "latency_ms")
            )
            parent_context = trace.set_span_in_context(call_span)
            name = f"attempt {attempt.capability}"
            span = self._tracer.start_span(
                name,
                parent_context,
                SpanKind.CLIENT,
                _build_span_attributes(attributes),
                start_time=started_ns + offset_ns,
            )
            if attempt.outcome in FAULT_OUTCOMES:
                span.set_status(StatusCode.ERROR, attempt.reason)
            span.end(started_ns + offset_ns + duration_ns)
        if result.status >= 500:
            call_span.set_status(StatusCode.ERROR, result.outcome)
        call_span.end(now_ns)

    def close(self) -> None:
        self._provider.shutdown()


def _format_span_name(call: Call) -> str:
    return f"reach {call.capability}"


def _build_span_attributes(values: dict[str, object]) -> dict[str, str | int | float]:
    return {f"reach.{name}": value for name, value in values.items() if value and isinstance(value, str | int | float)}


def _build_parent_context(call: Call) -> Context:
    if not call.request.parent_span:
        return Context()
    flags = TraceFlags(int(call.request.trace_flags, 16))
    parent = SpanContext(int(call.trace_id, 16), int(call.request.parent_span, 16), is_remote=True, trace_flags=flags)
    return trace.set_span_in_context(NonRecordingSpan(parent), Context())


def _create_span_exporter() -> SpanExporter:
    if (os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()
