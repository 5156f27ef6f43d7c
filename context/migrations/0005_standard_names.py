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
        migrations.RemoveIndex("toolcall", "open_calls"),
        migrations.RenameField("context", "newest_user", "last_user_position"),
        migrations.RenameField("context", "summary_held_until", "summary_locked_until"),
        migrations.RenameField("context", "summary_failures", "summary_failure_count"),
        migrations.RenameField("context", "budget", "window_max_tokens"),
        migrations.RenameField("context", "room", "window_available_tokens"),
        migrations.RenameField("context", "summarized", "summarized_position"),
        migrations.RenameField("message", "note", "truncated_body"),
        migrations.RenameField("message", "mended", "normalized_body"),
        migrations.RenameField("block", "note_tokens", "truncated_tokens"),
        migrations.RenameField("toolcall", "given_id", "original_id"),
        migrations.RenameModel("Receipt", "AppendIdempotencyRecord"),
        migrations.RenameField("appendidempotencyrecord", "first", "first_position"),
        migrations.RenameModel("Value", "StateVersion"),
        migrations.RenameField("summary", "asked_tokens", "requested_tokens"),
        migrations.RenameField("summary", "through", "last_position"),
        migrations.AddIndex(
            model_name="toolcall",
            index=models.Index(
                condition=models.Q(("is_answered", False)), fields=["context", "original_id"], name="open_calls"
            ),
        ),
    ]
