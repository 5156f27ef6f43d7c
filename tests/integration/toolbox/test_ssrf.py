"""Every adapter applies the SSRF check. The denied address is a loopback socket that the test opens."""

import select
import socket

import pytest

OAUTH_FIELDS = {"type": "oauth2", "client_id": "me", "secret": "the secret"}

with_each_protocol = pytest.mark.parametrize(
    ("endpoint", "values"),
    [
        ("http://{}/", {"protocol": "http"}),
        ("postgresql://{}/shop", {"protocol": "sql", "statement": "SELECT 1"}),
        ("http://{}/", {"protocol": "graphql", "operation": "{ a }"}),
        ("http://{}/", {"protocol": "soap", "operation": "place"}),
        ("grpc://{}", {"protocol": "grpc", "method": "shop.Orders/Place"}),
        ("http://{}/mcp", {"protocol": "mcp"}),
    ],
    ids=["http", "sql", "graphql", "soap", "grpc", "mcp"],
)


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config="deny_networks: [127.0.0.0/8, '::1']")


@pytest.fixture
def port():
    """A listening port. The test fails if anything connects to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        assert select.select([listener], [], [], 0)[0] == []


@with_each_protocol
def test_denied_address_is_rejected_in_a_definition(relay, port, endpoint, values):
    response = relay.post("/api/tools", name="t", endpoint=endpoint.format(f"127.0.0.1:{port}"), **values)
    assert response["field"] == "endpoint"
    assert "denied network" in response["detail"]


@with_each_protocol
def test_denied_address_is_rejected_after_dns_resolution(relay, port, endpoint, values):
    response = relay.call_tool(relay.create_tool(endpoint=endpoint.format(f"localhost:{port}"), **values))
    assert response["delivered"] == "no"
    assert "denied network" in response["detail"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_mcp_server_at_denied_address_cannot_register(relay, port, host):
    response = relay.post("/api/register", agent_id="a", protocol="mcp", url=f"http://{host}:{port}/mcp")
    assert response["field"] == "url"
    assert "denied network" in response["detail"]


def test_denied_wsdl_url_is_rejected_in_a_definition(relay, port):
    values = {"protocol": "soap", "endpoint": f"http://localhost:{port}/", "operation": "place"}
    response = relay.post("/api/tools", name="t", wsdl=f"http://127.0.0.1:{port}/shop.wsdl", **values)
    assert response["field"] == "wsdl"
    assert "denied network" in response["detail"]


def test_denied_token_url_is_rejected_in_a_credential(relay, port):
    response = relay.request("PUT", "/api/credentials/c", OAUTH_FIELDS | {"token_url": f"http://127.0.0.1:{port}/"})
    assert response["field"] == "token_url"
    assert "denied network" in response["detail"]


def test_denied_token_url_is_rejected_after_dns_resolution(relay, port):
    auth = relay.create_credential(token_url=f"http://localhost:{port}/token", **OAUTH_FIELDS)
    response = relay.call_tool(relay.create_tool(endpoint=f"http://localhost:{port}/", auth=auth))
    assert response["delivered"] == "no"
    assert "OAuth token" in response["detail"]
    assert "denied network" in response["detail"]
