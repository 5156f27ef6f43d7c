"""Parsing of one OpenAPI operation: its arguments, their locations and its result schema."""

import re
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct, field

from reach_common import validation
from toolbox.adapters.http import CONTENT_TYPES, PLACEHOLDER_PATTERN, RESERVED_HEADERS
from toolbox.openapi.ref_resolver import RefResolver, UnsupportedOperation
from toolbox.openapi.schema_converter import STRUCTURAL_KEYWORDS, VERBATIM_KEYWORDS, SchemaConverter

T = TypeVar("T")

IGNORED_HEADERS = ("accept", "content-type", "authorization", *RESERVED_HEADERS)  # OpenAPI ignores the first three
STYLES_BY_LOCATION = {
    "path": ("simple",),
    "header": ("simple",),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
}
JSON_MEDIA_PATTERN = re.compile(r"[^/]+/([^/]+\+)?json|(\*|application)/\*")
BINARY_MEDIA_PATTERN = re.compile(r"(image|audio|video)/[^+]*|application/(pdf|g?zip)")
SUCCESS_STATUS_PATTERN = re.compile(r"2(\d\d|XX|xx)")
# Constraints on the body as a whole, which would be lost if its properties became separate arguments.
WHOLE_BODY_KEYWORDS = (VERBATIM_KEYWORDS | STRUCTURAL_KEYWORDS) - {
    "$ref",
    "allOf",
    "type",
    "properties",
    "additionalProperties",
    "deprecated",
}


class ParameterStyle(Struct, kw_only=True):
    style: str | None = None
    explode: bool | None = None


class MediaType(Struct):
    schema: Any = None
    encoding: dict[str, ParameterStyle] | None = None


class Message(Struct):
    """A request body or a response."""

    description: Any = None
    required: bool | None = None
    content: dict[str, MediaType | None] | None = None

    def get_media_types(self) -> dict[str, MediaType]:
        return {
            content_type.partition(";")[0].strip().lower(): media or MediaType()
            for content_type, media in (self.content or {}).items()
        }


class Parameter(ParameterStyle):
    name: str | int
    location: Literal["path", "query", "header", "cookie"] = field(name="in")
    description: Any = None
    required: bool | None = None
    schema: Any = None
    content: dict[str, Any] | None = None

    @property
    def key(self) -> tuple[str, str]:
        """The location and name, which identify a parameter. Header names are case-insensitive."""
        return self.location, str(self.name).lower() if self.location == "header" else str(self.name)


class Operation(Struct):
    summary: Any = None
    description: Any = None
    deprecated: bool | None = None
    servers: list[dict[str, Any]] | None = None
    parameters: list[Any] | None = None
    body: Any = field(name="requestBody", default=None)
    responses: dict[str, Any] | None = None


class Argument(NamedTuple):
    """A tool argument, derived from a parameter or from the request body."""

    name: str  # the name that the service expects
    location: str
    schema: Any  # unconverted, as in the document
    is_required: bool
    description: Any = None
    style_options: dict[str, Any] = {}


def parse_parameters(path: str, nodes: list[Any], resolver: RefResolver) -> list[Argument]:
    """Convert the parameter `nodes` to arguments.

    A later node overrides an earlier one, so an operation's parameter overrides that of its path item.
    """
    arguments = {
        ("path", name): Argument(name, "path", {"type": "string"}, True) for name in PLACEHOLDER_PATTERN.findall(path)
    }
    parameters = (_parse_object(node, Parameter, resolver, "parameters") for node in nodes)
    for key, parameter in {parameter.key: parameter for parameter in parameters}.items():
        name, location = str(parameter.name), parameter.location
        if location == "cookie" or key == ("header", "cookie"):
            if parameter.required:
                raise UnsupportedOperation(f"The operation requires the cookie {name}. Cookies are not supported.")
            continue
        if (location == "header" and name.lower() in IGNORED_HEADERS) or (location == "path" and key not in arguments):
            continue
        schema = parameter.schema
        if parameter.content:
            schema = {"type": "string", "contentMediaType": next(iter(parameter.content))}
        elif location != "query" and parameter.explode and _is_object(resolver.collect_subschemas(schema)):
            raise UnsupportedOperation(
                f"The {location} parameter {name} is an exploded object, which is not supported."
            )
        is_required = bool(parameter.required) or location == "path"
        style_options = _parse_style_options(name, parameter, location)
        arguments[key] = Argument(name, location, schema, is_required, parameter.description, style_options)
    return list(arguments.values())


def parse_request_body(node: Any, converter: SchemaConverter) -> tuple[list[Argument], dict[str, Any]]:
    """Return the request body's arguments, and the tool keys (`body`, `headers`) that select its encoding."""
    message = _parse_object(node or {}, Message, converter.resolver, "requestBody")
    if not (media_types := message.get_media_types()):
        return [], {}
    content_type = _select_json_content_type(media_types) or CONTENT_TYPES["form"]
    if content_type not in media_types:
        raise UnsupportedOperation(
            f"The request body is {' or '.join(media_types)[:200]}. Only JSON and URL-encoded forms are supported."
        )
    media, tool_values = media_types[content_type], dict[str, Any]()
    if content_type == CONTENT_TYPES["form"]:
        tool_values["body"] = "form"
    elif content_type != CONTENT_TYPES["json"] and "*" not in content_type:
        tool_values["headers"] = {"Content-Type": content_type}
    arguments = _split_body_into_arguments(media, converter, is_form="body" in tool_values)
    if arguments is None or (message.required is False and any(argument.is_required for argument in arguments)):
        arguments = [Argument("body", "whole_body", media.schema, bool(message.required), message.description)]
    return arguments, tool_values


def parse_result_schema(responses: dict[str, Any], resolver: RefResolver) -> Any:
    """Return a schema that covers every 2xx response with a body, or None if one of them has no JSON schema."""
    success_responses = (response for status, response in responses.items() if SUCCESS_STATUS_PATTERN.fullmatch(status))
    media_by_response = [
        media
        for response in success_responses
        if (media := _parse_object(response or {}, Message, resolver, "responses").get_media_types())
    ]
    content_types = dict.fromkeys(content_type for media_types in media_by_response for content_type in media_types)
    if content_types and all(map(BINARY_MEDIA_PATTERN.fullmatch, content_types)):
        raise UnsupportedOperation(
            f"The response is {' or '.join(content_types)[:200]}. Only JSON and text are supported."
        )
    schemas: list[Any] = []
    for media_types in media_by_response:
        content_type = _select_json_content_type(media_types)
        if not (content_type and (schema := media_types[content_type].schema)):
            return None
        if schema not in schemas:
            schemas.append(schema)
    if len(schemas) != 1:
        return {"anyOf": schemas} if schemas else None
    (schema,) = schemas
    return resolver.get_target(schema["$ref"]) if isinstance(schema, dict) and schema.keys() == {"$ref"} else schema


def assign_argument_names(arguments: list[Argument]) -> dict[str, Argument]:
    """Give each argument a unique name. A repeated name gets its location as a prefix: `id` becomes `body_id`."""
    arguments_by_name: dict[str, Argument] = {}
    original_names = {argument.name for argument in arguments}
    for argument in arguments:
        name = argument.name
        while name in arguments_by_name or (name != argument.name and name in original_names):
            name = f"{'request' if argument.location == 'whole_body' else argument.location}_{name}"
        arguments_by_name[name] = argument
    return arguments_by_name


def _split_body_into_arguments(media: MediaType, converter: SchemaConverter, is_form: bool) -> list[Argument] | None:
    """Return one argument per body property, or None unless the properties fully describe the body."""
    subschemas = converter.resolver.collect_subschemas(media.schema)
    schemas: dict[str, list[Any]] = {}
    required: set[str] = set()
    for subschema in subschemas:
        properties = subschema.get("properties") or {}
        allows_extra_fields = subschema.get("additionalProperties", False) is not False
        if allows_extra_fields or not WHOLE_BODY_KEYWORDS.isdisjoint(subschema) or not isinstance(properties, dict):
            return None
        required.update(map(str, subschema["required"]) if isinstance(subschema.get("required"), list) else ())
        for name, schema in properties.items():
            schemas.setdefault(name, []).append(schema)
    if not schemas or required - schemas.keys() or "" in schemas or not _is_object(subschemas):
        return None
    excluded_fields, encoding = converter.get_excluded_fields(media.schema), (is_form and media.encoding) or {}
    return [
        Argument(
            name,
            "body",
            field_schemas[0] if len(field_schemas) == 1 else {"allOf": field_schemas},
            name in required,
            style_options=_parse_style_options(name, encoding[name], "query") if name in encoding else {},
        )
        for name, field_schemas in schemas.items()
        if name not in excluded_fields
    ] or None


def _is_object(subschemas: list[dict[str, Any]]) -> bool:
    types = [subschema["type"] for subschema in subschemas if "type" in subschema]
    if types:
        return all("object" in str(schema_type) for schema_type in types)
    return any("properties" in subschema for subschema in subschemas)


def _parse_style_options(name: str, parameter_style: ParameterStyle, location: str) -> dict[str, Any]:
    style = parameter_style.style or STYLES_BY_LOCATION[location][0]
    if style not in STYLES_BY_LOCATION[location]:
        raise UnsupportedOperation(f"The parameter {name} has style={style[:100]}, which is not supported.")
    if location != "query":
        return {}
    explode = style in ("form", "deepObject") if parameter_style.explode is None else parameter_style.explode
    return ({} if style == "form" else {"style": style}) | ({} if explode else {"explode": False})


def _select_json_content_type(media_types: dict[str, MediaType]) -> str | None:
    if CONTENT_TYPES["json"] in media_types:
        return CONTENT_TYPES["json"]
    return next(filter(JSON_MEDIA_PATTERN.fullmatch, media_types), None)


def _parse_object(node: Any, struct_type: type[T], resolver: RefResolver, error_path: str) -> T:
    return validation.convert_value(resolver.resolve_object(node), struct_type, path=error_path, strict=False)
