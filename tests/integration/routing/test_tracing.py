"""OTLP export, and sampling of the call log by trace."""

import secrets
from contextlib import suppress

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from agent_reach import AgentEndpoint, ReachError, reach, register

CALLER_SPAN_ID = "00f067aa0ba902b7"
# The last 8 digits of a trace id decide whether the call log samples it.
SAMPLED_SUFFIX, UNSAMPLED_SUFFIX = "00000001", "ffffffff"


def build_trace_headers(suffix=UNSAMPLED_SUFFIX, flags="01"):
    return {"traceparent": f"00-{secrets.token_hex(12)}{suffix}-{CALLER_SPAN_ID}-{flags}"}


def list_exported_spans(collector):
    """Return each span with its resource."""
    requests = [ExportTraceServiceRequest.FromString(call.body) for call in collector.calls]
    groups = [group for request in requests for group in request.resource_spans]
    return [(group.resource, span) for group in groups for scope in group.scope_spans for span in scope.spans]


def get_attributes(resource_or_span):
    return {attribute.key: attribute.value.string_value for attribute in resource_or_span.attributes}


@pytest.fixture
def collector(deployment, new_agent):
    collector = new_agent(body=b"")
    deployment.environment["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = collector.url
    return collector


def test_call_and_attempts_are_exported_with_span_ids_that_agents_received(deployment, collector, new_agent):
    relay = deployment.start_relay()
    capability, failing_agent, healthy_agent = (
        relay.create_capability(idempotent=True),
        new_agent(status=500),
        new_agent(),
    )
    for agent in (failing_agent, healthy_agent):
        relay.register(agent, capability)
    trace_id = relay.reach(capability, "a secret payload", headers=build_trace_headers()).assert_ok()["trace_id"]
    relay.stop()

    resources, (failed_span, successful_span, call_span) = zip(*list_exported_spans(collector), strict=True)
    assert get_attributes(resources[0])["service.name"] == "agent-reach"
    assert call_span.name == f"reach {capability}"
    assert call_span.trace_id.hex() == trace_id
    assert call_span.parent_span_id.hex() == CALLER_SPAN_ID
    for span, agent in ((failed_span, failing_agent), (successful_span, healthy_agent)):
        assert agent.calls[0].headers["traceparent"] == f"00-{trace_id}-{span.span_id.hex()}-01"
        assert span.parent_span_id == call_span.span_id
        assert get_attributes(span)["reach.agent_id"] == agent.id
        assert call_span.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano
    assert "500" in failed_span.status.message
    assert successful_span.status.code == 0
    assert all(b"secret" not in call.body for call in collector.calls)


@pytest.mark.parametrize(
    ("environment", "caller_flags", "expected_flags"),
    [
        ({}, "00", "00"),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, "01", "00"),
        ({"OTEL_SDK_DISABLED": "true"}, "01", "01"),
    ],
)
def test_unsampled_call_is_not_exported(deployment, collector, new_agent, environment, caller_flags, expected_flags):
    deployment.environment |= environment
    relay = deployment.start_relay()
    relay.register(agent := new_agent(), capability := relay.create_capability())
    relay.reach(capability, headers=build_trace_headers(flags=caller_flags)).assert_ok()
    relay.stop()
    assert collector.calls == []
    assert agent.calls[0].headers["traceparent"].endswith(f"-{expected_flags}")


@pytest.mark.parametrize(
    ("trace_id_suffix", "inner_status", "expected_capabilities"),
    [
        pytest.param(SAMPLED_SUFFIX, 200, ["outer", "inner"], id="sampled"),
        pytest.param(UNSAMPLED_SUFFIX, 200, [], id="unsampled"),
        pytest.param(UNSAMPLED_SUFFIX, 500, ["outer", "inner"], id="unsampled with a nested failure"),
    ],
)
def test_call_log_has_whole_trace_or_none_of_it(
    deployment, new_agent, trace_id_suffix, inner_status, expected_capabilities
):
    relay = deployment.start_relay(config="capabilities: [{name: outer}, {name: inner}]")
    relay.register(new_agent(status=inner_status), "inner")
    connection = {"relay_url": relay.url, "key": relay.api_key}

    def call_inner(payload):
        with suppress(ReachError):
            reach("inner", payload, **connection)

    with register(AgentEndpoint("outer", ["outer"]), handler=call_inner, **connection).wait_ready():
        relay.reach("outer", headers=build_trace_headers(trace_id_suffix)).assert_ok()
    relay.flush_recorder()
    rows = deployment.execute_sql("SELECT capability FROM routing_calllogentry ORDER BY hops")
    assert [row["capability"] for row in rows] == expected_capabilities
