"""Reconstructs each tool as it was created, so that a later import can tell an operator's edits from the document's.

The journal does not say whether an import or an operator made a change, so every change counts as an edit.
"""

import json
from typing import Any

from django.db import migrations

OPERATOR_KEYS = ("auth", "output_filter", "idempotent", "policy", "fallback", "max_concurrency", "rate_per_second")


def create_baselines(apps: Any, schema_editor: Any) -> None:
    baseline_model = apps.get_model("toolbox", "ImportBaseline")
    entries = apps.get_model("registry", "JournalEntry").objects.filter(topic="tool").order_by("id")
    original_values: dict[str, dict[str, Any]] = {}  # by tool name, then by key: the value before its first change
    for name, event, changes in entries.values_list("subject", "event", "changes").iterator():
        if event == "created":
            original_values[name] = {}
        elif event == "changed" and name in original_values:
            for key, (before, _) in changes.items():
                original_values[name].setdefault(key, before)

    for tool in apps.get_model("toolbox", "Tool").objects.filter(set_by_file=False).iterator(chunk_size=100):
        if tool.name not in original_values:
            continue
        values = json.loads(tool.definition) | original_values[tool.name]
        if values.get("protocol") not in (None, "http"):
            continue
        # The journal's placeholder for a large value stays: it equals no real value, so all of that key is kept.
        values = {key: value for key, value in values.items() if value is not None}
        values["endpoint"] = values["endpoint"].partition("?")[0]  # a query may hold a secret, and is the operator's
        headers = values["headers"] if isinstance(values.get("headers"), dict) else {}
        headers = {name: value for name, value in headers.items() if name.lower() == "content-type"}
        baseline = {key: value for key, value in values.items() if key not in OPERATOR_KEYS} | {"headers": headers}
        baseline_model.objects.create(tool=tool, definition=json.dumps(baseline))


class Migration(migrations.Migration):
    dependencies = [("toolbox", "0002_import_baseline"), ("registry", "0002_first_rows")]
    run_before = [("registry", "0005_redact_journal")]  # a redacted value would count as an edit
    operations = [migrations.RunPython(create_baselines, migrations.RunPython.noop)]
