"""All database writes for tools and credentials."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from reach_common import crypto, validation
from reach_common.errors import Problem, ValidationError, find_similar_names, prefix_error_path
from registry import config, journal
from registry.actions import incidents
from registry.actions.settings import build_set_by_file_error
from registry.journal import FILE_ACTOR, Topic
from registry.models import TOOL_OWNER, TOOL_PREFIX, Endpoint, JournalEntry, Settings
from toolbox.adapters.addresses import validate_http_url
from toolbox.definition import ToolDefinition
from toolbox.error_messages import format_suggestion
from toolbox.models import Credential, ImportBaseline, Tool
from toolbox.specs import CredentialSpec, ToolName

MAX_DEFINITION_BYTES = 1024 * 1024
MAX_JOURNAL_VALUE_LENGTH = 2000


class SaveResult(NamedTuple):
    """Tool names, grouped by what `save_tools` did with each tool."""

    created: list[str]
    changed: list[str]
    unchanged: list[str]


def parse_definition(values: dict[str, Any]) -> ToolDefinition:
    """Parse and validate a tool's `values`, or raise `ValidationError`.

    No database is used, so a large import can validate first and hold the journal lock only while it writes.
    """
    validation.reject_nul_characters(values)
    values = {key: value for key, value in values.items() if value is not None}
    if isinstance(values.get("method"), str) and values.get("protocol", "http") == "http":
        values["method"] = values["method"].upper()
    if len(msgspec.json.encode(values)) > MAX_DEFINITION_BYTES:
        raise ValidationError("", f"The tool definition exceeds the limit of {MAX_DEFINITION_BYTES // 2**20} MiB.")
    definition = ToolDefinition(values)
    definition.validate_fields()
    return definition


def parse_definitions(entries: list[dict[str, Any]] | tuple[dict[str, Any], ...]) -> dict[str, ToolDefinition]:
    """Parse a file's `tools` list. Return the definitions keyed by error path, such as `tools[0]`."""
    definitions = {}
    for index, values in enumerate(entries):
        with prefix_error_path(f"tools[{index}]"):
            definitions[f"tools[{index}]"] = parse_definition(values)
    config.reject_duplicates("tools", "name", [definition.spec.name for definition in definitions.values()])
    return definitions


def get_tool(name: str) -> Tool:
    """Return the tool named `name`, or raise a `not_found` problem that suggests similar names."""
    if tool := Tool.objects.filter(name=name).first():
        return tool
    suggestions = find_similar_names(name[:100], Tool.objects.values_list("name", flat=True))
    raise Problem("not_found", f"Tool {name[:100]} does not exist.", suggestions=suggestions)


def define_tool(values: dict[str, Any], actor: str) -> Tool:
    """Create a tool, or replace its entire definition."""
    definition = parse_definition(values)
    save_tools({"": definition}, actor)
    return get_tool(definition.spec.name)


@journal.write_transaction()
def update_tool(name: str, changes: dict[str, Any], actor: str) -> Tool:
    """Merge `changes` into a tool's definition. A value of None removes the key."""
    if changes.get("name", name) != name:
        raise ValidationError("name", "cannot be changed. Create a tool with the new name, and delete this one.")
    return define_tool(get_tool(name).values | changes, actor)


@journal.write_transaction()
def save_tools(definitions: Mapping[str, ToolDefinition], actor: str) -> SaveResult:
    """Create or update tools atomically. Each key of `definitions` is the path reported in that tool's errors."""
    rows, denied_networks = Tool.objects.in_bulk(field_name="name"), Settings.load_current().parse_deny_networks()
    credentials = {row.name: row.values for row in Credential.objects.all()}
    known_names = {*rows, *(definition.spec.name for definition in definitions.values())}
    result, new_tools, journal_entries = SaveResult([], [], []), [], []
    for error_path, definition in definitions.items():
        spec, row = definition.spec, rows.get(definition.spec.name)
        definition_json = definition.encode_values()
        if row and row.definition == definition_json and (row.set_by_file or actor != FILE_ACTOR):
            result.unchanged.append(spec.name)
            continue
        with prefix_error_path(error_path):
            definition.adapter.validate_address(denied_networks)
            validate_auth(definition, credentials)
            if spec.fallback and spec.fallback not in known_names:
                raise ValidationError("fallback", f"tool {spec.fallback} does not exist.")
        if row and row.set_by_file and actor != FILE_ACTOR:
            raise build_set_by_file_error(spec.name)
        tool_columns = {
            "definition": definition_json,
            "auth": spec.auth or "",
            "fallback": spec.fallback or "",
            "set_by_file": actor == FILE_ACTOR,
        }
        endpoint_columns = {
            "url": spec.endpoint,
            "protocol": spec.protocol,
            "max_concurrency": spec.max_concurrency,
            "rate_per_second": spec.rate_per_second,
        }
        if row:
            changes = journal.compute_changes(row.values, definition.values)
            Tool.objects.filter(pk=row.pk).update(**tool_columns)
            Endpoint.objects.filter(pk=row.endpoint_id).update(**endpoint_columns)
        else:
            changes = {}
            endpoint = Endpoint(
                agent_id=TOOL_PREFIX + spec.name, owner=TOOL_OWNER, supported_channels=["tool"], **endpoint_columns
            )
            new_tools.append(Tool(name=spec.name, endpoint=endpoint, **tool_columns))
        (result.changed if row else result.created).append(spec.name)
        journal_entries += _build_journal_entries(spec.name, "changed" if row else "created", actor, changes)
    Endpoint.objects.bulk_create([tool.endpoint for tool in new_tools])
    Tool.objects.bulk_create(new_tools)
    JournalEntry.objects.bulk_create(journal_entries)
    return result


@journal.write_transaction()
def save_import_baselines(baselines: Mapping[str, dict[str, Any]]) -> None:
    """Store the values that an OpenAPI import generated. `baselines` is keyed by tool name."""
    tool_ids = dict(Tool.objects.values_list("name", "pk"))
    rows = [
        ImportBaseline(tool_id=tool_ids[name], definition=msgspec.json.encode(values).decode())
        for name, values in baselines.items()
    ]
    ImportBaseline.objects.bulk_create(
        rows, update_conflicts=True, update_fields=["definition"], unique_fields=["tool"]
    )


@journal.write_transaction()
def delete_tools(names: list[str], actor: str) -> None:
    """Delete tools and their endpoints atomically. Fail if a remaining tool uses one as its fallback."""
    rows = [get_tool(name) for name in names]
    if dependent_tool := Tool.objects.filter(fallback__in=names).exclude(name__in=names).first():
        detail = f"Tool {dependent_tool.fallback} is the fallback of {dependent_tool}. Remove that reference first."
        raise Problem("invalid_request", detail)
    for row in rows:
        if row.set_by_file and actor != FILE_ACTOR:
            raise build_set_by_file_error(row.name)
        endpoint = row.endpoint
        endpoint.registered = False
        incidents.reconcile_incident(endpoint, incidents.DELETED)
        row.delete()
        endpoint.delete()
        JournalEntry.objects.bulk_create(_build_journal_entries(row.name, "deleted", actor, {}))


@journal.write_transaction()
def define_credential(name: str, spec: CredentialSpec, actor: str) -> Credential:
    """Create or replace a credential. If `spec` has neither `secret` nor `env`, keep the stored secret."""
    validation.convert_value(name, ToolName, path="name")
    spec.validate_fields()
    row = Credential.objects.filter(name=name).first() or Credential(name=name)
    if row.set_by_file and actor != FILE_ACTOR:
        raise build_set_by_file_error(name)
    if spec.env and actor != FILE_ACTOR:
        raise ValidationError(
            "env", "can be set only in relay.yaml, because it can read any environment variable of the relay."
        )
    if not (spec.secret or spec.env or (row.encrypted_secret and actor != FILE_ACTOR)):
        raise ValidationError("secret", "is required unless env is set." if actor == FILE_ACTOR else "is required.")
    if spec.token_url:
        validate_http_url("token_url", spec.token_url, Settings.load_current().parse_deny_networks())
    values = msgspec.to_builtins(msgspec.structs.replace(spec, secret=None))
    changes = journal.compute_changes(row.values, values)
    if spec.env or (spec.secret and spec.secret != crypto.decrypt_secret(row.encrypted_secret)):
        encrypted_secret = crypto.encrypt_secret(spec.secret) if spec.secret else ""
        if encrypted_secret != row.encrypted_secret:
            changes["secret"] = [
                "(hidden)" if ciphertext else None for ciphertext in (row.encrypted_secret, encrypted_secret)
            ]
        row.encrypted_secret = encrypted_secret
    if changes or row.set_by_file != (actor == FILE_ACTOR):
        event = "changed" if row.pk else "created"
        row.values, row.set_by_file = values, actor == FILE_ACTOR
        row.save()
        journal.record_entry(Topic.CREDENTIAL, name, event, actor, changes=changes)
    if changes.keys() & {"type", "query"} and actor != FILE_ACTOR:  # relay.yaml is checked after its tools are stored
        for tool in Tool.objects.filter(auth=name):
            validate_auth(ToolDefinition(tool.values), {name: values})
    return row


@journal.write_transaction()
def delete_credential(name: str, actor: str) -> None:
    row = Credential.objects.filter(name=name).first()
    if row is None:
        raise Problem("not_found", f"Credential {name[:100]} does not exist.")
    if row.set_by_file and actor != FILE_ACTOR:
        raise build_set_by_file_error(name)
    if dependent_tool := Tool.objects.filter(auth=name).first():
        detail = f"Credential {name} is the auth of the tool {dependent_tool}. Remove that reference first."
        raise Problem("invalid_request", detail)
    row.delete()
    journal.record_entry(Topic.CREDENTIAL, name, "deleted", actor)


def validate_auth(definition: ToolDefinition, credentials: Mapping[str, dict[str, Any]]) -> None:
    """Raise `ValidationError` unless the tool's `auth` names one of `credentials` that its adapter supports."""
    spec, supported_types = definition.spec, definition.adapter.credential_types
    if not spec.auth:
        return
    if spec.auth not in credentials:
        raise build_unknown_credential_error(spec.auth, credentials)
    tool = f"the {spec.protocol} tool {spec.name}"
    if (credential_type := credentials[spec.auth]["type"]) not in supported_types:
        supported = f"only {' or '.join(supported_types)}" if supported_types else "no credential"
        raise ValidationError("auth", f"credential {spec.auth} has type={credential_type}; {tool} accepts {supported}.")
    if credentials[spec.auth].get("query") and not definition.adapter.supports_query_auth:
        raise ValidationError("auth", f"credential {spec.auth} is a query parameter, which {tool} cannot send.")


def build_unknown_credential_error(name: str, known_names: Iterable[str]) -> ValidationError:
    return ValidationError("auth", f"credential {name[:100]} does not exist.{format_suggestion(name, known_names)}")


def _build_journal_entries(name: str, event: str, actor: str, changes: journal.Changes) -> list[JournalEntry]:
    abbreviated_changes = {
        key: [value if len(repr(value)) < MAX_JOURNAL_VALUE_LENGTH else "(long)" for value in old_and_new]
        for key, old_and_new in changes.items()
    }
    return [
        journal.build_entry(Topic.TOOL, name, event, actor, changes=abbreviated_changes),
        journal.build_entry(Topic.ENDPOINT, TOOL_PREFIX + name, f"tool_{event}", actor),
    ]
