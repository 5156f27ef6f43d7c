"""Redact the URLs that 0.1.0 wrote whole to the journal. Every other part of a row is kept."""

from typing import Any

from django.db import migrations

from reach_common.redaction import redact_changes, redact_secrets

BATCH_SIZE = 1000


def redact_journal(apps: Any, schema_editor: Any) -> None:
    entries = apps.get_model("registry", "JournalEntry").objects.using(schema_editor.connection.alias)
    last_id = 0
    while batch := list(entries.filter(pk__gt=last_id).order_by("pk")[:BATCH_SIZE]):
        for entry in batch:
            reason, changes = redact_secrets(entry.reason), redact_changes(entry.changes)
            if (reason, changes) != (entry.reason, entry.changes):
                entries.filter(pk=entry.pk).update(reason=reason, changes=changes)
        last_id = batch[-1].pk


class Migration(migrations.Migration):
    dependencies = [
        # Every migration that renames a model follows this one. Django renames its content type too, and can reverse
        # that only if the migration state has the current ContentType.
        ("contenttypes", "0002_remove_content_type_name"),
        ("registry", "0004_per_tag_decisions"),
    ]

    operations = [migrations.RunPython(redact_journal, migrations.RunPython.noop)]
