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
        migrations.RenameModel("Card", "AgentCard"),
        migrations.RenameModel("ContextPin", "ContextAffinity"),
        migrations.RenameField("contextaffinity", "is_chosen", "has_context_alias"),
        migrations.RenameModel("TaskPin", "TaskAffinity"),
        migrations.RenameField("taskaffinity", "is_chosen", "has_context_alias"),
        migrations.RenameIndex(
            model_name="taskaffinity",
            new_name="a2a_taskaff_owner_ce2c5a_idx",
            old_name="a2a_taskpin_owner_b03a31_idx",
        ),
    ]
