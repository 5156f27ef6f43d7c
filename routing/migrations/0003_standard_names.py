from functools import partial
from typing import Any

from django.db import migrations


def rename_permissions(old_model: str, new_model: str, apps: Any, schema_editor: Any) -> None:
    """Keep the call log permissions of users and groups. A permission's codename contains its model's name."""
    database = schema_editor.connection.alias
    content_types = apps.get_model("contenttypes", "ContentType").objects.using(database)
    content_types.filter(app_label="routing", model=old_model).update(model=new_model)
    permissions = apps.get_model("auth", "Permission").objects.using(database).filter(content_type__app_label="routing")
    for action in ("add", "change", "delete", "view"):
        permissions.filter(codename=f"{action}_{old_model}").update(codename=f"{action}_{new_model}")


class Migration(migrations.Migration):
    # The data migrations of other apps use the old names, so they run first.
    dependencies = [
        ("auth", "0012_alter_user_first_name_max_length"),
        ("contenttypes", "0002_remove_content_type_name"),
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
        migrations.RunPython(
            partial(rename_permissions, "loggedcall", "calllogentry"),
            partial(rename_permissions, "calllogentry", "loggedcall"),
        ),
        migrations.RenameModel("LoggedCall", "CallLogEntry"),
        migrations.RenameModel("Fault", "FailedAttempt"),
        migrations.RenameModel("SessionPin", "SessionAffinity"),
        migrations.RenameModel("Claim", "IdempotencyRecord"),
        migrations.RenameIndex(
            model_name="calllogentry",
            new_name="routing_cal_caller_3ced7d_idx",
            old_name="routing_log_caller_2e1d55_idx",
        ),
        migrations.RenameIndex(
            model_name="calllogentry",
            new_name="routing_cal_capabil_19f20d_idx",
            old_name="routing_log_capabil_883a0b_idx",
        ),
        migrations.RenameIndex(
            model_name="calllogentry",
            new_name="routing_cal_agent_i_3b7b47_idx",
            old_name="routing_log_agent_i_3d34c2_idx",
        ),
        migrations.RenameIndex(
            model_name="calllogentry",
            new_name="routing_cal_outcome_521eae_idx",
            old_name="routing_log_outcome_e1a253_idx",
        ),
        migrations.RenameIndex(
            model_name="failedattempt",
            new_name="routing_fai_agent_i_f6ee06_idx",
            old_name="routing_fau_agent_i_e182b3_idx",
        ),
        migrations.RenameIndex(
            model_name="failedattempt",
            new_name="routing_fai_capabil_23d92f_idx",
            old_name="routing_fau_capabil_6c6d79_idx",
        ),
    ]
