import time
from typing import Any

from django.db import migrations, models
from django.db.models import OuterRef, Q, Subquery, Sum
from django.db.models.functions import Coalesce, Length


def add_counter(model_name: str, name: str, field: "models.Field[Any, Any]", column_type: str) -> migrations.RunSQL:
    """On SQLite, AddField would rebuild the table, which then reuses the ids of deleted rows."""
    return migrations.RunSQL(
        f"ALTER TABLE messaging_{model_name} ADD COLUMN {name} {column_type} DEFAULT 0 NOT NULL",
        f"ALTER TABLE messaging_{model_name} DROP COLUMN {name}",
        state_operations=[migrations.AddField(model_name, name, field)],
    )


def fill_sizes(apps: Any, schema_editor: Any) -> None:
    subscriptions, deliveries, dead_letters, messages = (
        apps.get_model("messaging", name).objects for name in ("Subscription", "Delivery", "DeadLetter", "Message")
    )
    totals = deliveries.filter(subscription=OuterRef("pk")).values("subscription").annotate(total=Sum("size"))
    subscriptions.update(backlog_bytes=Coalesce(Subquery(totals.values("total")), 0))
    dead_letters.update(size=Subquery(messages.filter(pk=OuterRef("message")).values(size=Length("payload"))))


def fill_deadlines(apps: Any, schema_editor: Any) -> None:
    """Requests with no timely reply get their deadline. Those of a name with no live API key time out now."""
    asks, deliveries, messages = (apps.get_model("messaging", name).objects for name in ("Ask", "Delivery", "Message"))
    live_names = apps.get_model("registry", "ApiKey").objects.filter(revoked_at=None).values("name")
    now = time.time()
    asks.filter(reply=None, until__gt=now).exclude(message__publisher__in=live_names).update(until=now)
    unanswered = asks.filter(Q(reply=None) | Q(is_late=True)).values("message")
    for rows, field in ((messages, "pk"), (deliveries, "message")):
        deadline = Subquery(asks.filter(message=OuterRef(field)).values("until"))
        rows.filter(**{f"{field}__in": unanswered}).update(expires_at=deadline)


class Migration(migrations.Migration):
    dependencies = [("messaging", "0001_initial"), ("registry", "0002_first_rows")]

    operations = [
        add_counter("subscription", "backlog_bytes", models.BigIntegerField(db_default=0), "bigint"),
        add_counter("delivery", "shared_expiry_count", models.IntegerField(db_default=0), "integer"),
        add_counter("delivery", "isolated_expiry_count", models.IntegerField(db_default=0), "integer"),
        add_counter("deadletter", "size", models.IntegerField(db_default=0), "integer"),
        migrations.AddField("subscription", "shared_expiry_at", models.FloatField(null=True)),
        migrations.AddField("subscription", "handler", models.JSONField(null=True)),
        migrations.AddField("message", "expires_at", models.FloatField(null=True)),
        migrations.AddField("delivery", "expires_at", models.FloatField(null=True)),
        migrations.AlterField(
            "deadletter",
            "reason",
            models.CharField(
                choices=[
                    ("no_subscriber", "No Subscriber"),
                    ("max_attempts", "Max Attempts"),
                    ("hop_limit", "Hop Limit"),
                    ("forbidden", "Forbidden"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddIndex("deadletter", models.Index(fields=["owner", "size"], name="dead_letter_sizes")),
        migrations.AddIndex(
            "delivery",
            models.Index(
                condition=Q(expires_at__isnull=False), fields=["subscription", "expires_at"], name="deliveries_expiring"
            ),
        ),
        migrations.CreateModel(
            "ExpiredDelivery",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("size", models.PositiveIntegerField()),
                ("message", models.ForeignKey("messaging.message", models.DO_NOTHING, db_constraint=False)),
                (
                    "subscription",
                    models.ForeignKey("messaging.subscription", models.DO_NOTHING, db_constraint=False, db_index=False),
                ),
            ],
        ),
        migrations.RunPython(fill_sizes, migrations.RunPython.noop),
        migrations.RunPython(fill_deadlines, migrations.RunPython.noop),
    ]
