from collections import Counter

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def classify_replicas(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Record how each replica got its server. No replica changes server, so every pool keeps its members."""
    replicas = apps.get_model("mcp", "Replica").objects.using(schema_editor.connection.alias)
    rows = list(replicas.values_list("pk", "server", "endpoint__metadata"))
    pool_sizes = Counter(server for _, server, _ in rows)
    for pk, server, metadata in rows:
        if metadata.get("server"):
            replicas.filter(pk=pk).update(grouping="explicit")
        elif pool_sizes[server] > 1:
            replicas.filter(pk=pk).update(grouping="inferred")


class Migration(migrations.Migration):
    dependencies = [("mcp", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="replica",
            name="grouping",
            field=models.CharField(
                choices=[("explicit", "Explicit"), ("standalone", "Standalone"), ("inferred", "Inferred")],
                default="standalone",
                max_length=16,
            ),
        ),
        migrations.AddField(model_name="replica", name="quota_error", field=models.TextField(blank=True)),
        migrations.AddField(model_name="offering", name="is_preapproved", field=models.BooleanField(default=False)),
        migrations.RunPython(classify_replicas, migrations.RunPython.noop),
    ]
