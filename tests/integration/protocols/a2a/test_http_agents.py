"""An A2A caller and an agent that uses plain HTTP."""

import json

from a2a.compat.v0_3 import types as types_v03

from tests.support.protocols.a2a import build_v03_message_params, parse_events, send_message, send_rpc, stream_message

DATA_PART = {"kind": "data", "data": {"n": 1}}


def test_text_is_sent_as_the_payload_and_the_result_becomes_a_message(caller, pool):
    capability, agent = pool({})
    message = send_message(caller, capability, "hi")["result"]["message"]
    assert json.loads(agent.calls[0].body) == {"text": "hi"}
    assert message["role"] == "ROLE_AGENT"
    assert message["parts"] == [{"text": "hi"}]


def test_v03_stream_gets_the_result_as_one_valid_event(caller, pool):
    capability, agent = pool({})
    context_id = send_message(caller, capability)["result"]["message"]["contextId"]
    params = build_v03_message_params(parts=[DATA_PART], contextId=context_id)
    (event,) = parse_events(send_rpc(caller, capability, "message/stream", params))
    types_v03.SendStreamingMessageSuccessResponse.model_validate(event)
    assert json.loads(agent.calls[-1].body) == {"n": 1}
    assert event["result"]["parts"] == [DATA_PART]
    assert event["result"]["contextId"] == context_id


def test_mixed_parts_are_sent_as_v1_parts(caller, pool):
    capability, agent = pool({})
    file_part = {"kind": "file", "file": {"uri": "https://example.com/a", "name": "a"}}
    send_rpc(caller, capability, "message/send", build_v03_message_params(parts=[DATA_PART, file_part]))
    expected_parts = [{"data": {"n": 1}}, {"url": "https://example.com/a", "filename": "a"}]
    assert json.loads(agent.calls[0].body) == {"parts": expected_parts}


def test_context_stays_on_one_agent(caller, pool):
    capability, *agents = pool({}, {})
    context_id = send_message(caller, capability)["result"]["message"]["contextId"]
    for _ in range(7):
        send_message(caller, capability, contextId=context_id)
    assert sorted(len(agent.calls) for agent in agents) == [0, 8]


def test_caller_supplied_context_id_is_returned(caller, pool):
    capability, _ = pool({})
    assert send_message(caller, capability, contextId="mine")["result"]["message"]["contextId"] == "mine"


def test_sse_events_become_the_parts_of_one_message(caller, pool):
    capability, _ = pool({"body": b'data: {"n": 1}\n\ndata: two\n\n', "headers": {"Content-Type": "text/event-stream"}})
    (event,) = stream_message(caller, capability)
    assert event["result"]["message"]["parts"] == [{"data": {"n": 1}}, {"text": "two"}]
