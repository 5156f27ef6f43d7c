"""The import and export operations behind the API, the admin and the `tools` command."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from agent_reach.wire.types import StrictStruct
from reach_common import validation
from reach_common.documents import yaml_codec
from reach_common.documents.loader import Document
from reach_common.errors import Problem, ValidationError
from reach_common.http import ssrf
from registry import journal
from registry.models import Settings
from toolbox import actions
from toolbox.adapters.addresses import validate_http_url
from toolbox.definition import ToolDefinition
from toolbox.import_export.merging import find_differences
from toolbox.import_export.openapi_plan import OpenApiOptions, plan_openapi_import
from toolbox.import_export.origins import describe_secrets, get_origin
from toolbox.import_export.results import SET_BY_FILE_REASON, ImportPlan, ImportResult
from toolbox.models import Credential, Tool

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024


class ToolFile(StrictStruct, frozen=True):
    tools: list[dict[str, Any]] | None


def import_tools(
    text: str | bytes,
    actor: str,
    *,
    base_url: str | None = None,
    auth: str | None = None,
    overwrite_edits: bool = False,
    dry_run: bool = False,
) -> ImportResult:
    """Import a tool file or an OpenAPI document atomically. If `Problem` is raised, nothing has changed."""
    document = Document(text, "The document", MAX_DOCUMENT_BYTES)
    values = document.values if isinstance(document.values, dict) else {}
    is_openapi = "openapi" in values or "swagger" in values
    if not (is_openapi or "tools" in values):
        raise ValidationError("", "The document must have either an `openapi` version or a `tools` list.")
    if not is_openapi and (base_url or auth):
        field = "base_url" if base_url else "auth"
        raise ValidationError(field, "applies only to an OpenAPI document. A tool file sets it for each tool.")
    denied_networks, rows = Settings.load_current().parse_deny_networks(), Tool.objects.in_bulk(field_name="name")
    _validate_options(base_url, auth, denied_networks)
    with document.locate_errors():
        if is_openapi:
            plan = plan_openapi_import(values, OpenApiOptions(base_url, auth, overwrite_edits), rows, denied_networks)
        else:
            plan = _plan_tool_file_import(values, rows)
        with journal.dry_run_transaction() if dry_run else journal.write_transaction():
            _check_concurrent_changes({definition.spec.name for definition in plan.definitions.values()}, rows)
            saved = actions.save_tools(plan.definitions, actor)
            if not dry_run:
                actions.save_import_baselines(plan.baselines)
    result = ImportResult(*saved, plan.skipped, plan.shortened, kept=plan.kept_edits)
    _describe_changes(result, plan.definitions.values(), rows)
    return result


def export_tools(names: list[str] | None = None) -> str:
    """Return a tool file of the tools in `names`, or of all tools. Credentials appear by name only."""
    rows = Tool.objects.all() if names is None else map(actions.get_tool, dict.fromkeys(names))
    return yaml_codec.dump_yaml({"tools": [row.values for row in rows]})


def _plan_tool_file_import(values: dict[str, Any], rows: dict[str, Tool]) -> ImportPlan:
    plan = ImportPlan()
    tool_file = validation.convert_value(values, ToolFile)
    for error_path, definition in actions.parse_definitions(tool_file.tools or []).items():
        row = rows.get(definition.spec.name)
        if row and row.set_by_file and row.definition != definition.encode_values():
            plan.skipped[row.name] = SET_BY_FILE_REASON
        else:
            plan.definitions[error_path] = definition
    return plan


def _describe_changes(result: ImportResult, definitions: Iterable[ToolDefinition], rows: dict[str, Tool]) -> None:
    """Populate `result.changes` and `result.warnings`."""
    values_by_name = {definition.spec.name: definition.values for definition in definitions}
    for name in result.changed:
        old_values, new_values = rows[name].values, values_by_name[name]
        old_origin, new_origin = get_origin(old_values), get_origin(new_values)
        old_auth, new_auth = old_values.get("auth"), new_values.get("auth")
        result.changes[name] = list(find_differences(old_values, new_values))
        if old_origin != new_origin and (secrets := describe_secrets(new_values)):
            result.warnings[name] = (
                f"The origin changes from {old_origin} to {new_origin}, which receives the {secrets}."
            )
        elif new_auth and new_auth != old_auth:
            result.warnings[name] = f"{new_origin} receives the credential {new_auth}."
        elif old_auth and not new_auth:
            result.warnings[name] = f"The credential {old_auth} is removed from this tool."


def _validate_options(base_url: str | None, auth: str | None, denied_networks: Sequence[ssrf.Network]) -> None:
    if base_url:
        validate_http_url("base_url", base_url, denied_networks)
        if re.search("[?#{}]", base_url):
            raise ValidationError("base_url", "must not contain a query, fragment or variable.")
    if auth and auth not in (credential_names := list(Credential.objects.values_list("name", flat=True))):
        raise actions.build_unknown_credential_error(auth, credential_names)


def _check_concurrent_changes(names: set[str], original_rows: dict[str, Tool]) -> None:
    """Raise an `unavailable` problem if a tool in `names` changed between planning and taking the journal lock."""
    for name, definition_json in Tool.objects.values_list("name", "definition"):
        if name in names and (name not in original_rows or original_rows[name].definition != definition_json):
            raise Problem("unavailable", f"Tool {name} was modified during the import. Retry.", retry_after_seconds=1)
