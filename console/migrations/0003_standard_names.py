from django.db import migrations, models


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
        migrations.RenameField("finding", "followed_up_to", "last_acknowledged_id"),
        migrations.RenameModel("Visit", "LastViewed"),
        migrations.RenameField("lastviewed", "looked_at", "viewed_at"),
        migrations.RenameModel("Pulse", "WorkerHeartbeat"),
        migrations.RenameField("workerheartbeat", "at", "completed_at"),
        migrations.RenameField("finding", "usual", "baseline_p99"),
        migrations.RenameField("finding", "trend", "p99_history"),
        migrations.RenameField("finding", "trend_minutes", "history_bucket_minutes"),
        migrations.RenameField("finding", "last_call_id", "last_row_id"),
        migrations.AlterField(
            "finding",
            "kind",
            models.CharField(
                max_length=16,
                choices=[
                    ("no_provider", "No Provider"),
                    ("full", "Backlog Full"),
                    ("losing", "Failed Calls"),
                    ("failing", "Failed Attempts"),
                    ("dead_letters", "Dead Letters"),
                    ("too_slow", "Slow Tool"),
                    ("drift", "Latency Drift"),
                    ("last_provider", "Last Provider"),
                    ("in_doubt", "Unknown Outcome"),
                    ("timed_out", "Request Timeouts"),
                    ("behind", "Consumer Lag"),
                    ("throttled", "Throttled"),
                    ("old_version", "Unsupported Version"),
                    ("unprovided", "Unroutable"),
                    ("skew", "Load Skew"),
                ],
            ),
        ),
        migrations.RenameField("alert", "tries", "attempt_count"),
        # RenameField does not update the field names in a constraint.
        migrations.RemoveConstraint("alert", "one_alert_each"),
        migrations.RenameField("alert", "key", "deduplication_key"),
        migrations.AddConstraint(
            "alert", models.UniqueConstraint(fields=("deduplication_key", "destination"), name="one_alert_each")
        ),
    ]
