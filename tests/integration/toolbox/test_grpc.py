import os
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_tools import protoc

from tests.support.certificates import create_self_signed_certificate
from tests.support.polling import run_concurrently, wait_until
from tests.support.ports import reserve_port
from tests.support.tools import ANY_ARGUMENTS, get_breaker_state, get_definition_error

MONEY_PROTO = 'syntax = "proto3"; package shop; message Money { int32 cents = 1; }'
ORDERS_PROTO = """
    syntax = "proto3";
    package shop;
    import "money.proto";
    import "google/protobuf/timestamp.proto";
    message Order {
        int64 order_id = 1; string note = 2; bytes seal = 3; bool is_paid = 4; repeated string tags = 5;
        Money price = 6; google.protobuf.Timestamp due = 7;
    }
    service Orders { rpc Place(Order) returns (Order); rpc Watch(Order) returns (stream Order); }
"""
GRPC_TOOL = {"protocol": "grpc", "endpoint": "grpc://127.0.0.1:1", "method": "shop.Orders/Place"}
ERROR_DETAILS = "Only 2 are left"


class OrderServer:
    """Its Place method echoes the order, unless `note` is "hang" or the name of a status code."""

    def __init__(self, descriptor_set, reflection_version="v1", port=0, tls_credentials=None):
        self.calls, self.reflection_count = [], 0
        self._pool = descriptor_pool.DescriptorPool()
        for file in descriptor_set.file:
            self._pool.Add(file)
        self._order_class = message_factory.GetMessageClass(self._pool.FindMessageTypeByName("shop.Order"))
        reflection_handler = grpc.stream_stream_rpc_method_handler(
            self._handle_reflection,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        methods_by_service = {
            "shop.Orders": {"Place": grpc.unary_unary_rpc_method_handler(self._handle_place)},
            f"grpc.reflection.{reflection_version}.ServerReflection": {"ServerReflectionInfo": reflection_handler},
        }
        handlers = [grpc.method_handlers_generic_handler(*service) for service in methods_by_service.items()]
        self._server = grpc.server(ThreadPoolExecutor(8), handlers)
        if tls_credentials:
            self.port = self._server.add_secure_port(f"127.0.0.1:{port}", tls_credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    def _handle_place(self, request, context):
        self.calls.append(dict(context.invocation_metadata(), timeout=context.time_remaining(), context=context))
        note = self._order_class.FromString(request).note
        if note in grpc.StatusCode.__members__:
            context.abort(grpc.StatusCode[note], ERROR_DETAILS)
        if note == "hang":
            wait_until(lambda: not context.is_active())
        return request

    def _handle_reflection(self, requests, context):
        self.reflection_count += 1
        time.sleep(0.02)  # concurrent first calls arrive during this request
        return reflection.ReflectionServicer(["shop.Orders"], self._pool).ServerReflectionInfo(requests, context)


@pytest.fixture(scope="module")
def descriptor_set(tmp_path_factory):
    directory = tmp_path_factory.mktemp("protos")
    (directory / "money.proto").write_text(MONEY_PROTO)
    (directory / "orders.proto").write_text(ORDERS_PROTO)
    options = [f"-I{directory}", f"-I{files('grpc_tools') / '_proto'}", f"--descriptor_set_out={directory}/set"]
    assert protoc.main(["protoc", *options, "--include_imports", "orders.proto"]) == 0
    return descriptor_pb2.FileDescriptorSet.FromString((directory / "set").read_bytes())


@pytest.fixture
def new_server(descriptor_set):
    servers = []

    def start_server(**options):
        servers.append(OrderServer(descriptor_set, **options))
        return servers[-1]

    yield start_server
    for server in servers:
        server.stop()


@pytest.fixture
def server(new_server):
    return new_server()


def create_grpc_tool(admin, port, scheme="grpc", **values):
    endpoint = f"{scheme}://127.0.0.1:{port}"
    return admin.create_tool(**GRPC_TOOL | {"endpoint": endpoint, "input_schema": ANY_ARGUMENTS} | values)


def encode_descriptor_set(file_descriptors):
    return b64encode(descriptor_pb2.FileDescriptorSet(file=file_descriptors).SerializeToString()).decode()


def has_client_socket(port):
    """Return whether a socket to `port` is in the state ESTABLISHED or CLOSE_WAIT."""
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return any(remote.endswith(f":{port:04X}") and state in ("01", "08") for _, _, remote, state, *_ in rows)


@pytest.mark.parametrize(("reflection_version", "reflection_count"), [("v1", 1), ("v1alpha", 1), ("none", 0)])
def test_concurrent_calls_return_protobuf_json(admin, new_server, descriptor_set, reflection_version, reflection_count):
    server = new_server(reflection_version=reflection_version)
    encoded_set = None if reflection_count else encode_descriptor_set(descriptor_set.file)
    tool = create_grpc_tool(admin, server.port, descriptor_set=encoded_set)
    order = {"order_id": 2**63 - 1, "seal": "AP8=", "price": {}, "due": "2024-02-29T10:00:00.000000001Z"}
    defaults = {"note": "", "is_paid": False, "tags": [], "price": {"cents": 0}}
    for response in run_concurrently(6, lambda _: admin.call_tool(tool, order)):
        assert response.assert_ok()["result"] == order | defaults | {"order_id": str(2**63 - 1)}
    assert server.reflection_count == reflection_count


def test_credential_trace_and_deadline_are_propagated(admin, server):
    tool = create_grpc_tool(admin, server.port, auth=admin.create_credential(type="api_key", secret="the-key"))
    response = admin.call_tool(tool, timeout_ms=30_000).assert_ok()
    (call,) = server.calls
    assert call["x-api-key"] == "the-key"
    assert response["trace_id"] in call["traceparent"]
    assert 0 < call["timeout"] < 31


def test_unauthenticated_status_refreshes_oauth_token_once(admin, server, new_service):
    issuer = new_service(body=b'{"access_token": "the-token"}')
    auth = admin.create_credential(type="oauth2", token_url=issuer.url, client_id="me", secret="the secret")
    response = admin.call_tool(create_grpc_tool(admin, server.port, auth=auth), {"note": "UNAUTHENTICATED"})
    assert response.problem == (422, "rejected")
    assert len(issuer.calls) == 2
    assert len(server.calls) == 2


def test_deadline_cancels_the_rpc(admin, server):
    tool = create_grpc_tool(admin, server.port, policy={"circuit_breaker": {"consecutive_failures": 100}})

    def time_out_one_call():
        assert admin.call_tool(tool, {"note": "hang"}, timeout_ms=300).problem == (504, "timeout")
        return server.calls

    wait_until(time_out_one_call)  # on a loaded machine, the deadline can precede the request
    wait_until(lambda: not server.calls[0]["context"].is_active())


def test_client_error_status_is_a_rejection_without_retry_or_breaker_failure(admin, server):
    tool = create_grpc_tool(admin, server.port, idempotent=True)
    for code in ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "PERMISSION_DENIED", "UNAUTHENTICATED"):
        response = admin.call_tool(tool, {"note": code})
        assert response.problem == (422, "rejected")
        assert response["upstream_body"] == {"code": code, "message": ERROR_DETAILS}
    assert len(server.calls) == 5
    assert get_breaker_state(admin, tool) == "closed"


@pytest.mark.parametrize(
    ("code", "outcome", "delivered"),
    [("INTERNAL", "error", "yes"), ("UNAVAILABLE", "error", "unknown"), ("RESOURCE_EXHAUSTED", "throttled", "yes")],
)
def test_server_error_status_is_a_failure_without_details(admin, shared_deployment, server, code, outcome, delivered):
    response = admin.call_tool(create_grpc_tool(admin, server.port), {"note": code})
    assert response.status == 502
    assert response["delivered"] == delivered
    assert ERROR_DETAILS not in response.text
    assert len(server.calls) == 1
    assert shared_deployment.wait_for_call_log_entry(response)["attempts"][0]["outcome"] == outcome


@pytest.mark.parametrize(
    ("name", "value"), [("colour", 1), ("order_id", 1.5), ("order_id", 2**63), ("is_paid", "no"), ("due", "soon")]
)
def test_argument_that_does_not_match_the_message_is_not_sent(admin, server, name, value):
    response = admin.call_tool(create_grpc_tool(admin, server.port), {name: value})
    assert response.problem == (422, "rejected")
    assert response["delivered"] == "no"
    assert name in response["detail"]
    assert server.calls == []


def test_tool_reconnects_after_each_outage(admin, new_server):
    port = reserve_port()
    policy = {"max_attempts": 1, "circuit_breaker": {"consecutive_failures": 100}}
    tool = create_grpc_tool(admin, port, policy=policy)
    for _ in range(2):
        response = admin.call_tool(tool)
        assert response.problem == (503, "no_endpoint")
        assert response["delivered"] == "no"
        server = new_server(port=port)
        wait_until(lambda: admin.call_tool(tool).status == 200)
        server.stop()
        wait_until(lambda: not has_client_socket(port))


@pytest.mark.parametrize(
    ("reflection_version", "method", "cause"),
    [
        ("none", "shop.Orders/Place", "set descriptor_set"),
        ("v1", "shop.Carts/Place", "did not find shop.Carts"),
        ("v1", "shop.Orders/Watch", "must be unary"),
    ],
)
def test_reflection_failure_reports_its_cause(admin, new_server, reflection_version, method, cause):
    tool = create_grpc_tool(admin, new_server(reflection_version=reflection_version).port, method=method)
    assert cause in admin.call_tool(tool)["detail"]


@pytest.fixture
def certificate_path(tmp_path):
    return create_self_signed_certificate(tmp_path)[1]


@pytest.fixture
def tls_server(new_server, certificate_path):
    pem = certificate_path.read_bytes()
    return new_server(tls_credentials=grpc.ssl_server_credentials([(pem, pem)]))


def test_untrusted_certificate_is_not_delivered(admin, tls_server):
    assert admin.call_tool(create_grpc_tool(admin, tls_server.port, "grpcs"))["delivered"] == "no"


def test_ssl_cert_file_is_trusted(admin, tls_server, certificate_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", os.fspath(certificate_path))
    admin.call_tool(create_grpc_tool(admin, tls_server.port, "grpcs")).assert_ok()


def test_proxy_variable_is_ignored(admin, server, new_service, monkeypatch):
    proxy = new_service()
    monkeypatch.setenv("grpc_proxy", proxy.origin)
    monkeypatch.setenv("no_grpc_proxy", "")
    admin.call_tool(create_grpc_tool(admin, server.port)).assert_ok()
    assert proxy.calls == []


def test_open_channel_does_not_bypass_new_deny_list(deployment, server, deny_loopback):
    relay = deployment.start_relay()
    tool = create_grpc_tool(relay, server.port)
    relay.call_tool(tool).assert_ok()
    deny_loopback()
    assert "denied network" in relay.call_tool(tool)["detail"]
    assert len(server.calls) == 1


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("endpoint", "http://127.0.0.1:1", "grpc://"),
        ("endpoint", "grpc://127.0.0.1:1/path", "only a host and a port"),
        ("method", "Place", "package.Service/Method"),
        ("descriptor_set", "not a set", "base64"),
    ],
)
def test_invalid_definition_reports_its_cause(field, value, cause):
    error = get_definition_error(**GRPC_TOOL | {field: value})
    assert error.field == field
    assert cause in error.message


def test_incomplete_descriptor_set_reports_the_missing_file(descriptor_set):
    error = get_definition_error(**GRPC_TOOL, descriptor_set=encode_descriptor_set(descriptor_set.file[-1:]))
    assert error.field == "descriptor_set"
    assert "money.proto" in error.message


def test_unknown_method_lists_the_known_methods(descriptor_set):
    values = {"descriptor_set": encode_descriptor_set(descriptor_set.file), "method": "shop.Orders/Buy"}
    error = get_definition_error(**GRPC_TOOL | values)
    assert error.field == "method"
    assert "shop.Orders/Place" in error.message
