"""Authentication, validation and forwarding of requests to /a2a/<capability>."""

import json

import pytest
from aiohttp import web

from tests.support.polling import wait_until
from tests.support.protocols import a2a
from tests.support.protocols.a2a import (
    CARD_PATH,
    build_message_params,
    build_v03_message_params,
    create_task,
    get_error_metadata,
    parse_events,
    send_message,
    send_rpc,
)

PUSH_CONFIGURATION = {"configuration": {"task_push_notification_config": {"url": "http://127.0.0.1:1/"}}}
INVALID_REQUESTS = {  # method, params, headers, the error code, and the field or value that the message names
    "invalid JSON": ("", b"{", {}, -32700, "JSON"),
    "batch": ("", b"[]", {}, -32600, "JSON-RPC 2.0 request"),
    "notification": ("", b'{"jsonrpc": "2.0", "method": "SendMessage"}', {}, -32600, " id"),
    "empty method": ("", {}, {"A2A-Version": "0.3"}, -32601, "message/send"),
    "unknown method": ("Send", {}, {}, -32601, "SendMessage"),
    "unknown version": ("SendMessage", build_message_params(), {"A2A-Version": "2.0"}, -32009, "1.0 or 0.3"),
    "no version": ("SendMessage", build_message_params(), {"A2A-Version": ""}, -32009, "`A2A-Version: 1.0`"),
    "idempotency key": ("SendMessage", build_message_params(), {"Idempotency-Key": "k"}, -32602, "Idempotency-Key"),
    "non-ASCII extension": ("SendMessage", build_message_params(), {"A2A-Extensions": "é"}, -32602, "A2A-Extensions"),
    "params array": ("SendMessage", [], {}, -32602, "params: must be an object"),
    "no message": ("SendMessage", {}, {}, -32602, "params.message: must be an object"),
    "no parts": ("SendMessage", build_message_params(parts=[]), {}, -32602, "params.message.parts"),
    "text type": ("SendMessage", build_message_params(parts=[{"text": 1}]), {}, -32602, "params.message.parts[0].text"),
    "long id": ("SendMessage", build_message_params(contextId="c" * 256), {}, -32602, "params.message.contextId"),
    "NUL in id": ("SendMessage", build_message_params(taskId="a\0"), {}, -32602, "NUL"),
    "references": ("SendMessage", build_message_params(referenceTaskIds=["t"] * 101), {}, -32602, "referenceTaskIds"),
    "push field": ("SendMessage", build_message_params() | PUSH_CONFIGURATION, {}, -32003, "Push notifications"),
    "push method": ("tasks/pushNotificationConfig/set", {}, {}, -32003, "Push notifications"),
    "no task id": ("GetTask", {}, {}, -32602, "params.id: "),
    "empty task id": ("GetTask", {"id": ""}, {}, -32001, "no task"),
    "page size": ("ListTasks", {"pageSize": 101}, {}, -32602, "params.pageSize"),
    "page token": ("ListTasks", {"pageToken": "é:x"}, {}, -32602, "params.pageToken"),
    "unknown state": ("ListTasks", {"status": "asleep"}, {}, -32602, "TASK_STATE_WORKING"),
    "year 0": ("ListTasks", {"statusTimestampAfter": "0001-01-01T00:00:00+05:00"}, {}, -32602, "statusTimestampAfter"),
}


@pytest.mark.parametrize("case", INVALID_REQUESTS)
def test_invalid_request_gets_an_error_that_names_the_cause(admin, capability, case):
    method, params, headers, expected_code, expected_text = INVALID_REQUESTS[case]
    error = send_rpc(admin, capability, method, params, headers).assert_ok()["error"]
    assert error["code"] == expected_code
    assert expected_text in error["message"]


def test_result_is_forwarded_byte_for_byte(caller, capability, new_a2a_agent):
    result = '{"task": {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}, "new": [1e400, 2.50]}}'

    async def handle_request(request):
        return web.Response(text=f'{{"jsonrpc": "2.0", "id": 7, "result": {result}}}')

    new_a2a_agent(capability, handle_request)
    assert result in send_message(caller, capability).text


def test_params_are_forwarded_unchanged(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    params = build_message_params(parts=[{"data": {"big": 2**70}}], unknown="kept") | {"metadata": {"é": [1, 2.0]}}
    send_rpc(caller, capability, "SendMessage", params)
    (request,) = agent.requests
    assert request.id == a2a.REQUEST_ID
    assert request.params == params
    assert json.dumps(params["metadata"]) in request.text


def test_agent_gets_the_extensions_and_caller_name_but_no_credentials(caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    headers = {"A2A-Extensions": "https://example.com/x", "Cookie": "a=b"}
    send_rpc(caller, capability, "SendMessage", build_message_params(), headers)
    (request,) = agent.requests
    assert request.headers["A2A-Extensions"] == "https://example.com/x"
    assert request.headers["Reach-Caller"] == caller.name
    assert "Authorization" not in request.headers
    assert "Cookie" not in request.headers


def test_message_requires_an_api_key(admin, capability):
    assert send_message(admin.with_api_key(None), capability).problem == (401, "unauthenticated")


def test_card_request_with_an_invalid_api_key_is_unauthenticated(admin, capability):
    assert admin.with_api_key("wrong").get(f"/a2a/{capability}{CARD_PATH}").problem == (401, "unauthenticated")


def test_authenticated_card_requires_the_grant(unauthorized_client, capability):
    assert unauthorized_client.get(f"/a2a/{capability}{CARD_PATH}").problem == (403, "forbidden")


@pytest.mark.parametrize("method", ["SendMessage", "ListTasks", "GetExtendedAgentCard", "message/stream"])
def test_method_requires_the_grant(unauthorized_client, capability, method):
    response = send_rpc(unauthorized_client, capability, method, build_message_params())
    assert response.status == 403
    assert get_error_metadata(response)["code"] == "forbidden"


def test_unknown_capability_gets_404_and_a_suggestion(admin, capability):
    caller = admin.create_api_key(reaches=[f"{capability}*"])
    response = send_message(caller, f"{capability}x")
    assert response.status == 404
    assert f"Did you mean {capability}?" in response["error"]["message"]


def test_rate_limit_gets_429_and_retry_after(admin, pool):
    capability, _ = pool({})
    caller = admin.create_api_key(reaches=["*"], rate_per_second=0.001)
    limited_response = wait_until(lambda: (response := send_message(caller, capability)).status == 429 and response)
    assert get_error_metadata(limited_response)["code"] == "rate_limited"
    assert int(limited_response.headers["Retry-After"]) > 0


@pytest.mark.parametrize(("params", "code"), [(build_v03_message_params(), "no_endpoint"), ({}, "invalid_request")])
def test_v03_stream_gets_its_error_as_an_event(caller, capability, params, code):
    (event,) = parse_events(send_rpc(caller, capability, "message/stream", params))
    assert event["id"] == a2a.REQUEST_ID
    assert get_error_metadata(event)["code"] == code


def test_schema_applies_only_to_the_first_message_of_a_task(admin, caller, new_a2a_agent):
    capability = admin.create_capability(default_version="1")
    schemas = {"input_schema": {"required": ["order"]}, "output_schema": {"type": "object"}}
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", **schemas).assert_ok()
    new_a2a_agent(capability)
    response = send_message(caller, capability)
    assert response["error"]["code"] == -32602
    assert get_error_metadata(response)["code"] == "invalid_payload"
    task = create_task(caller, capability, parts=[{"data": {"order": 1}}])
    assert create_task(caller, capability, "yes", taskId=task["id"])["id"] == task["id"]


@pytest.mark.parametrize("limited", ["api_key", "endpoint"])
def test_task_requests_bypass_the_concurrency_limit(admin, capability, new_a2a_agent, limited):
    task = a2a.build_task("TASK_STATE_WORKING")
    limits = {"api_key": {}, "endpoint": {}} | {limited: {"max_concurrency": 1}}
    caller = admin.create_api_key(reaches=["*"], **limits["api_key"])
    admin.register(new_a2a_agent(None, a2a.respond_with_task(task)), capability, protocol="a2a", **limits["endpoint"])
    with a2a.open_rpc_stream(caller, capability, "SendStreamingMessage", build_message_params()) as stream:
        next(stream.lines)
        for method in ("GetTask", "CancelTask"):
            response = send_rpc(caller, capability, method, {"id": task["id"]}, {"Reach-Timeout-Ms": "10000"})
            assert response["result"] == task
        response = send_rpc(caller, capability, "SendMessage", build_message_params(), {"Reach-Timeout-Ms": "100"})
        assert get_error_metadata(response)["delivered"] == "no"
