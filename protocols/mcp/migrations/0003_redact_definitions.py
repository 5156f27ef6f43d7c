"""Redact the tool definitions that 0.1.0 stored as the server listed them.

Each gets the digest of its redacted listing, so an approved tool stays approved at the next health check.
"""

from collections import defaultdict
from hashlib import sha256
from typing import Any

import msgspec
from django.db import migrations

from reach_common import crypto
from reach_common.redaction import TextKind, redact_secrets
from reach_common.secret_forms import Secrets, collect_endpoint_secrets

LISTED_KEYS = "description", "input_schema", "output_schema"


def redact_definitions(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    secrets_by_address: dict[str, Secrets] = defaultdict(tuple)
    new_digests = {}  # by the tool's address and the old digest
    for replica in apps.get_model("mcp", "Replica").objects.using(alias).select_related("endpoint"):
        address = f"server:{replica.server}"
        secrets = collect_endpoint_secrets(crypto.decrypt_secret(replica.endpoint.sealed_token), replica.endpoint.url)
        secrets_by_address[address] += secrets
        for offering in replica.offerings.exclude(digest=""):
            if values := redact_definition(offering.definition, secrets):
                digest = sha256(msgspec.json.encode(values, order="sorted")).hexdigest()
                new_digests[address, offering.digest] = digest
                offering.definition, offering.digest = msgspec.json.encode(values).decode(), digest
                offering.save(update_fields=["definition", "digest"])

    tools = apps.get_model("toolbox", "Tool").objects.using(alias).filter(endpoint__url__startswith="server:")
    for tool in tools.select_related("endpoint"):
        address = tool.endpoint.url
        values = redact_definition(tool.definition, secrets_by_address[address]) or msgspec.json.decode(tool.definition)
        if (address, values.get("digest")) in new_digests:
            values["digest"] = new_digests[address, values["digest"]]
        tools.filter(pk=tool.pk).update(definition=msgspec.json.encode(values).decode())


def redact_definition(definition: str, secrets: Secrets) -> dict[str, Any] | None:
    """Return the redacted values of the JSON text `definition`, or None if it has no secret."""
    values = msgspec.json.decode(definition, type=dict[str, Any])
    redacted = values | {
        key: redact_secrets(values[key], secrets, TextKind.RESULT) for key in LISTED_KEYS if key in values
    }
    return None if redacted == values else redacted


class Migration(migrations.Migration):
    dependencies = [("mcp", "0002_replica_grouping")]

    operations = [migrations.RunPython(redact_definitions, migrations.RunPython.noop)]
