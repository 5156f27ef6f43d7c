"""Invalid arguments raise before anything is sent."""

import pytest

from agent_reach import AccessDenied, AgentEndpoint, Client, Context, InvalidRequest


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr("agent_reach.transports.connection_pool.HttpConnection.acquire", None)
    return Client(key="key")


def build_circular_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("payload", "options", "expected_code"),
    [
        pytest.param(object(), {}, "invalid_request", id="not serializable"),
        pytest.param(build_circular_list(), {}, "invalid_request", id="circular"),
        pytest.param("a" * 2**24, {}, "too_large", id="too large"),
        pytest.param(1, {"idempotency_key": "a\nb"}, "invalid_request", id="newline in idempotency key"),
    ],
)
def test_invalid_call_is_not_delivered(client, payload, options, expected_code):
    with pytest.raises(InvalidRequest) as raised:
        client.reach("work", payload, **options)
    assert raised.value.code == expected_code
    assert raised.value.delivered == "no"


def test_api_key_with_a_newline_is_rejected():
    with pytest.raises(AccessDenied) as raised:
        Client(key="two\nlines")
    assert raised.value.code == "unauthenticated"
    assert raised.value.delivered == "no"


def test_relay_url_without_a_scheme_is_rejected():
    with pytest.raises(InvalidRequest, match="relay_url") as raised:
        Client("localhost:9000", "key")
    assert raised.value.code == "invalid_request"
    assert raised.value.delivered == "no"


@pytest.mark.parametrize(
    ("endpoint", "handler", "parameter"),
    [
        pytest.param(AgentEndpoint("a", ["b"], metadata={"a": object()}), None, "endpoint", id="not serializable"),
        pytest.param(AgentEndpoint("a"), len, "capabilities", id="no capabilities"),
        pytest.param(AgentEndpoint("a", "search"), len, "capabilities", id="string of capabilities"),
        pytest.param(AgentEndpoint("a", ["b"], supported_channels=["mq"]), None, "handler", id="mq without handler"),
        pytest.param(AgentEndpoint("a", ["b"]), "len", "handler", id="handler not callable"),
        pytest.param(AgentEndpoint("a", protocol="mcp"), len, "handler", id="handler for mcp"),
    ],
)
def test_register_names_the_invalid_parameter(client, endpoint, handler, parameter):
    with pytest.raises(InvalidRequest, match=f"^{parameter} "):
        client.register(endpoint, handler=handler)


def test_lambda_subscription_requires_a_name(client):
    with pytest.raises(InvalidRequest, match="name="):
        client.subscribe("topic")(lambda message: None)


def test_context_id_with_a_slash_is_rejected():
    with pytest.raises(InvalidRequest, match="a/b"):
        Context("a/b", key="key")
