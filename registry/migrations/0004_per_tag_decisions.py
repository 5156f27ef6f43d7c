"""Convert decisions that applied to every name of a capability into decisions for one tag, and count endpoints."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

from django.db import migrations
from django.db.models import Count


def load_provides(apps: Any) -> dict[str, list[str]]:
    """Return the `provides` patterns of each API key name that has a live API key."""
    provides: defaultdict[str, list[str]] = defaultdict(list)
    for api_key in apps.get_model("registry", "ApiKey").objects.filter(revoked_at=None):
        provides[api_key.name] += ["*"] if api_key.role == "admin" else api_key.grants.get("provides", [])
    settings = apps.get_model("registry", "Settings").objects.get()
    for agent in (settings.set_by_operator | settings.set_by_file).get("agents", []):
        if agent["name"] in provides:
            provides[agent["name"]] += agent.get("provides", [])
    return dict(provides)


def convert_decisions(apps: Any, schema_editor: Any) -> None:
    """Keep every served offer served, unless its own tag was rejected. Serve those that another tag's decision blocked."""
    requests = apps.get_model("registry", "CapabilityRequest").objects
    offers = apps.get_model("registry", "Offer").objects
    journal = apps.get_model("registry", "JournalEntry").objects
    provides = load_provides(apps)

    orphaned = requests.filter(status="pending").exclude(owner__in=provides)
    orphaned.filter(passed_over=True).update(status="closed")
    orphaned.delete()

    for capability in apps.get_model("registry", "Capability").objects.all():
        aliases = set(capability.aliases.values_list("name", flat=True))
        candidates = offers.filter(tag__in={capability.name, *aliases}, endpoint__owner__in=provides)
        for owner, tag in set(candidates.values_list("endpoint__owner", "tag")):
            group = offers.filter(endpoint__owner=owner, tag=tag)
            request = requests.filter(owner=owner, tag=tag).first()
            is_granted = any(pattern in aliases or fnmatchcase(capability.name, pattern) for pattern in provides[owner])
            if request and request.status == "rejected":
                served = None
            elif is_granted and not (request and request.passed_over):
                served = capability
                requests.filter(owner=owner, tag=tag, status="pending").delete()
            elif group.filter(capability=capability).exists():
                served = capability
                approval = {"status": "approved", "capability": capability, "passed_over": False}
                requests.update_or_create(owner=owner, tag=tag, defaults=approval)
            else:
                continue
            for agent_id in group.exclude(capability=served).values_list("endpoint__agent_id", flat=True):
                journal.create(
                    topic="endpoint",
                    subject=agent_id,
                    event="serving" if served else "not_serving",
                    actor="relay",
                    reason="a decision now applies only to the tag that it names",
                    changes={tag: [None, capability.name] if served else [capability.name, None]},
                )
            group.update(capability=served)


def count_endpoints(apps: Any, schema_editor: Any) -> None:
    counts = apps.get_model("registry", "Endpoint").objects.order_by().values_list("owner").annotate(Count("pk"))
    usage = apps.get_model("registry", "RegistryUsage").objects
    for owner, count in counts:
        usage.update_or_create(owner=owner, defaults={"endpoint_count": count})


class Migration(migrations.Migration):
    dependencies = [("registry", "0003_removal_and_usage")]
    operations = [
        migrations.RunPython(convert_decisions, migrations.RunPython.noop),
        migrations.RunPython(count_endpoints, migrations.RunPython.noop),
    ]
