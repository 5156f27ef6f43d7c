"""Redact the cards that 0.1.0 stored as the agent sent them. A health check never replaces their text."""

from typing import Any

from django.db import migrations

from reach_common import crypto
from reach_common.redaction import TextKind, redact_secrets
from reach_common.secret_forms import collect_endpoint_secrets


def redact_cards(apps: Any, schema_editor: Any) -> None:
    cards = apps.get_model("a2a", "Card").objects.using(schema_editor.connection.alias)
    for card in cards.select_related("endpoint"):
        endpoint, interfaces = card.endpoint, card.profile["interfaces"]
        urls = endpoint.health_check_url, *(interface["url"] for interface in interfaces.values())
        secrets = collect_endpoint_secrets(crypto.decrypt_secret(endpoint.sealed_token), *urls)
        for field in ("skills", "extensions"):
            # The keys are the relay's own field names.
            card.profile[field] = [
                {name: redact_secrets(value, secrets, TextKind.RESULT) for name, value in item.items()}
                for item in card.profile[field]
            ]
        card.save(update_fields=["profile"])


class Migration(migrations.Migration):
    dependencies = [("a2a", "0001_initial")]

    operations = [migrations.RunPython(redact_cards, migrations.RunPython.noop)]
