import json
import re
import threading
from decimal import Decimal
from types import SimpleNamespace
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pytest
import spyne
import urllib3
from aiohttp import web
from spyne.protocol.soap import Soap11, Soap12
from spyne.server.wsgi import WsgiApplication

from tests.support.polling import run_concurrently, wait_until
from tests.support.tools import ANY_ARGUMENTS, get_breaker_state, get_definition_error

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ImportWarning")
with_both_versions = pytest.mark.parametrize("server", [Soap11, Soap12], indirect=True)

XSD_NAMESPACE = 'xmlns:xs="http://www.w3.org/2001/XMLSchema"'
IMPORTED_SCHEMA = f'<xs:schema {XSD_NAMESPACE} targetNamespace="more"/>'
MINIMAL_ARGUMENTS = {"order": {"id": 1}}
FAULT_MESSAGE = "Only 2 are left"
FULL_ORDER = {
    "id": 2**63 - 1,
    "note": "<茶> & </note>",
    "price": Decimal("12345678901234567890.12"),
    "is_paid": False,
    "due": "2024-02-29T10:00:00+08:00",
    "seal": "AP8=",
    "tags": ["a", "b"],
}


class Order(spyne.ComplexModel):
    __namespace__ = "shop"
    id = spyne.Long(min_occurs=1, nillable=False)
    note = spyne.Unicode
    price = spyne.Decimal
    is_paid = spyne.Boolean
    due = spyne.DateTime
    seal = spyne.ByteArray
    tags = spyne.Unicode(max_occurs="unbounded")


class SilentRequestHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def server(request):
    """A SOAP server whose operation `place` echoes the order, unless its `note` is a fault code."""

    class Orders(spyne.ServiceBase):
        @spyne.rpc(Order, _returns=Order, _operation_name="place")
        def place_order(context, order):
            if order.note in ("Client.Stock", "Server"):
                raise spyne.Fault(order.note, FAULT_MESSAGE, detail={"left": "2"})
            return order

    protocol, requests = getattr(request, "param", Soap11), []
    application = WsgiApplication(spyne.Application([Orders], "shop", in_protocol=protocol(), out_protocol=protocol()))

    def record_request(environ, start_response):
        requests.append(environ)
        return application(environ, start_response)

    with make_server("127.0.0.1", 0, record_request, handler_class=SilentRequestHandler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.005], daemon=True).start()
        url = f"http://127.0.0.1:{http_server.server_port}/"
        wsdl = re.sub(r"<\?xml.*?\?>", "", urllib3.request("GET", url + "?wsdl").data.decode())
        requests.clear()
        yield SimpleNamespace(url=url, wsdl=wsdl, requests=requests)
        http_server.shutdown()


def create_soap_tool(admin, endpoint, **values):
    return admin.create_tool(
        protocol="soap", endpoint=endpoint, operation="place", input_schema=ANY_ARGUMENTS, **values
    )


def list_request_methods(server):
    return [request["REQUEST_METHOD"] for request in server.requests]


def add_schema_import(wsdl, url):
    schema = f'<xs:schema {XSD_NAMESPACE}><xs:import namespace="more" schemaLocation="{url}"/></xs:schema>'
    return wsdl.replace("</wsdl:types>", schema + "</wsdl:types>")


@with_both_versions
def test_values_round_trip_without_loss(admin, server):
    order = FULL_ORDER | {"price": str(FULL_ORDER["price"])}
    response = admin.call_tool(create_soap_tool(admin, server.url), {"order": order}).assert_ok()
    assert json.loads(response.data, parse_float=Decimal)["result"] == FULL_ORDER


@with_both_versions
def test_credential_is_sent_for_wsdl_and_call(admin, server):
    tool = create_soap_tool(admin, server.url, auth=admin.create_credential(type="bearer", secret="the-token"))
    admin.call_tool(tool, MINIMAL_ARGUMENTS).assert_ok()
    assert [request["HTTP_AUTHORIZATION"] for request in server.requests] == ["Bearer the-token"] * 2


@with_both_versions
def test_client_fault_is_a_rejection_without_retry_or_breaker_failure(admin, server):
    tool = create_soap_tool(admin, server.url)
    for _ in range(6):
        response = admin.call_tool(tool, {"order": {"id": 1, "note": "Client.Stock"}})
        assert response.problem == (422, "rejected")
        assert response["upstream_status"] == 500
        assert response["upstream_body"]["message"] == FAULT_MESSAGE
        assert response["upstream_body"]["detail"] == {"left": "2"}
    assert list_request_methods(server).count("POST") == 6
    assert get_breaker_state(admin, tool) == "closed"


@with_both_versions
def test_server_fault_is_a_failure_without_details(admin, server):
    response = admin.call_tool(create_soap_tool(admin, server.url), {"order": {"id": 1, "note": "Server"}})
    assert response.problem == (502, "upstream_error")
    assert response["delivered"] == "yes"
    assert FAULT_MESSAGE not in response.text


@pytest.mark.parametrize("idempotent", [False, True])
def test_arguments_that_do_not_match_the_wsdl_are_not_sent(admin, server, idempotent):
    tool = create_soap_tool(admin, server.url, idempotent=idempotent)
    for arguments, cause in [
        ({"order": {"id": "seven"}}, 'arguments.order.id: expected an xsd:long, got the string "seven"'),
        ({"order": {"id": 2**63}}, "xsd:long"),
        ({"order": {"id": 1, "is_paid": "no"}}, "xsd:boolean"),
        ({"order": {"id": 1, "due": "tomorrow"}}, "xsd:dateTime"),
        ({"order": {"id": 1, "note": ["a"]}}, "xsd:string"),
        ({"order": {"id": 1, "note": "\x01"}}, "XML compatible"),
        ({"order": {"note": "a"}}, "Missing element id"),
        ({"_soapheaders": {"a": 1}}, "unknown field"),
    ]:
        response = admin.call_tool(tool, arguments)
        assert response.problem == (422, "rejected")
        assert response["delivered"] == "no"
        assert cause in response["detail"]
    assert list_request_methods(server) == ["GET"]
    assert get_breaker_state(admin, tool) == "closed"


def test_mismatched_argument_is_not_logged(admin, shared_deployment, server):
    response = admin.call_tool(create_soap_tool(admin, server.url), {"_soapheaders": {"a": 1}})
    assert "_soapheaders" in response["detail"]
    assert "_soapheaders" not in str(shared_deployment.wait_for_call_log_entry(response))


def test_address_in_inline_wsdl_is_ignored(admin, server, new_service):
    other_service = new_service()
    wsdl = "\ufeff<?xml version='1.0' encoding='UTF-8'?>" + server.wsdl.replace(server.url, other_service.origin)
    admin.call_tool(create_soap_tool(admin, server.url, wsdl=wsdl), MINIMAL_ARGUMENTS).assert_ok()
    assert other_service.calls == []


def test_wsdl_host_on_another_origin_gets_no_credential_or_call(admin, server, new_service):
    wsdl_host, auth = new_service(), admin.create_credential(type="bearer", secret="the-token")
    wsdl_host.body = server.wsdl.replace(server.url, wsdl_host.origin).encode()
    tool = create_soap_tool(admin, server.url, wsdl=wsdl_host.origin + "/shop.wsdl", auth=auth)
    admin.call_tool(tool, MINIMAL_ARGUMENTS).assert_ok()
    (request,) = wsdl_host.calls
    assert request.request_line == "GET /shop.wsdl"
    assert "Authorization" not in request.headers


def test_concurrent_calls_share_one_wsdl_request(admin, server, new_service):
    wsdl_host = new_service(body=server.wsdl.encode(), delay=0.05)
    tool = create_soap_tool(admin, server.url, wsdl=wsdl_host.origin)
    responses = run_concurrently(4, lambda _: admin.call_tool(tool, MINIMAL_ARGUMENTS))
    assert {response.status for response in responses} == {200}
    assert len(wsdl_host.calls) == 1


def test_failed_wsdl_request_is_not_cached(admin, server, new_service):
    wsdl_host = new_service(status=503, body=server.wsdl.encode())
    policy = {"max_attempts": 1, "circuit_breaker": {"open_state_seconds": 0.01}}
    tool = create_soap_tool(admin, server.url, wsdl=wsdl_host.origin, policy=policy)
    assert admin.call_tool(tool, MINIMAL_ARGUMENTS)["delivered"] == "no"
    wsdl_host.status = 200
    wait_until(lambda: admin.call_tool(tool, MINIMAL_ARGUMENTS).status == 200)
    assert len(wsdl_host.calls) == 2


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("schema", "imports"), ("file", "imports"), ("wsdl", "imports"), ("dtd", "DTD"), ("entity", "DTD")],
)
def test_external_reference_in_wsdl_is_not_fetched(admin, server, new_service, tmp_path, reference, cause):
    other_service, schema_path = new_service(), tmp_path / "more.xsd"
    schema_path.write_text(IMPORTED_SCHEMA)
    wsdl_import = f'<wsdl:import namespace="a" location="{other_service.origin}"/>'
    wsdl = {
        "schema": add_schema_import(server.wsdl, other_service.origin),
        "file": add_schema_import(server.wsdl, schema_path.as_uri()),
        "wsdl": server.wsdl.replace("<wsdl:types>", f"{wsdl_import}<wsdl:types>"),
        "dtd": f'<!DOCTYPE a SYSTEM "{other_service.origin}">{server.wsdl}',
        "entity": f'<!DOCTYPE a [<!ENTITY % e SYSTEM "{other_service.origin}"> %e;]>{server.wsdl}',
    }[reference]
    assert cause in get_definition_error(protocol="soap", operation="place", wsdl=wsdl).message
    assert cause in admin.call_tool(create_soap_tool(admin, new_service(body=wsdl.encode()).origin))["detail"]
    assert other_service.calls == []


def test_external_entity_in_response_is_not_fetched(admin, server, new_service):
    other_service = new_service()
    service = new_service(body=f'<!DOCTYPE a [<!ENTITY e SYSTEM "{other_service.origin}">]><a>&e;</a>'.encode())
    assert admin.call_tool(create_soap_tool(admin, service.origin, wsdl=server.wsdl)).problem == (502, "invalid_result")
    assert other_service.calls == []


def test_wsdl_may_import_from_the_endpoint_origin(admin, server, new_service):
    async def serve_documents(request):
        if request.method == "POST":
            return web.Response(status=202)
        is_import = request.path == "/more.xsd"
        return web.Response(text=IMPORTED_SCHEMA if is_import else add_schema_import(server.wsdl, "more.xsd"))

    service = new_service(handler=serve_documents)
    assert admin.call_tool(create_soap_tool(admin, service.origin + "/orders")).assert_ok()["result"] is None
    assert [call.request_line for call in service.calls] == ["GET /orders?wsdl", "GET /more.xsd", "POST /orders"]


def test_value_of_wrong_xsd_type_is_invalid_result_and_not_logged(admin, server, new_service):
    result = "<place_orderResult><id>{}</id></place_orderResult>"
    body = f'<place_orderResponse xmlns="shop">{result}</place_orderResponse>'
    envelope = f'<e:Envelope xmlns:e="http://schemas.xmlsoap.org/soap/envelope/"><e:Body>{body}</e:Body></e:Envelope>'
    service = new_service(body=envelope.format(7).encode())
    tool = create_soap_tool(admin, service.origin, wsdl=server.wsdl)
    assert admin.call_tool(tool).assert_ok()["result"]["id"] == 7
    service.body = envelope.format("private-value").encode()
    assert admin.call_tool(tool).problem == (502, "invalid_result")
    assert "private-value" not in admin.output


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("operation", "plaice", "The operations are: place"),
        ("port", "other", "not found in the WSDL"),
        ("wsdl", "<a>", "cannot be parsed"),
        ("wsdl", "shop.wsdl", "http:// or https://"),
    ],
)
def test_invalid_definition_reports_its_cause(server, field, value, cause):
    error = get_definition_error(**{"protocol": "soap", "operation": "place", "wsdl": server.wsdl, field: value})
    assert error.field == field
    assert cause in error.message
