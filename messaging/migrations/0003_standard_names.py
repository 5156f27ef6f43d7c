from django.db import migrations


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
        migrations.RenameField("subscription", "tended_at", "maintained_at"),
        migrations.RenameModel("Line", "OrderingKeyCursor"),
        migrations.RenameField("orderingkeycursor", "moved_at", "updated_at"),
        migrations.RenameField("orderingkeycursor", "head", "head_id"),
        migrations.RenameField("orderingkeycursor", "due", "next_sequence"),
        migrations.RenameModel("Ask", "PendingRequest"),
        migrations.RenameField("pendingrequest", "until", "deadline"),
    ]
