"""The plan of an import, and the result that it reports."""

from typing import Any

import msgspec

from toolbox.definition import ToolDefinition
from toolbox.import_export.merging import Difference

MAX_FORMATTED_LENGTH = 500
SET_BY_FILE_REASON = "A tool with this name is defined in relay.yaml. Edit it there."


class KeptEdit(msgspec.Struct):
    """A field where the tool keeps the operator's `value` instead of the `document` value.

    Either is omitted where the field is absent.
    """

    field: str
    value: Any = msgspec.UNSET
    document: Any = msgspec.UNSET


class ImportResult(msgspec.Struct):
    """The outcome of an import.

    `skipped` maps each skipped name to the reason. `shortened` lists the tools whose input schema was truncated, so
    that their deepest arguments are not validated.

    `changes`, `kept` and `warnings` are keyed by tool name. A warning reports that a credential is sent to a new
    origin, or is removed.
    """

    created: list[str]
    changed: list[str]
    unchanged: list[str]
    skipped: dict[str, str]
    shortened: list[str] = []
    changes: dict[str, list[Difference]] = {}
    kept: dict[str, list[KeptEdit]] = {}
    warnings: dict[str, str] = {}

    def format_changes(self) -> dict[str, list[str]]:
        return {
            name: [
                f"{change.field}: {_format_value(change.before)} -> {_format_value(change.after)}" for change in changes
            ]
            for name, changes in self.changes.items()
        }

    def format_kept_edits(self) -> dict[str, list[str]]:
        return {
            name: [
                f"{edit.field}: {_format_value(edit.value)}, where the document has {_format_value(edit.document)}"
                for edit in edits
            ]
            for name, edits in self.kept.items()
        }


class ImportPlan(msgspec.Struct):
    """What an import will write and report, computed before the journal lock is taken."""

    definitions: dict[str, ToolDefinition] = {}  # keyed by the path reported in errors
    baselines: dict[str, dict[str, Any]] = {}
    kept_edits: dict[str, list[KeptEdit]] = {}
    skipped: dict[str, str] = {}
    shortened: list[str] = []


def _format_value(value: Any) -> str:
    if value is msgspec.UNSET:
        return "(unset)"
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= MAX_FORMATTED_LENGTH else f"{text[:MAX_FORMATTED_LENGTH]}…"
