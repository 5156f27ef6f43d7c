from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("context", "0002_summary_asked_tokens"),
    ]

    operations = [
        migrations.AddField(
            model_name="context",
            name="size_bytes",
            field=models.BigIntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="context",
            name="name",
            field=models.CharField(max_length=128, null=True),
        ),
        migrations.AddConstraint(
            model_name="context",
            constraint=models.UniqueConstraint(fields=("name", "owner"), name="one_context_per_name_and_owner"),
        ),
    ]
