from typing import Any

from django.db import migrations, models
from django.utils import timezone

# Before `Incident.resolution` existed, these values of `Incident.ending` identified it. Any other was a recovery.
ENDINGS_BY_RESOLUTION = {
    "retired": ["it never came back, and was retired"],
    "withdrawn": [
        "an operator drained it",
        "an operator deleted it",
        "an operator removed it",
        "it is leaving",
        "it deregistered",
    ],
}


def set_incident_resolutions(apps: Any, schema_editor: Any) -> None:
    ended_incidents = apps.get_model("registry", "Incident").objects.exclude(ended_at=None)
    ended_incidents.update(resolution="recovered")
    for resolution, endings in ENDINGS_BY_RESOLUTION.items():
        ended_incidents.filter(ending__in=endings).update(resolution=resolution)


class Migration(migrations.Migration):
    # The data migrations of other apps use the old names, so they run first.
    dependencies = [
        ("a2a", "0002_redact_cards"),
        ("console", "0002_form_submission"),
        ("context", "0004_share_grants_and_usage"),
        ("mcp", "0003_redact_definitions"),
        ("messaging", "0002_isolation_expiry_and_quotas"),
        ("registry", "0005_redact_journal"),
        ("routing", "0002_usage_counter"),
        ("toolbox", "0003_baselines_from_journal"),
    ]

    operations = [
        migrations.AlterField("endpoint", "sealed_token", models.TextField(blank=True, db_column="sealed_token")),
        migrations.RenameField("endpoint", "sealed_token", "encrypted_token"),
        migrations.RenameField("endpoint", "side_breakers", "secondary_breakers"),
        migrations.RenameModel("Offer", "EndpointCapability"),
        migrations.RenameField("incident", "ended_spells", "ended_intervals"),
        migrations.RenameField("incident", "ended_seconds", "ended_downtime_seconds"),
        migrations.RenameField("incident", "lost_calls", "failed_calls"),
        migrations.RenameField("capabilityrequest", "passed_over", "excluded_by_operator"),
        migrations.RenameModel("Relay", "RelayInstance"),
        migrations.RenameField("relayinstance", "redis_is_away", "redis_unavailable"),
        migrations.AlterField(
            model_name="endpointcapability",
            name="capability",
            field=models.ForeignKey(
                null=True, on_delete=models.SET_NULL, related_name="endpoint_capabilities", to="registry.capability"
            ),
        ),
        migrations.AlterField(
            model_name="endpointcapability",
            name="endpoint",
            field=models.ForeignKey(
                on_delete=models.CASCADE, related_name="advertised_capabilities", to="registry.endpoint"
            ),
        ),
        # Labels and help texts
        migrations.AlterField(
            "apikey",
            "name",
            models.CharField(
                max_length=128,
                db_index=True,
                help_text="To rotate an API key, create a second one with the same name. Both work until revoked.",
            ),
        ),
        migrations.AlterField(
            "capability",
            "default_version",
            models.CharField(max_length=32, blank=True, help_text="Used for calls with no schema_version."),
        ),
        migrations.AlterField(
            "capability",
            "idempotent",
            models.BooleanField(
                default=False, help_text="A call can safely run twice, so the relay may retry it after a failure."
            ),
        ),
        migrations.AlterField(
            "capabilityrequest", "asked_at", models.DateTimeField("requested at", default=timezone.now)
        ),
        migrations.AlterField("capabilityrequest", "owner", models.CharField("API key", max_length=128, db_index=True)),
        migrations.AlterField(
            "endpoint",
            "drained",
            models.BooleanField(default=False, help_text="It receives no new calls. Calls in flight finish."),
        ),
        migrations.AlterField(
            "endpoint",
            "owner",
            models.CharField(max_length=128, db_index=True, help_text="The name of the API key that registered it."),
        ),
        migrations.AddField(
            "incident",
            "resolution",
            models.CharField(
                max_length=16,
                choices=[("recovered", "Recovered"), ("retired", "Retired"), ("withdrawn", "Withdrawn")],
                blank=True,
                default="",
                db_default="",
            ),
        ),
        migrations.RunPython(set_incident_resolutions, migrations.RunPython.noop),
    ]
