"""`python -m benchmarks.stubs.soap_grpc_services SOAP_PORT GRPC_PORT`: services that sleep for `ms`, then return `rows`
rows.
"""

import asyncio
import re
import sys
from functools import cache
from typing import Any

import grpc
from aiohttp import web
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection

ROW_TEXT = "a line of an order, " * 4
WSDL = """<definitions xmlns="http://schemas.xmlsoap.org/wsdl/" xmlns:soap="http://schemas.xmlsoap.org/wsdl/soap/"
    xmlns:xs="http://www.w3.org/2001/XMLSchema" xmlns:s="shop" targetNamespace="shop">
  <types><xs:schema targetNamespace="shop">
    <xs:element name="ask"><xs:complexType><xs:sequence>
      <xs:element name="ms" type="xs:int"/><xs:element name="rows" type="xs:int"/>
    </xs:sequence></xs:complexType></xs:element>
    <xs:element name="answer"><xs:complexType><xs:sequence>
      <xs:element name="row" maxOccurs="unbounded"><xs:complexType><xs:sequence>
        <xs:element name="id" type="xs:int"/><xs:element name="text" type="xs:string"/>
      </xs:sequence></xs:complexType></xs:element>
    </xs:sequence></xs:complexType></xs:element>
  </xs:schema></types>
  <message name="in"><part name="body" element="s:ask"/></message>
  <message name="out"><part name="body" element="s:answer"/></message>
  <portType name="Rows"><operation name="ask"><input message="s:in"/><output message="s:out"/></operation></portType>
  <binding name="Rows" type="s:Rows"><soap:binding style="document" transport="http://schemas.xmlsoap.org/soap/http"/>
    <operation name="ask"><soap:operation soapAction="ask"/>
      <input><soap:body use="literal"/></input><output><soap:body use="literal"/></output>
    </operation>
  </binding>
  <service name="Rows"><port name="Rows" binding="s:Rows"><soap:address location="http://127.0.0.1/"/></port></service>
</definitions>"""


def _build_message_descriptor(name: str, *fields: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "field": [{"number": field_number, **field} for field_number, field in enumerate(fields, 1)]}


_ROWS_FIELD = {"name": "rows", "type": "TYPE_MESSAGE", "type_name": ".shop.Row", "label": "LABEL_REPEATED"}
FILE_DESCRIPTOR = descriptor_pb2.FileDescriptorProto(
    name="shop.proto",
    package="shop",
    syntax="proto3",
    message_type=[
        _build_message_descriptor("Ask", {"name": "ms", "type": "TYPE_INT32"}, {"name": "rows", "type": "TYPE_INT32"}),
        _build_message_descriptor("Row", {"name": "id", "type": "TYPE_INT32"}, {"name": "text", "type": "TYPE_STRING"}),
        _build_message_descriptor("Answer", _ROWS_FIELD),
    ],
    service=[{"name": "Rows", "method": [{"name": "Get", "input_type": ".shop.Ask", "output_type": ".shop.Answer"}]}],
)
descriptor_pool.Default().Add(FILE_DESCRIPTOR)
RowsRequest, RowsResponse = (
    message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(name))
    for name in ("shop.Ask", "shop.Answer")
)


@cache
def _build_soap_response(row_count: int) -> str:
    body = "".join(f"<row><id>{index}</id><text>{ROW_TEXT}</text></row>" for index in range(row_count))
    namespaces = 'xmlns:e="http://schemas.xmlsoap.org/soap/envelope/" xmlns:s="shop"'
    return f"<e:Envelope {namespaces}><e:Body><s:answer>{body}</s:answer></e:Body></e:Envelope>"


@cache
def _build_grpc_response(row_count: int) -> bytes:
    return bytes(RowsResponse(rows=[{"id": index, "text": ROW_TEXT} for index in range(row_count)]).SerializeToString())


async def handle_soap_request(request: web.Request) -> web.Response:
    if request.method == "GET":
        return web.Response(text=WSDL, content_type="text/xml")
    delay_ms, row_count = map(int, re.findall(r">(\d+)<", await request.text()))
    await asyncio.sleep(delay_ms / 1000)
    return web.Response(text=_build_soap_response(row_count), content_type="text/xml")


async def handle_grpc_request(request: Any, _: Any) -> bytes:
    await asyncio.sleep(request.ms / 1000)
    return _build_grpc_response(request.rows)


async def run_servers(soap_port: int, grpc_port: int) -> None:
    server = grpc.aio.server()
    methods = {"Get": grpc.unary_unary_rpc_method_handler(handle_grpc_request, RowsRequest.FromString)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Rows", methods)])
    reflection.enable_server_reflection(["shop.Rows"], server)
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await server.start()
    application = web.Application()
    application.router.add_route("*", "/", handle_soap_request)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", soap_port).start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(run_servers(*map(int, sys.argv[1:])))
