"""A function that the client library serves, called as a tool through the client library."""

import asyncio

import pytest

import agent_reach
from tests.support.stubs.handlers import register_handler


@pytest.fixture
def tool(admin, capability):
    return admin.create_tool(
        protocol="capability",
        endpoint=capability,
        input_schema={"text": "string"},
        output_schema={"echo": {"type": "string", "description": "The text"}},
    )


@pytest.fixture
def client(admin, tool):
    """A client that is granted the tool, but not its capability."""
    return agent_reach.Client(
        admin.url, admin.create_api_key(tools=[tool]).api_key, channels=["http"], timeout_ms=10_000
    )


@pytest.fixture
def provider(admin, capability):
    def echo_text(payload):
        if payload["text"] == "reject":
            raise agent_reach.Reject({"why": "not this one"})
        if payload["text"] == "fail":
            raise KeyError("text")
        return {"echo": payload["text"]}

    with register_handler(admin, capability, echo_text):
        yield


def test_capability_without_endpoint_raises_no_provider(client, tool, capability):
    with pytest.raises(agent_reach.NoProvider, match=capability):
        client.call_tool(tool, {"text": "a"})


def test_arguments_are_coerced_for_the_handler(client, tool, provider):
    assert client.call_tool(tool, {"text": 1}) == {"echo": "1"}


def test_async_call_accepts_json_text(client, tool, provider):
    assert asyncio.run(client.acall_tool(tool, '{"text": "1"}')) == {"echo": "1"}


def test_explain_returns_result_and_fields(client, tool, provider):
    response = client.call_tool(tool, {"text": "a"}, explain=True)
    assert response == {"result": {"echo": "a"}, "fields": {"echo": "The text"}}


@pytest.mark.parametrize(
    ("text", "error_class"),
    [("reject", agent_reach.Rejected), ("fail", agent_reach.AgentFailed), ([], agent_reach.InvalidRequest)],
)
def test_failure_raises_its_error_class(client, tool, provider, text, error_class):
    with pytest.raises(error_class):
        client.call_tool(tool, {"text": text})
