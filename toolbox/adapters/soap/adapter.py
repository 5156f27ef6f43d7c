"""The SOAP adapter: calls one WSDL operation. zeep builds and parses envelopes in a thread, and does no network I/O."""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from yarl import URL

from agent_reach.dispatch.outcome import Outcome
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from toolbox.adapters import http_client
from toolbox.adapters.addresses import validate_http_url
from toolbox.adapters.background import SETUP_TIMEOUT_SECONDS, Once, Threads
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError
from toolbox.adapters.soap.spec import SoapSpec

if TYPE_CHECKING:
    from toolbox.adapters.soap.operation import SoapOperation

MAX_WSDL_IMPORTS = 100


class SoapAdapter(Adapter[SoapSpec, dict[str, Any]]):
    Spec = SoapSpec

    def __init__(self, spec: SoapSpec, input_schema: dict[str, Any]) -> None:
        super().__init__(spec, input_schema)
        default_wsdl_url = spec.endpoint + ("&wsdl" if "?" in spec.endpoint else "?wsdl")
        self._wsdl = (spec.wsdl or default_wsdl_url).lstrip("\ufeff \t\r\n")
        self._is_inline_wsdl = self._wsdl.startswith("<")
        self._threads = Threads()
        self._operation: Once[SoapOperation] = Once("loading the WSDL", self._load_operation)

    def validate_spec(self) -> None:
        if self._is_inline_wsdl:
            self._parse_wsdl(self._encode_inline_wsdl(), _reject_import)

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        super().validate_address(denied_networks)
        if not self._is_inline_wsdl:
            validate_http_url("wsdl", self._wsdl, denied_networks)

    async def send(self, prepared: dict[str, Any], tool_attempt: ToolAttempt) -> Raw | None:
        operation = await self._operation.get(tool_attempt)
        headers, body = await self._threads.run(operation.encode_request, prepared)
        request = http_client.HttpRequest.from_url("POST", self.spec.endpoint, headers, body)
        response = await http_client.send_authenticated(request, tool_attempt)
        if response.status in (400, 500):  # the statuses that carry a SOAP fault
            tool_attempt.attempt.upstream_status = response.status
            await self._threads.run(operation.raise_for_fault, response)
        http_client.raise_for_status(response, tool_attempt)
        return await self._threads.run(operation.decode_response, response) if response.body.strip() else None

    async def close(self) -> None:
        self._threads.close()

    async def _load_operation(self, tool_attempt: ToolAttempt) -> "SoapOperation":
        loop, fetched_urls = asyncio.get_running_loop(), list[str]()

        def load_import(url: str) -> bytes:
            if not (self._has_endpoint_origin(self._wsdl) and self._has_endpoint_origin(url)):
                return _reject_import(url)
            if len(fetched_urls) >= MAX_WSDL_IMPORTS or tool_attempt.remaining_seconds <= 0:
                raise ValidationError("wsdl", f"has more than {MAX_WSDL_IMPORTS} imports, or loading them timed out.")
            fetched_urls.append(url)
            future = asyncio.run_coroutine_threadsafe(self._fetch_document(url, tool_attempt), loop)
            try:
                return future.result(SETUP_TIMEOUT_SECONDS)
            finally:
                future.cancel()

        document = (
            self._encode_inline_wsdl() if self._is_inline_wsdl else await self._fetch_document(self._wsdl, tool_attempt)
        )
        try:
            return await self._threads.run(self._parse_wsdl, document, load_import)
        except ValidationError as error:
            raise UpstreamError(error.detail.removesuffix("."), Outcome.MISADDRESSED) from None

    async def _fetch_document(self, url: str, tool_attempt: ToolAttempt) -> bytes:
        """Download a WSDL or an imported document. The credential is sent only to the endpoint's origin."""
        if not self._has_endpoint_origin(url):
            tool_attempt = replace(tool_attempt, credential=None)
        request = http_client.HttpRequest.from_url("GET", url, {})
        response = await http_client.send_authenticated(request, tool_attempt, marks_sent=False)
        if response.status != 200:
            raise UpstreamError(f"the WSDL request returned HTTP {response.status}", Outcome.MISADDRESSED)
        return response.body

    def _has_endpoint_origin(self, url: str) -> bool:
        if not url.lower().startswith(("http://", "https://")):
            return False
        return _parse_origin(url) == _parse_origin(self.spec.endpoint)

    def _encode_inline_wsdl(self) -> bytes:
        """Return the inline WSDL as UTF-8, without its XML declaration, which may name another encoding."""
        return re.sub(r"^<\?xml[^>]*\?>", "", self._wsdl).encode()

    def _parse_wsdl(self, document: bytes, load_import: Callable[[str], bytes]) -> "SoapOperation":
        from toolbox.adapters.soap.operation import SoapOperation

        return SoapOperation(self.spec, document, None if self._is_inline_wsdl else self._wsdl, load_import)


def _parse_origin(url: str) -> tuple[str, str | None, int | None]:
    parsed_url = URL(url)
    return parsed_url.scheme, parsed_url.raw_host, parsed_url.port


def _reject_import(url: str) -> bytes:
    raise ValidationError(
        "wsdl", f"imports {url[:200]}. Both the WSDL and its imports must be on the endpoint's origin."
    )
