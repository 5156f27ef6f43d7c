"""Builds and parses the envelopes of one WSDL operation with zeep. Everything here blocks."""

from collections.abc import Callable
from io import BytesIO
from types import SimpleNamespace
from typing import Any

import zeep
from lxml import etree
from msgspec import Raw
from zeep.exceptions import DTDForbidden, EntitiesForbidden, Fault
from zeep.exceptions import ValidationError as ZeepValidationError
from zeep.wsdl import Document
from zeep.wsdl.attachments import MessagePack
from zeep.wsdl.bindings.soap import SoapBinding

from agent_reach.dispatch.outcome import Outcome
from reach_common.errors import ValidationError
from routing.transports.agent_protocol import MAX_ERROR_BYTES
from toolbox.adapters import http_client
from toolbox.adapters.base import ArgumentMismatch, UpstreamError, UpstreamRejection
from toolbox.adapters.soap import codec
from toolbox.adapters.soap.spec import SoapSpec
from toolbox.error_messages import format_names
from toolbox.json_codec import encode_result


class SoapOperation:
    def __init__(self, spec: SoapSpec, document: bytes, url: str | None, load_import: Callable[[str], bytes]) -> None:
        """Parse the WSDL `document`, or raise `ValidationError`.

        zeep loads every imported URL or file through `load_import`.
        """
        transport: Any = SimpleNamespace(load=load_import)
        settings = zeep.Settings(forbid_dtd=True, force_https=False)
        try:
            wsdl = Document(BytesIO(document), transport, url, settings)
        except (ValidationError, UpstreamError):
            raise
        except (DTDForbidden, EntitiesForbidden):
            raise ValidationError("wsdl", "has a DTD, which is not allowed.") from None
        except Exception as error:  # zeep raises arbitrary exception types for a malformed document
            raise ValidationError("wsdl", f"cannot be parsed: {str(error)[:200]}.") from None
        ports = {name: port.binding for service in wsdl.services.values() for name, port in service.ports.items()}
        if spec.port and spec.port not in ports:
            raise ValidationError("port", f"was not found in the WSDL. The ports are: {format_names(list(ports))}.")
        candidate_bindings = [ports[spec.port]] if spec.port else [*ports.values(), *wsdl.bindings.values()]
        bindings: list[Any] = [binding for binding in candidate_bindings if isinstance(binding, SoapBinding)]
        self._binding: Any = next((binding for binding in bindings if spec.operation in binding.all()), None)
        if self._binding is None:
            operation_names = sorted({name for binding in bindings for name in binding.all()})
            raise ValidationError(
                "operation", f"was not found in the WSDL. The operations are: {format_names(operation_names)}."
            )
        self._spec, self._operation = spec, self._binding.get(spec.operation)
        self._client = zeep.Client(wsdl, transport=transport, settings=settings)  # type: ignore[no-untyped-call]

    def encode_request(self, arguments: dict[str, Any]) -> tuple[dict[str, str], bytes]:
        """Return the HTTP headers and the envelope for `arguments`, or raise `ArgumentMismatch`."""
        body = self._operation.input.body
        fields = codec.convert_to_zeep(arguments, body.type if body else zeep.xsd.ComplexType(), "arguments")
        args, kwargs = ((), fields) if isinstance(fields, dict) else ((fields,), {})
        try:
            envelope, headers = self._binding._create(
                self._spec.operation, args, kwargs, self._client, {"address": self._spec.endpoint}
            )
        except (ZeepValidationError, TypeError, ValueError) as error:
            raise ArgumentMismatch(f"{error}.") from None
        return headers, etree.tostring(envelope, xml_declaration=True, encoding="utf-8")

    def decode_response(self, response: http_client.HttpResponse) -> Raw:
        try:
            value = self._parse_envelope(response._replace(status=200))
            return encode_result(codec.convert_from_zeep(value.root if isinstance(value, MessagePack) else value))
        except Fault as fault:
            raise _translate_fault(fault, response.status) from None
        except Exception:  # the exception's message would quote the response
            raise UpstreamError(
                "the response does not match the WSDL", Outcome.INVALID_RESULT, has_response=True
            ) from None

    def raise_for_fault(self, response: http_client.HttpResponse) -> None:
        """Raise `UpstreamRejection` or `UpstreamError` if `response` contains a SOAP fault."""
        try:
            self._parse_envelope(response)
        except Exception as error:
            if isinstance(error, Fault) and error.code:
                raise _translate_fault(error, response.status) from None

    def _parse_envelope(self, response: http_client.HttpResponse) -> Any:
        zeep_response = SimpleNamespace(
            status_code=response.status, headers=response.headers, content=response.body, encoding=None
        )
        return self._binding.process_reply(self._client, self._operation, zeep_response)


def _translate_fault(fault: Any, status: int) -> Exception:
    """Return `UpstreamRejection` for a Client or Sender fault, and `UpstreamError` for any other."""
    code = (fault.code or "").strip().rpartition(":")[2]
    if code.partition(".")[0] not in ("Client", "Sender"):  # SOAP 1.1 appends subcodes after a dot
        return UpstreamError("returned a SOAP fault that is not a Client or Sender fault", has_response=True)
    details = {"code": ".".join([code, *(subcode.localname for subcode in fault.subcodes or ())])}
    details["message"] = (fault.message or "")[:MAX_ERROR_BYTES]
    detail = encode_result(codec.convert_from_zeep(fault.detail))
    return UpstreamRejection({**details, "detail": detail if len(detail) <= MAX_ERROR_BYTES else "(too long)"}, status)
