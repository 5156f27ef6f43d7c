import json
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote

import pytest

from tests.support.tools import get_breaker_state

SEARCH_ARGUMENTS = {"tags": ["a&b", "c"], "ids": [1, 2], "where": {"open": True}, "ticket": "r 1", "note": {"a": "+"}}


@pytest.fixture
def order_call(admin, new_service):
    """One completed call: the tool, the request that its service received, and the relay's response."""
    service = new_service(body=b'{"order_id": "o-1", "total_amount": 12345678901234567.890, "margin": 3}')
    tool = admin.create_tool(
        endpoint=service.origin + "/v1/users/{user_id}/orders",
        input_schema={"user_id": "string", "product_id": "string", "quantity": "integer"},
        output_schema={"order_id": "string", "total_amount": {"type": "float", "description": "Tax included"}},
        output_filter=["order_id", "total_amount"],
    )
    response = admin.call_tool(tool, {"user_id": "a/b ü", "product_id": 7, "quantity": "3"}, explain=True).assert_ok()
    (request,) = service.calls
    return SimpleNamespace(tool=tool, request=request, response=response)


def test_arguments_are_sent_in_path_and_body(order_call):
    assert order_call.request.request_line == "POST /v1/users/a%2Fb%20%C3%BC/orders"
    assert json.loads(order_call.request.body) == {"product_id": "7", "quantity": 3}


def test_result_is_filtered_without_loss_of_precision(order_call):
    assert order_call.response.text.startswith('{"result":{"order_id":"o-1","total_amount":12345678901234567.890},')


def test_explain_returns_field_descriptions(order_call):
    assert order_call.response["fields"] == {"total_amount": "Tax included"}


def test_trace_context_is_propagated(order_call):
    assert order_call.response["trace_id"] in order_call.request.headers["traceparent"]


def test_relay_headers_and_api_key_are_not_sent(order_call):
    assert [name for name in order_call.request.headers if name.startswith(("Reach", "Authorization"))] == []


def test_call_is_attributed_to_the_tool_endpoint(order_call, shared_deployment):
    assert order_call.response["agent_id"] == f"tool:{order_call.tool}"
    assert shared_deployment.wait_for_call_log_entry(order_call.response)["capability"] == f"tool:{order_call.tool}"


def create_search_tool(admin, service):
    return admin.create_tool(
        method="put",
        endpoint=service.origin + "/find?v=2",
        body="form",
        headers={"Accept-Language": "de"},
        input_schema={"tags": ["string"], "ids": ["integer"], "where": "object", "ticket": "string", "note": "any"},
        parameters={
            "tags": "query",
            "ids": {"in": "query", "explode": False},
            "where": {"in": "query", "style": "deepObject"},
            "ticket": {"in": "header", "name": "X-Ticket"},
        },
    )


def test_arguments_are_sent_in_query_header_and_form(admin, new_service):
    service = new_service()
    admin.call_tool(create_search_tool(admin, service), SEARCH_ARGUMENTS).assert_ok()
    (request,) = service.calls
    assert unquote(request.request_line) == "PUT /find?v=2&tags=a&b&tags=c&ids=1,2&where[open]=true"
    assert request.headers["X-Ticket"] == "r 1"
    assert request.headers["Accept-Language"] == "de"
    assert parse_qsl(request.body.decode()) == [("note[a]", "+")]


def test_header_argument_with_line_break_is_not_sent(admin, new_service):
    service = new_service()
    response = admin.call_tool(create_search_tool(admin, service), SEARCH_ARGUMENTS | {"ticket": "a\r\nX-Admin: 1"})
    assert response.problem == (422, "invalid_payload")
    assert response["field"] == "arguments.ticket"
    assert service.calls == []


@pytest.mark.parametrize(
    ("options", "expected_result"),
    [
        ({"status": 204, "body": b""}, None),
        ({"body": b"007", "headers": {"Content-Type": "text/plain"}}, "007"),
        ({"body": "订单".encode("gbk"), "headers": {"Content-Type": "text/plain; charset=gbk"}}, "订单"),
        ({"body": b'\xef\xbb\xbf{"a": 1}'}, {"a": 1}),
        ({"body": b'{"a": 1}', "headers": {"Content-Type": "text/html"}}, {"a": 1}),
    ],
)
def test_response_body_is_converted_to_json(admin, new_service, options, expected_result):
    tool = admin.create_tool(endpoint=new_service(**options).origin)
    assert admin.call_tool(tool).assert_ok()["result"] == expected_result


def test_empty_response_skips_output_schema(admin, new_service):
    tool = admin.create_tool(endpoint=new_service(status=204, body=b"").origin, output_schema={"id": "string"})
    assert admin.call_tool(tool).assert_ok()["result"] is None


def test_4xx_is_a_rejection_without_retry_or_breaker_failure(admin, new_service):
    service = new_service(body=b'{"why": "no such product"}')
    tool = admin.create_tool(method="GET", endpoint=service.origin)
    for status in (422, 404, 401, 405, 422, 404):
        service.status = status
        response = admin.call_tool(tool)
        assert response.problem == (422, "rejected")
        assert response["upstream_status"] == status
        assert response["upstream_body"] == {"why": "no such product"}
    assert len(service.calls) == 6
    assert get_breaker_state(admin, tool) == "closed"


@pytest.mark.parametrize(
    ("status", "outcome", "delivered"),
    [(302, "misaddressed", "yes"), (429, "throttled", "yes"), (500, "error", "yes"), (502, "error", "unknown")],
)
def test_error_status_is_classified(admin, shared_deployment, new_service, status, outcome, delivered):
    response = admin.call_tool(admin.create_tool(endpoint=new_service(status=status).origin))
    assert response["delivered"] == delivered
    assert shared_deployment.wait_for_call_log_entry(response)["attempts"][0]["outcome"] == outcome


def test_output_schema_violation_is_invalid_result(admin, new_service):
    tool = admin.create_tool(endpoint=new_service(body=b'{"id": 1}').origin, output_schema={"id": "string"})
    response = admin.call_tool(tool)
    assert response.problem == (502, "invalid_result")
    assert "result.id" in response["detail"]


@pytest.mark.parametrize(
    ("output_schema", "location"),
    [
        ({"id": "any", "by": {"type": "object", "additionalProperties": {"type": "integer"}}}, "/properties/by"),
        ({"id": "string"}, "result.id"),
    ],
)
def test_violation_does_not_quote_filtered_fields(admin, new_service, output_schema, location):
    service = new_service(body=b'{"id": 1, "by": {"kim@example.org": "a"}}')
    tool = admin.create_tool(endpoint=service.origin, output_schema=output_schema, output_filter=["id"])
    response = admin.call_tool(tool)
    assert location in response["detail"]
    assert "kim" not in response.text
