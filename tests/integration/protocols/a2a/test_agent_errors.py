"""How an agent's errors reach an A2A caller and the circuit breaker."""

import pytest

from tests.support.protocols import a2a
from tests.support.protocols.a2a import get_error_metadata, send_message
from tests.support.stubs.stub_agent import abort_connection


def respond_with_error(code, status=200, **fields):
    async def handle_request(request):
        return a2a.build_error_response(code, status, **fields)

    return handle_request


@pytest.mark.parametrize(("idempotent", "expected_counts"), [(False, [0, 1]), (True, [1, 1])])
def test_possibly_delivered_message_is_resent_only_if_idempotent(admin, new_a2a_agent, idempotent, expected_counts):
    capability = admin.create_capability(idempotent=idempotent, policy={"max_attempts": 2})
    agents = [new_a2a_agent(capability, abort_connection) for _ in range(2)]
    response = send_message(admin, capability)
    assert response["error"]["code"] == -32603
    assert get_error_metadata(response)["delivered"] == "unknown"
    assert sorted(len(agent.requests) for agent in agents) == expected_counts


def test_caller_errors_are_forwarded_and_leave_the_breaker_closed(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    for code, status in [(-32005, 200), (-32602, 400), (-32001, 404), (17, 200)]:
        agent.handler = respond_with_error(code, status, message="No", data={"why": 1})
        for client in [caller, admin] * 3:
            assert send_message(client, capability)["error"] == {"code": code, "message": "No", "data": {"why": 1}}
    assert admin.get_endpoint(agent)["breaker"] == "closed"


def test_text_of_an_internal_error_is_withheld(caller, capability, new_a2a_agent):
    new_a2a_agent(capability, respond_with_error(-32603, message="password=hunter2"))
    response = send_message(caller, capability)
    assert get_error_metadata(response)["code"] == "upstream_error"
    assert "hunter2" not in response.text


def test_open_breaker_refuses_messages_but_not_task_requests(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    task = a2a.create_task(caller, capability)
    agent.handler = respond_with_error(-32603, message="password=hunter2")
    for client in [caller, admin] * 3:
        assert "hunter2" not in send_message(client, capability).text
    admin.wait_for_endpoint(agent, breaker="open")
    agent.handler = None
    assert a2a.get_task(caller, capability, task["id"])["result"] == task
    assert get_error_metadata(send_message(caller, capability))["code"] == "no_endpoint"


@pytest.mark.parametrize(
    "result",
    [{"task": {"id": "x" * 256, "status": {}}}, {"task": {"id": "a\0", "status": {}}}, {}, [], None],
    ids=["long id", "NUL in id", "empty object", "array", "null"],
)
def test_malformed_result_is_an_invalid_agent_response(caller, capability, new_a2a_agent, result):
    new_a2a_agent(capability, a2a.respond_with_result(result))
    assert send_message(caller, capability)["error"]["code"] == -32006
