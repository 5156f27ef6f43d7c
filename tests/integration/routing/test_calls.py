"""The request, the response and the call log entry of a plain call."""

import gzip
import hashlib
import json
import re

import pytest
from aiohttp import web

from agent_reach.wire.types import MAX_BODY_BYTES
from tests.support.environment import make_unique_name
from tests.support.stubs.stub_agent import count_calls

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
SPAN_ID = "b7ad6b7169203331"


def test_response_has_result_and_routing_details(caller, pool):
    capability, agent = pool({"body": b'{"answer": 42}'})
    body = caller.reach(capability, {"question": "?"}).assert_ok().json()
    assert re.fullmatch("[0-9a-f]{32}", body.pop("trace_id"))
    assert body.pop("latency_ms") > 0
    assert body == {"result": {"answer": 42}, "agent_id": agent.id, "channel": "http", "attempts": 1}


def test_payload_and_result_are_forwarded_byte_for_byte(caller, pool):
    capability, agent = pool({})
    payload = '{"b": 1.10,  "a": 123456789012345678901234567890, "b": 1e999, "字": "\\u0000"}'.encode()
    body = b'{"capability": "%s", "payload": %s}' % (capability.encode(), payload)
    response = caller.request("POST", "/api/reach/", body)
    assert agent.calls[0].body == payload
    assert response.data.startswith(b'{"result":' + payload)


def test_agent_receives_only_documented_headers(admin, caller, capability, new_agent):
    agent = new_agent()
    admin.register(agent, capability, auth_token="agent-token", schema_versions=["2"])
    headers = {"Cookie": "caller=1", "X-Private": "1"}
    caller.reach(capability, headers=headers, timeout_ms=5000, schema_version="2").assert_ok()
    received_headers = agent.calls[0].headers
    assert 0 < int(received_headers.pop("Reach-Timeout-Ms")) <= 5000
    assert received_headers.pop("Reach-Call-Id")
    assert received_headers.pop("traceparent")
    assert received_headers == {
        "Host": f"127.0.0.1:{agent.port}",
        "Content-Type": "application/json",
        "Content-Length": "4",
        "Authorization": "Bearer agent-token",
        "Reach-Capability": capability,
        "Reach-Caller": caller.name,
        "Reach-Hops": "1",
        "Reach-Schema-Version": "2",
    }


def test_each_call_has_its_own_id(caller, pool):
    capability, agent = pool({})
    for _ in range(2):
        caller.reach(capability, headers={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"}).assert_ok()
    assert agent.calls[0].headers["Reach-Call-Id"] != agent.calls[1].headers["Reach-Call-Id"]


def test_agent_cookie_is_neither_forwarded_nor_stored(caller, pool):
    capability, agent = pool({"headers": {"Set-Cookie": "session=agent"}})
    assert "Set-Cookie" not in caller.reach(capability).assert_ok().headers
    caller.reach(capability).assert_ok()
    assert "Cookie" not in agent.calls[1].headers


def test_traceparent_continues_trace_with_new_span(caller, pool):
    capability, agent = pool({})
    response = caller.reach(capability, headers={"traceparent": f"00-{TRACE_ID}-{SPAN_ID}-01"})
    assert response["trace_id"] == TRACE_ID
    assert re.fullmatch(f"00-{TRACE_ID}-(?!{SPAN_ID})[0-9a-f]{{16}}-01", agent.calls[0].headers["traceparent"])


@pytest.mark.parametrize("traceparent", ["nonsense", f"00-{'0' * 32}-{SPAN_ID}-01", f"ff-{TRACE_ID}-{SPAN_ID}-01"])
def test_invalid_traceparent_starts_new_trace(caller, pool, traceparent):
    capability, _ = pool({})
    response = caller.reach(capability, headers={"traceparent": traceparent}).assert_ok()
    assert response["trace_id"] not in (TRACE_ID, "0" * 32)


@pytest.mark.parametrize(
    ("agent_options", "expected_result"),
    [
        pytest.param({"body": b""}, None, id="empty"),
        pytest.param({"status": 204, "body": b""}, None, id="204"),
        pytest.param({"status": 201, "body": b"[1]\n"}, [1], id="201"),
        pytest.param({"body": b'\xef\xbb\xbf"text"'}, "text", id="byte order mark"),
        pytest.param({"body": gzip.compress(b'"text"'), "headers": {"Content-Encoding": "gzip"}}, "text", id="gzip"),
    ],
)
def test_any_2xx_body_is_the_result(caller, pool, agent_options, expected_result):
    capability, _ = pool(agent_options)
    assert caller.reach(capability).assert_ok()["result"] == expected_result


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(b"<html>", "JSON", id="html"),
        pytest.param(b"1 2", "JSON", id="two values"),
        pytest.param(b'"\xff"', "UTF-8", id="latin-1"),
        pytest.param(b"[" * 101 + b"]" * 101, "100", id="too deep"),
        pytest.param(b'"' + b"x" * MAX_BODY_BYTES + b'"', "16 MiB", id="too large"),
    ],
)
def test_invalid_result_is_refused_with_its_cause(caller, pool, body, cause):
    capability, agent = pool({"body": body})
    response = caller.reach(capability)
    assert response.problem == (502, "invalid_result")
    assert response["delivered"] == "yes"
    assert cause in response["detail"].removeprefix(agent.id)


def test_endless_result_is_read_only_up_to_size_limit(caller, pool):
    written_mib = 0

    async def write_200_mib(request):
        nonlocal written_mib
        response = web.StreamResponse()
        await response.prepare(request)
        while written_mib < 200:
            await response.write(b" " * 2**20)
            written_mib += 1
        return response

    capability, _ = pool({"handler": write_200_mib})
    assert caller.reach(capability).problem == (502, "invalid_result")
    assert written_mib < 100


def test_size_limit_applies_to_decompressed_result(caller, pool):
    capability, _ = pool({"body": gzip.compress(b" " * 2**25, 1), "headers": {"Content-Encoding": "gzip"}})
    assert "16 MiB" in caller.reach(capability)["detail"]


def test_payload_just_under_size_limit_is_echoed(caller, pool):
    capability, _ = pool({})
    text = "x" * (MAX_BODY_BYTES - 200)
    assert caller.reach(capability, text).assert_ok()["result"] == text


@pytest.mark.parametrize(("body", "expected"), [(b'{"why": "no query"}', {"why": "no query"}), (b"bad", "bad")])
def test_rejection_is_returned_without_retry(caller, pool, body, expected):
    capability, *agents = pool(*[{"status": 400, "body": body}] * 2, idempotent=True)
    response = caller.reach(capability)
    assert response.problem == (422, "rejected")
    assert response["delivered"] == "yes"
    assert response["upstream_status"] == 400
    assert response["upstream_body"] == expected
    assert count_calls(*agents) == 1


def test_redirect_is_not_followed(caller, pool, new_agent):
    redirect_target = new_agent()
    capability, _ = pool({"status": 307, "headers": {"Location": redirect_target.url}})
    assert caller.reach(capability).problem == (502, "upstream_error")
    assert redirect_target.calls == []


def test_unknown_capability_suggests_only_granted_names(admin):
    granted_name, _ = (admin.create_capability(name=make_unique_name("translation")) for _ in range(2))
    response = admin.create_api_key(reaches=[granted_name]).reach(granted_name.replace("sl", "ls"))
    assert response.problem == (404, "unknown_capability")
    assert response["delivered"] == "no"
    assert response["suggestions"] == [granted_name]


@pytest.mark.parametrize("grants", [{}, {"reaches": ["other_*"], "provides": ["*"]}])
def test_call_without_grant_is_forbidden(admin, pool, grants):
    capability, agent = pool({})
    assert admin.create_api_key(**grants).reach(capability).problem == (403, "forbidden")
    assert agent.calls == []


def test_wildcard_grant_allows_call(admin, pool):
    capability, _ = pool({})
    admin.create_api_key(reaches=["capab*"]).reach(capability).assert_ok()


def test_empty_pool_returns_no_endpoint(caller, capability):
    response = caller.reach(capability)
    assert response.problem == (503, "no_endpoint")
    assert response["delivered"] == "no"


@pytest.mark.parametrize("options", [{"channels": ["http"]}, {"channels": ["default-http"], "strategy": "fastest"}])
def test_channel_is_selected_by_type_or_name(caller, pool, options):
    capability, _ = pool({})
    assert caller.reach(capability, **options).assert_ok()["channel"] == "http"


def test_endpoint_without_requested_channel_is_skipped(caller, pool):
    capability, agent = pool({})
    assert agent.id in caller.reach(capability, channels=["in_process"])["passed_over"]


def test_unknown_channel_is_refused(caller, pool):
    capability, _ = pool({})
    assert caller.reach(capability, channels=["smtp"])["field"] == "channels[0]"


@pytest.mark.parametrize(("agent_status", "logged_status"), [(200, 200), (422, 422), (500, 502)])
def test_call_log_has_payload_hash_and_size_but_not_its_text(
    shared_deployment, caller, pool, agent_status, logged_status
):
    capability, agent = pool({"status": agent_status})
    payload = {"card": "4111-private"}
    entry = shared_deployment.wait_for_call_log_entry(caller.reach(capability, payload))
    encoded_payload = json.dumps(payload).encode()
    assert entry["payload_sha256"] == hashlib.sha256(encoded_payload).hexdigest()
    assert entry["payload_bytes"] == len(encoded_payload)
    assert entry["caller"] == caller.name
    assert entry["agent_id"] == agent.id
    assert entry["status"] == logged_status
    assert "private" not in str(entry)
