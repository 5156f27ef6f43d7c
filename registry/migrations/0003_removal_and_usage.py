import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0002_first_rows"),
    ]

    operations = [
        migrations.CreateModel(
            name="EndpointTombstone",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("agent_id", models.CharField(max_length=128)),
                ("owner", models.CharField(max_length=128)),
            ],
        ),
        migrations.CreateModel(
            name="RegistryUsage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("owner", models.CharField(max_length=128, unique=True)),
                ("endpoint_count", models.IntegerField(default=0)),
                ("window_started_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("change_count", models.BigIntegerField(default=0)),
                ("breaker_transition_count", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.AddField(
            model_name="capability",
            name="default_is_provisional",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="endpoint",
            name="register_on_restore",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="endpoint",
            name="removed",
            field=models.BooleanField(db_default=False, default=False, help_text="Its registrations are refused."),
        ),
        migrations.AlterField(
            model_name="capabilityrequest",
            name="status",
            field=models.CharField(
                choices=[
                    ("pending", "Pending"),
                    ("approved", "Approved"),
                    ("rejected", "Rejected"),
                    ("closed", "Closed"),
                ],
                default="pending",
                max_length=16,
            ),
        ),
        migrations.AddIndex(
            model_name="endpoint",
            index=models.Index(
                condition=models.Q(("registered", False)), fields=["owner", "registered_at"], name="deregistered"
            ),
        ),
        migrations.AddConstraint(
            model_name="endpointtombstone",
            constraint=models.UniqueConstraint(fields=("agent_id", "owner"), name="one_tombstone_per_owner"),
        ),
    ]
