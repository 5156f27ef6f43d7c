"""Converts a document's operations to tool definitions, and records why any operation is skipped."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from reach_common import validation
from reach_common.errors import Problem, ValidationError
from toolbox import schemas
from toolbox.adapters.http import PLACEHOLDER_PATTERN
from toolbox.openapi import bundler, operations
from toolbox.openapi.bundler import Bundle
from toolbox.openapi.names import assign_tool_names
from toolbox.openapi.operations import Argument, Operation
from toolbox.openapi.ref_resolver import RefResolver, UnsupportedOperation
from toolbox.openapi.schema_converter import SchemaConverter

SUPPORTED_METHODS = ("get", "post", "put", "patch", "delete", "head")
UNSUPPORTED_METHODS = ("options", "trace")
MAX_OPERATIONS = 10_000
MAX_ARGUMENTS = 300_000
MAX_DESCRIPTION_LENGTH = 10_000
MAX_TOTAL_BYTES = 48 * 1024 * 1024


class MissingServer(UnsupportedOperation):
    """Neither the operation nor the document has a server with an absolute URL."""


class BundleLimits(NamedTuple):
    max_bytes: int  # for one tool
    budget_bytes: int  # for all tools of a document
    prefer_constraints: bool  # drop annotations before dropping constraints


INPUT_LIMITS = BundleLimits(max_bytes=800_000, budget_bytes=8_000_000, prefer_constraints=True)
OUTPUT_LIMITS = BundleLimits(max_bytes=100_000, budget_bytes=4_000_000, prefer_constraints=False)


class ParsedDocument(NamedTuple):
    tools: dict[str, dict[str, Any]]
    paths: dict[str, str]  # tool name -> operation path, which is the suffix of its endpoint
    skipped: dict[str, str]
    shortened: list[str]  # tools whose input schema was truncated


class ToolCandidate(NamedTuple):
    """A parsed operation whose schemas have not been converted and bundled yet."""

    values: dict[str, Any]
    arguments: dict[str, Argument]
    result_schema: Any


def parse_document(document: dict[str, Any], base_url: str | None) -> ParsedDocument:
    """Convert `document` to tools.

    An error in one operation skips it; an error in the whole document raises `Problem`.
    """
    is_openapi_3_0, resolver = _is_openapi_3_0(document), RefResolver(document)
    input_converter = SchemaConverter(resolver, "readOnly", is_openapi_3_0)
    output_converter = SchemaConverter(resolver, "writeOnly", is_openapi_3_0)
    parsed = ParsedDocument({}, {}, {}, [])
    candidates = _collect_candidates(document, base_url, input_converter, parsed)

    input_nodes = {
        name: [argument.schema for argument in candidate.arguments.values()] for name, candidate in candidates.items()
    }
    input_bundles = _build_bundles(input_converter, input_nodes, INPUT_LIMITS, parsed.skipped)
    output_nodes = {name: [schema] if (schema := candidates[name].result_schema) else [] for name in input_bundles}
    output_bundles = _build_bundles(output_converter, output_nodes, OUTPUT_LIMITS, parsed.skipped)
    if sum(bundle.size_bytes for bundle in (*input_bundles.values(), *output_bundles.values())) > MAX_TOTAL_BYTES:
        raise Problem("too_large", f"The document's tool schemas exceed {MAX_TOTAL_BYTES // 2**20} MiB. Split it.")

    for name, output_bundle in output_bundles.items():
        parsed.tools[name] = {
            "name": name,
            **candidates[name].values,
            **_build_input_values(candidates[name].arguments, input_bundles[name]),
            **_build_output_values(output_bundle),
        }
        if not input_bundles[name].is_complete:
            parsed.shortened.append(name)
    return parsed


@contextmanager
def skip_on_error(name: str, skipped: dict[str, str]) -> Iterator[None]:
    """Suppress `UnsupportedOperation` and `ValidationError`, and record the message in `skipped[name]`."""
    try:
        yield
    except (UnsupportedOperation, ValidationError) as error:
        skipped[name] = str(error)


def _collect_candidates(
    document: dict[str, Any], base_url: str | None, converter: SchemaConverter, parsed: ParsedDocument
) -> dict[str, ToolCandidate]:
    """Return the supported operations, keyed by tool name. Fill in `parsed.paths` and `parsed.skipped`."""
    entries = list(_iter_operations(document, converter.resolver, parsed.skipped))
    if len(entries) > MAX_OPERATIONS:
        raise Problem("too_large", f"The document has more than {MAX_OPERATIONS:,} operations. Split it.")
    names = assign_tool_names([(_get_operation_id(item[method]), method, path) for path, item, method in entries])
    candidates: dict[str, ToolCandidate] = {}
    argument_count, is_server_missing = 0, False
    for name, (path, path_item, method) in zip(names, entries, strict=True):
        parsed.paths[name] = path.replace(" ", "%20")
        with skip_on_error(name, parsed.skipped):
            try:
                candidates[name] = _build_candidate(
                    parsed.paths[name], path_item, method, document, base_url, converter
                )
            except MissingServer:
                is_server_missing = True
                raise
            argument_count += len(candidates[name].arguments)
        if argument_count > MAX_ARGUMENTS:
            raise Problem("too_large", f"The document's tools have more than {MAX_ARGUMENTS:,} arguments. Split it.")
    if is_server_missing and not candidates:
        raise ValidationError("servers", "has no absolute http or https URL, so base_url is required.")
    return candidates


def _is_openapi_3_0(document: dict[str, Any]) -> bool:
    """Return True for OpenAPI 3.0 and False for 3.1. Raise `ValidationError` for any other version."""
    if "openapi" not in document:
        raise ValidationError("swagger", "Swagger 2.0 is not supported. Convert the document to OpenAPI 3.0 or 3.1.")
    if not (version := re.match(r"3(\.[01](\.|$)|$)", str(document["openapi"]))):
        raise ValidationError("openapi", f"must be 3.0 or 3.1, got {str(document['openapi'])[:20]}.")
    return not version[0].startswith("3.1")


def _iter_operations(
    document: dict[str, Any], resolver: RefResolver, skipped: dict[str, str]
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield (path, path item, method) for each operation in `document`."""
    if not document.get("paths"):
        raise ValidationError("paths", "has no operations to import.")
    for path, node in validation.convert_value(document["paths"], dict[str, Any], path="paths").items():
        with skip_on_error(path[:200], skipped):
            if node and not path.startswith("x-"):
                path_item = validation.convert_value(resolver.resolve_object(node), dict[str, Any], path="paths")
                for method in path_item:
                    if method in SUPPORTED_METHODS + UNSUPPORTED_METHODS:
                        yield path, path_item, method


def _get_operation_id(operation: Any) -> Any:
    return operation.get("operationId") if isinstance(operation, dict) else None


def _build_candidate(
    path: str,
    path_item: dict[str, Any],
    method: str,
    document: dict[str, Any],
    base_url: str | None,
    input_converter: SchemaConverter,
) -> ToolCandidate:
    if method in UNSUPPORTED_METHODS:
        raise UnsupportedOperation(f"The method {method.upper()} is not supported.")
    if not path.startswith("/"):
        raise UnsupportedOperation("The path does not start with /.")
    resolver = input_converter.resolver
    operation = validation.convert_value(
        resolver.resolve_object(path_item[method] or {}), Operation, path=method, strict=False
    )
    path_defaults = validation.convert_value(path_item, Operation, strict=False)
    server_url = base_url or _select_server_url(operation.servers or path_defaults.servers or document.get("servers"))
    arguments = operations.parse_parameters(
        path, [*(path_defaults.parameters or ()), *(operation.parameters or ())], resolver
    )
    body_arguments, body_values = operations.parse_request_body(operation.body, input_converter)
    texts = operation.summary or path_defaults.summary, operation.description or path_defaults.description
    paragraphs = dict.fromkeys(str(text).strip() for text in (operation.deprecated and "Deprecated.", *texts) if text)
    values = {
        "description": "\n\n".join(paragraphs)[:MAX_DESCRIPTION_LENGTH] or f"{method.upper()} {path}",
        "method": method.upper(),
        "endpoint": server_url.rstrip("/") + path,
        **body_values,
    }
    return ToolCandidate(
        values,
        operations.assign_argument_names(arguments + body_arguments),
        operations.parse_result_schema(operation.responses or {}, resolver),
    )


def _select_server_url(servers: Any) -> str:
    """Return the first absolute URL in `servers`, with its variables replaced by their defaults."""
    for server in validation.convert_value(servers or [], list[dict[str, Any]], path="servers"):
        variables = validation.convert_value(
            server.get("variables") or {}, dict[str, dict[str, Any]], path="servers.variables"
        )
        segments = PLACEHOLDER_PATTERN.split(str(server.get("url")).strip())
        segments[1::2] = [str(variables.get(name, {}).get("default", "{")) for name in segments[1::2]]
        if re.fullmatch(r"https?://[^{?#]+", url := "".join(segments), re.IGNORECASE):
            return url
    raise MissingServer("The operation has no server with an absolute http or https URL, so base_url is required.")


def _build_bundles(
    converter: SchemaConverter, nodes_by_tool: dict[str, list[Any]], limits: BundleLimits, skipped: dict[str, str]
) -> dict[str, Bundle]:
    """Bundle each tool's schemas within its fair share of `limits.budget_bytes`."""
    max_bytes = limits.max_bytes
    full_bundles, bundles = {}, {}
    for name, nodes in nodes_by_tool.items():
        with skip_on_error(name, skipped):
            full_bundles[name] = bundler.build_full_bundle(converter, nodes, max_bytes)
    sizes = [bundle.size_bytes if bundle else max_bytes for bundle in full_bundles.values()]
    share_bytes = bundler.compute_fair_share(sizes, limits.budget_bytes, max_bytes)
    for name, full_bundle in full_bundles.items():
        with skip_on_error(name, skipped):
            if full_bundle and full_bundle.size_bytes <= share_bytes:
                bundles[name] = full_bundle
                continue
            truncated_bundle = bundler.build_truncated_bundle(converter, nodes_by_tool[name], share_bytes)
            # Truncating to save under 10% is not worthwhile.
            allowed_bytes = max(share_bytes, truncated_bundle.size_bytes + truncated_bundle.size_bytes // 10)
            if full_bundle and full_bundle.size_bytes > allowed_bytes:
                full_bundle = (
                    bundler.strip_bundle_annotations(converter, full_bundle, allowed_bytes)
                    if limits.prefer_constraints
                    else None
                )
            bundles[name] = full_bundle or truncated_bundle
    return bundles


def _build_input_values(arguments: dict[str, Argument], bundle: Bundle) -> dict[str, Any]:
    """Return the tool's `input_schema` and, if it has arguments, its `parameters`."""
    properties, parameters = {}, {}
    for (name, argument), schema in zip(arguments.items(), bundle.schemas, strict=True):
        has_description = argument.description and isinstance(schema, dict)
        description = str(argument.description).strip()[:MAX_DESCRIPTION_LENGTH]
        properties[name] = schema | {"description": description} if has_description else schema
        is_renamed = name != argument.name and argument.location != "whole_body"
        options = ({"name": argument.name} if is_renamed else {}) | argument.style_options
        parameters[name] = {"in": argument.location, **options} if options else argument.location
    required = [name for name, argument in arguments.items() if argument.is_required]
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return ({"parameters": parameters} if parameters else {}) | {"input_schema": _attach_defs(schema, bundle)}


def _build_output_values(bundle: Bundle) -> dict[str, Any]:
    """Return the tool's `output_schema`, if any."""
    if not (bundle.schemas and bundle.schemas[0] and isinstance(bundle.schemas[0], dict)):
        return {}
    schema = _attach_defs(bundle.schemas[0], bundle)
    return {"output_schema": schemas.add_schema_dialect(schema, is_input=False)}


def _attach_defs(schema: dict[str, Any], bundle: Bundle) -> dict[str, Any]:
    return schema | {"$defs": bundle.defs} if bundle.defs else schema
