"""The REST adapter: maps each argument to the path, the query, a header or the body of an HTTP request."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from msgspec import Raw, field

from agent_reach.dispatch.outcome import Outcome
from agent_reach.wire import json_validation
from agent_reach.wire.types import StrictStruct
from reach_common import validation
from reach_common.errors import ValidationError
from reach_common.http import ssrf
from toolbox.adapters import http_client
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError
from toolbox.error_messages import ArgumentError, describe_value
from toolbox.json_codec import encode_json
from toolbox.specs import HeaderName, HeaderValue, NonEmptyText, ToolSpec

ParameterLocation = Literal["path", "query", "header", "body", "whole_body"]

PLACEHOLDER_PATTERN = re.compile(r"\{([^{}]+)\}")
RESERVED_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect")
SEPARATOR_BY_STYLE = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|", "deepObject": ","}
CONTENT_TYPES = {"json": "application/json", "form": "application/x-www-form-urlencoded"}
MAX_URL_BYTES = 16_000
MAX_HEADER_BYTES = 8000


class Parameter(StrictStruct, frozen=True):
    """Where and how an argument is sent.

    `name` is the service's name for it. `style` and `explode` serialize lists and objects, as in OpenAPI.
    """

    location: ParameterLocation = field(name="in")
    name: NonEmptyText | None = None
    style: Literal["form", "spaceDelimited", "pipeDelimited", "deepObject"] = "form"
    explode: bool = True


class HttpSpec(ToolSpec, frozen=True, kw_only=True):
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"] = "POST"
    parameters: dict[str, ParameterLocation | Parameter] = {}
    body: Literal["json", "form"] = "json"
    headers: dict[HeaderName, HeaderValue] = {}


class HttpAdapter(Adapter[HttpSpec, http_client.HttpRequest]):
    Spec = HttpSpec

    @property
    def is_idempotent_by_default(self) -> bool:
        return self.spec.method in ("GET", "HEAD")

    def validate_spec(self) -> None:
        spec, declared_arguments = self.spec, self.input_schema.get("properties")
        for name in spec.headers:
            if name.lower() in (*RESERVED_HEADERS, "authorization", "cookie"):
                raise ValidationError(f"headers.{name}", "is a reserved header. Use a credential to send a secret.")
        path_arguments = {
            parameter.name or name: name for name, parameter in self._parameters.items() if parameter.location == "path"
        }
        for name in PLACEHOLDER_PATTERN.findall(spec.endpoint):
            if name not in path_arguments or (
                declared_arguments is not None and path_arguments[name] not in declared_arguments
            ):
                raise ValidationError("endpoint", f"uses {{{name}}}, which is not declared in input_schema.")
        for name, parameter in self._parameters.items():
            error_path, wire_name = f"parameters.{name}", parameter.name or name
            if declared_arguments is not None and name not in declared_arguments:
                raise ValidationError(error_path, "is not declared in input_schema.")
            if parameter.location == "path" and f"{{{wire_name}}}" not in spec.endpoint:
                raise ValidationError(error_path, f"is a path parameter, but endpoint has no {{{wire_name}}}.")
            if parameter.location == "header":
                validation.convert_value(wire_name, HeaderName, path=error_path)
                if wire_name.lower() in RESERVED_HEADERS:
                    raise ValidationError(error_path, f"cannot set the reserved header {wire_name}.")
        locations = [
            self._parameters.get(name, self._default_parameter).location
            for name in declared_arguments or self._parameters
        ]
        if "whole_body" in locations and locations.count("whole_body") + locations.count("body") > 1:
            raise ValidationError("parameters", "has a whole_body argument, so no other argument can be in the body.")

    def validate_address(self, denied_networks: Sequence[ssrf.Network]) -> None:
        if re.match(r"[^/]*(//)?[^/?#]*[{}]", self.spec.endpoint):
            raise ValidationError("endpoint", "may have placeholders in its path or query, but not in its host.")
        super().validate_address(denied_networks)

    def prepare_request(self, arguments: dict[str, Any]) -> http_client.HttpRequest:
        spec, (origin, template) = self.spec, self._origin_and_template
        path_values: dict[str, str] = {}
        query: list[tuple[str, str]] = []
        headers = {"Accept": "application/json, */*;q=0.5", **spec.headers}
        body: Any = {} if self._default_parameter.location == "body" else None
        whole_body = None
        for name, value in arguments.items():
            parameter = self._parameters.get(name, self._default_parameter)
            location, wire_name = parameter.location, parameter.name or name
            if parameter is self._default_parameter and name in self._reserved_wire_names:
                raise ArgumentError(name, "cannot be set by the caller.")
            if location == "body":
                body = body or {}
                body[wire_name] = value
            elif location == "whole_body":
                whole_body = [value]  # wrapped in a list, because the body itself may be None
            elif value is None:
                continue
            elif location == "path":
                path_values[wire_name] = ",".join(quote(_format_value(item), safe="") for item in _flatten_value(value))
            elif location == "query":
                pairs = list(_serialize_parameter(wire_name, value, parameter))
                self._validate_query_pairs(name, wire_name, pairs)
                query += pairs
            else:
                headers[wire_name] = _format_header_value(name, value)
        target = _fill_template(template, path_values) if self._has_placeholders else template
        if query:
            target += ("&" if "?" in target else "?") + urlencode(query, quote_via=quote)
        if len(target) > MAX_URL_BYTES:
            raise ArgumentError("", f"the resulting URL exceeds {MAX_URL_BYTES:,} characters.")
        if not whole_body and (body is None or (not body and not self._has_body_arguments)):
            return http_client.HttpRequest(spec.method, origin, target, headers)
        if "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = CONTENT_TYPES[spec.body]
        encoded_body = self._encode_body(whole_body[0] if whole_body else body)
        return http_client.HttpRequest(spec.method, origin, target, headers, encoded_body)

    async def send(self, prepared: http_client.HttpRequest, tool_attempt: ToolAttempt) -> Raw | None:
        response = await http_client.send_authenticated(prepared, tool_attempt)
        http_client.raise_for_status(response, tool_attempt)
        if not response.body.strip():
            return None
        try:
            return _decode_result(response)
        except (ValueError, LookupError) as error:
            reason = "neither JSON nor text" if isinstance(error, UnicodeError | LookupError) else error
            raise UpstreamError(f"the response is {reason}", Outcome.INVALID_RESULT, has_response=True) from None

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        """The parameters in the spec, plus a path parameter for each other placeholder, keyed by argument name."""
        configured_parameters = {
            name: Parameter(parameter) if isinstance(parameter, str) else parameter
            for name, parameter in self.spec.parameters.items()
        }
        configured_path_names = {
            parameter.name or name for name, parameter in configured_parameters.items() if parameter.location == "path"
        }
        return {
            name: Parameter("path")
            for name in PLACEHOLDER_PATTERN.findall(self.spec.endpoint)
            if name not in configured_path_names
        } | configured_parameters

    @cached_property
    def _default_parameter(self) -> Parameter:
        return Parameter("query" if self.spec.method in ("GET", "HEAD", "DELETE") else "body")

    @cached_property
    def _has_body_arguments(self) -> bool:
        """Whether any declared argument goes in the body. If so, even an empty body is sent."""
        declared_arguments = self.input_schema.get("properties", {})
        return any(
            self._parameters.get(name, self._default_parameter).location == "body" for name in declared_arguments
        )

    @cached_property
    def _has_placeholders(self) -> bool:
        return "{" in self._origin_and_template[1]

    @cached_property
    def _origin_and_template(self) -> tuple[str, str]:
        """The endpoint's origin, and its percent-encoded path and query with the placeholders intact."""
        parts = urlsplit(self.spec.endpoint)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        segments = PLACEHOLDER_PATTERN.split(target)
        segments[::2] = [quote(segment, safe="/?&=%:@!$'()*+,;[]") for segment in segments[::2]]
        segments[1::2] = [f"{{{name}}}" for name in segments[1::2]]
        return f"{parts.scheme}://{parts.netloc}", "".join(segments)

    @cached_property
    def _fixed_query_names(self) -> set[str]:
        return {name for name, _ in parse_qsl(urlsplit(self.spec.endpoint).query, keep_blank_values=True)}

    @cached_property
    def _reserved_wire_names(self) -> set[str]:
        """The wire names of renamed parameters, which an argument with no configured location must not overwrite."""
        return {
            parameter.name
            for parameter in self._parameters.values()
            if parameter.name and parameter.location == self._default_parameter.location
        }

    @cached_property
    def _query_names(self) -> set[str]:
        parameters = dict.fromkeys(self.input_schema.get("properties", ()), self._default_parameter) | self._parameters
        return {parameter.name or name for name, parameter in parameters.items() if parameter.location == "query"}

    def _validate_query_pairs(self, name: str, wire_name: str, pairs: list[tuple[str, str]]) -> None:
        """Raise `ArgumentError` if one of `pairs` would overwrite a declared or fixed query parameter.

        The fields of an exploded object become query parameters, and could otherwise bypass validation.
        """
        for key, _ in pairs:
            if key != wire_name and key in self._query_names:
                raise ArgumentError(name, f"cannot set {key}, which is a separate argument.")
            if key in self._fixed_query_names:
                raise ArgumentError(name, f"cannot set {key}, which is fixed in the tool's endpoint.")

    def _encode_body(self, body: Any) -> bytes:
        if self.spec.body == "json":
            return encode_json(body)
        if not isinstance(body, dict):
            raise ArgumentError("", f"expected an object for the form, got {describe_value(body)}.")
        body_parameters = {
            parameter.name or name: parameter
            for name, parameter in self._parameters.items()
            if parameter.location == "body"
        }
        pairs: list[tuple[str, str]] = []
        for name, value in body.items():
            if value is not None:
                default_parameter = Parameter("body", style="deepObject" if isinstance(value, dict) else "form")
                pairs += _serialize_parameter(name, value, body_parameters.get(name, default_parameter))
        return urlencode(pairs).encode()


def _decode_result(response: http_client.HttpResponse) -> Raw:
    """Return the body as JSON. Text becomes a JSON string. Raise `ValueError` or `LookupError` if it is neither."""
    content_type = response.headers.get("Content-Type", "").lower()
    if "json" in content_type.partition(";")[0]:
        needs_transcoding = "charset" in content_type and "utf-8" not in content_type
        return json_validation.validate_json(response.text.encode() if needs_transcoding else response.body)
    # Many services send JSON with the wrong Content-Type. A bare scalar such as 007 or 1.10 stays text.
    if response.body.lstrip()[:1] in (b"{", b"["):
        with suppress(ValueError):
            return json_validation.validate_json(response.body)
    return Raw(encode_json(response.text))


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()


def _flatten_value(value: Any) -> list[Any]:
    """Return `value` as a list. An object becomes alternating keys and values."""
    if isinstance(value, dict):
        return [item for pair in value.items() for item in pair]
    return value if isinstance(value, list) else [value]


def _serialize_parameter(name: str, value: Any, parameter: Parameter) -> Iterator[tuple[str, str]]:
    """Yield the (name, value) pairs for `value`, according to the `style` and `explode` of `parameter`."""
    if parameter.style == "deepObject" and isinstance(value, dict):
        for key, item in value.items():
            yield from _serialize_parameter(f"{name}[{key}]", item, parameter)
    elif not parameter.explode:
        yield name, _join_items(name, value, SEPARATOR_BY_STYLE[parameter.style])
    elif isinstance(value, dict):
        yield from ((key, _format_value(item)) for key, item in value.items())
    else:
        yield from ((name, _format_value(item)) for item in _flatten_value(value))


def _join_items(name: str, value: Any, separator: str) -> str:
    items = [_format_value(item) for item in _flatten_value(value)]
    for item in items if isinstance(value, list | dict) else ():
        if separator in item:  # the service would parse it as two items
            raise ArgumentError(name, f'expected items with no "{separator}" in them, got {describe_value(item)}.')
    return separator.join(items)


def _format_header_value(name: str, value: Any) -> str:
    text = _join_items(name, value, ",")
    if not text.isprintable() or len(text) > MAX_HEADER_BYTES:
        raise ArgumentError(
            name, f"expected one line of up to {MAX_HEADER_BYTES:,} characters, got {describe_value(value)}."
        )
    return text


def _fill_template(template: str, values: dict[str, str]) -> str:
    def get_replacement(placeholder: re.Match[str]) -> str:
        name, is_in_query = placeholder[1], "?" in template[: placeholder.start()]
        if name not in values:
            raise ArgumentError(name, "expected a value, got nothing. It is required.")
        if not is_in_query and not values[name].strip("."):  # an empty or dot segment would address another path
            raise ArgumentError(name, f"expected a path segment, got {describe_value(values[name])}.")
        return values[name]

    return PLACEHOLDER_PATTERN.sub(get_replacement, template)
