"""Keeps existing shares working, and counts existing contexts against their owners' quotas."""

from collections import Counter, defaultdict
from typing import Any

from django.db import migrations
from django.db.models import OuterRef, Subquery, Sum
from django.db.models.functions import Coalesce, Length

ROW_OVERHEAD_BYTES = 256


def grant_context_owners(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    contexts = apps.get_model("context", "Context").objects.using(database).filter(name__isnull=False)
    owners_by_recipient = defaultdict(set)
    for owner, shared_with in contexts.values_list("owner", "shared_with").iterator():
        for recipient in shared_with:
            owners_by_recipient[recipient].add(owner)
    for key in apps.get_model("registry", "ApiKey").objects.using(database).filter(revoked_at=None):
        if owners := sorted(owners_by_recipient[key.name]):
            key.grants["context_owners"] = owners
            key.save(update_fields=["grants"])
            apps.get_model("registry", "JournalEntry").objects.using(database).create(
                topic="key",
                subject=key.name,
                event="scoped",
                actor="relay",
                reason=f"key {key.pk}: the upgrade to 0.2.0 kept its shared contexts",
                changes={"context_owners": [None, owners]},
            )


def count_usage(apps: Any, schema_editor: Any) -> None:
    """Sizes are in characters, which both databases can count without loading the text."""
    database = schema_editor.connection.alias

    def sum_sizes(model_name: str, *columns: str) -> Coalesce:
        row_size = sum((Coalesce(Length(column), 0) for column in columns), ROW_OVERHEAD_BYTES)
        rows = apps.get_model("context", model_name).objects.filter(context=OuterRef("pk")).values("context")
        return Coalesce(Subquery(rows.annotate(total=Sum(row_size)).values("total")), 0)

    contexts = apps.get_model("context", "Context").objects.using(database).filter(name__isnull=False)
    contexts.update(size_bytes=sum_sizes("Message", "body", "mended", "note") + sum_sizes("Value", "text"))
    usage = Counter[tuple[str, str]]()
    for owner, size_bytes in contexts.values_list("owner", "size_bytes").iterator():
        usage.update({(owner, "contexts"): 1, (owner, "context_bytes"): size_bytes})
    counter_model = apps.get_model("routing", "UsageCounter")
    counter_model.objects.using(database).bulk_create(
        counter_model(owner=owner, resource=resource, bucket=0, amount=amount)
        for (owner, resource), amount in usage.items()
    )


class Migration(migrations.Migration):
    dependencies = [
        ("context", "0003_ids_per_owner"),
        ("registry", "0002_first_rows"),
        ("routing", "0002_usage_counter"),
    ]

    operations = [migrations.RunPython(grant_context_owners), migrations.RunPython(count_usage)]
