"""Plans an OpenAPI import. An existing tool is merged with the document, so that operators' edits survive."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from reach_common.http import ssrf
from toolbox import actions
from toolbox.import_export.merging import Difference, find_differences, merge_edits
from toolbox.import_export.origins import describe_secrets, get_origin
from toolbox.import_export.results import SET_BY_FILE_REASON, ImportPlan, KeptEdit
from toolbox.models import ImportBaseline, Tool
from toolbox.openapi import importer
from toolbox.openapi.ref_resolver import UnsupportedOperation

OPERATOR_KEYS = ("auth", "output_filter", "idempotent", "policy", "fallback", "max_concurrency", "rate_per_second")


class OpenApiOptions(NamedTuple):
    base_url: str | None
    auth: str | None
    overwrite_edits: bool


class ExistingTool(NamedTuple):
    """A stored tool that has the name of an operation in the document."""

    values: dict[str, Any]
    baseline: dict[str, Any] | None  # None if the tool was never imported
    set_by_file: bool

    @property
    def versions(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values with and without edits. An edit must not make a tool appear to belong to another service."""
        return self.values, self.values | (self.baseline or {})


def plan_openapi_import(
    document: dict[str, Any], options: OpenApiOptions, rows: dict[str, Tool], denied_networks: Sequence[ssrf.Network]
) -> ImportPlan:
    """Return the plan for importing `document`. `rows` holds all stored tools, keyed by name."""
    tools, paths, skipped, shortened = importer.parse_document(document, options.base_url)
    existing_tools = _load_existing_tools({name: rows[name] for name in tools if name in rows})
    matching_names = {
        name for name, tool in existing_tools.items() if _is_same_operation(tool, tools[name], paths[name])
    }
    # Unrelated services may share an operation such as getHealth, but not most of their operations.
    same_service_names = matching_names if len(matching_names) * 2 > len(tools) else set()
    current_base_url = _find_base_url(existing_tools, paths)
    plan = ImportPlan(skipped=skipped)
    for name, new_values in tools.items():
        with importer.skip_on_error(name, skipped):
            merged = new_values
            if existing := existing_tools.get(name):
                _check_replaceable(existing, new_values, is_same_service=name in same_service_names)
                merged = _merge_tool(existing, new_values, options)
                has_edited_endpoint = existing.baseline is not None and merged["endpoint"] != new_values["endpoint"]
                if has_edited_endpoint and options.base_url and current_base_url:
                    merged["endpoint"] = _replace_base_url(merged["endpoint"], current_base_url, options.base_url)
            # `options.auth` applies only to the imported origin, and an edit may keep the tool at another origin.
            if options.auth and get_origin(merged) == get_origin(new_values):
                merged = merged | {"auth": options.auth}
            definition = actions.parse_definition(merged)
            definition.adapter.validate_address(denied_networks)
            plan.definitions[name] = definition
            new_baseline = _select_document_values(new_values)
            if not existing or existing.baseline != new_baseline:
                plan.baselines[name] = new_baseline
            if kept_edits := _find_kept_edits(new_baseline, merged, options.auth):
                plan.kept_edits[name] = kept_edits
    plan.shortened = [name for name in shortened if name in plan.definitions]
    return plan


def _load_existing_tools(rows: dict[str, Tool]) -> dict[str, ExistingTool]:
    stored_baselines = ImportBaseline.objects.filter(tool__name__in=rows).values_list("tool__name", "definition")
    baselines = {name: msgspec.json.decode(text) for name, text in stored_baselines}
    return {name: ExistingTool(row.values, baselines.get(name), row.set_by_file) for name, row in rows.items()}


def _is_same_operation(existing: ExistingTool, new_values: dict[str, Any], path: str) -> bool:
    return any(
        values["endpoint"].endswith(path)
        and all(values.get(key) == new_values[key] for key in ("method", "description"))
        for values in existing.versions
    )


def _check_replaceable(existing: ExistingTool, new_values: dict[str, Any], *, is_same_service: bool) -> None:
    """Raise `UnsupportedOperation` if `existing` is defined in relay.yaml, or belongs to another service."""
    if existing.set_by_file:
        raise UnsupportedOperation(SET_BY_FILE_REASON)
    has_same_origin = get_origin(new_values) in map(get_origin, existing.versions)
    if existing.values.get("protocol", "http") != "http" or not (has_same_origin or is_same_service):
        raise UnsupportedOperation(
            f"The name is used by a tool of another service, at {get_origin(existing.values)}. "
            "Delete that tool, or change the operationId."
        )


def _merge_tool(existing: ExistingTool, new_values: dict[str, Any], options: OpenApiOptions) -> dict[str, Any]:
    """Return the values of `existing` with the document's changes applied.

    Raise `UnsupportedOperation` if the document alone would redirect a credential to another origin.
    """
    old_values, baseline, old_origin = existing.values, existing.baseline, get_origin(existing.values)
    if options.overwrite_edits:
        baseline = _select_document_values(old_values)
    elif baseline is None:  # never imported, so every value counts as an operator's edit
        baseline = {"name": old_values["name"], "headers": {}}
        if old_origin != get_origin(new_values):
            baseline["endpoint"] = old_values["endpoint"]
    edited = old_values | {"headers": old_values.get("headers", {})}
    merged: dict[str, Any] = merge_edits(baseline, edited, _select_document_values(new_values))
    if not (merged["headers"] or old_values.get("headers") == {}):
        del merged["headers"]
    inherited_secrets = describe_secrets(merged | {"auth": None} if options.auth else merged)
    if get_origin(merged) != old_origin and inherited_secrets and not options.base_url:
        raise UnsupportedOperation(
            f"The document changes the origin from {old_origin} to {get_origin(merged)}, which would receive the "
            f"{inherited_secrets}. Set base_url to confirm the new origin, or to keep the current one."
        )
    return merged


def _find_kept_edits(document_values: dict[str, Any], merged: dict[str, Any], auth: str | None) -> list[KeptEdit]:
    """Return the fields where `merged` differs from the document, or from the `auth` option."""
    edits = list(find_differences(document_values, _select_document_values(merged)))
    if auth and merged.get("auth") != auth:
        edits.append(Difference("auth", auth, merged.get("auth") or msgspec.UNSET))
    return [KeptEdit(edit.field, value=edit.after, document=edit.before) for edit in edits]


def _find_base_url(existing_tools: dict[str, ExistingTool], paths: dict[str, str]) -> str | None:
    """Return the most common base URL of the imported tools' current endpoints. The baselines' URLs break a tie."""
    current_counts, baseline_counts = Counter[str](), Counter[str]()
    for name, tool in existing_tools.items():
        if tool.baseline is None:
            continue
        for counts, values in zip((current_counts, baseline_counts), tool.versions, strict=True):
            if values["endpoint"].endswith(paths[name]):
                counts[values["endpoint"].removesuffix(paths[name])] += 1
    candidates = sorted(current_counts | baseline_counts)
    return max(candidates, key=lambda url: (current_counts[url], baseline_counts[url]), default=None)


def _replace_base_url(endpoint: str, old_base_url: str, new_base_url: str) -> str:
    """Move `endpoint` from `old_base_url` to `new_base_url`, or return it unchanged if it is under neither.

    One base URL may be a prefix of the other, so the longest match is replaced.
    """
    new_base_url = new_base_url.rstrip("/")
    prefixes = [base_url for base_url in (old_base_url, new_base_url) if endpoint.startswith(f"{base_url}/")]
    return new_base_url + endpoint.removeprefix(max(prefixes, key=len)) if prefixes else endpoint


def _select_document_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of `values` that an OpenAPI document can set.

    `headers` is always present, so that it merges per header.
    """
    headers = {name: value for name, value in values.get("headers", {}).items() if name.lower() == "content-type"}
    return {key: value for key, value in values.items() if key not in OPERATOR_KEYS} | {"headers": headers}
