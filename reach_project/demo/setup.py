"""Creates the demo's capabilities and API keys, and formats its start-up message."""

import json
import shlex

from django.utils import timezone
from msgspec.structs import asdict

from agent_reach.dispatch.pool import HealthPriority
from reach_project.demo import tools
from registry import journal
from registry.actions.capabilities import SchemaVersionSpec, define_capability, publish_version
from registry.actions.keys import ApiKeySpec, create_api_key, revoke_api_key
from registry.auth.grants import Grants
from registry.config import CapabilitySpec
from registry.models import ApiKey, Capability
from routing.table import RoutingTable

ACTOR = "the demo"
GRANTS_BY_KEY_NAME = {
    "demo": Grants(
        reaches=("answer", "retrieval", "summarize", "search", "word_count", "translate"),
        tools=("demo_*",),
        produces=("question.asked", "text.count"),
    ),
    "demo-answerer": Grants(
        provides=("answer",),
        reaches=("retrieval", "summarize"),
        subscribes=("question.asked",),
        produces=("answer.given",),
    ),
    "demo-retriever": Grants(provides=("retrieval",)),
    "demo-summarizer": Grants(provides=("summarize",), subscribes=("text.count",), produces=("text.count.reply",)),
    "demo-nightly-job": Grants(reaches=("retrieval", "translate"), subscribes=("answer.*",)),
}
CAPABILITIES = [
    # The default balancer would move calls off the failing retriever before its breaker had enough failures to open.
    CapabilitySpec(
        "retrieval",
        "Searches for passages that match a query",
        idempotent=True,
        default_version="1",
        policy={"balancer": "weighted"},
    ),
    CapabilitySpec("summarize", "Picks the key sentence of a text", idempotent=True),
    CapabilitySpec("answer", "Answers a question, by way of retrieval and summarize", idempotent=True),
]
QUERY_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
STARTED_AT = timezone.now()


@journal.write_transaction()
def install_demo() -> dict[str, str]:
    """Create missing capabilities and tools, replace the demo's API keys, and return their secrets by name."""
    for spec in CAPABILITIES:
        if not Capability.objects.filter(name=spec.name).exists():
            define_capability(spec, ACTOR)
            if spec.default_version:
                publish_version(spec.name, SchemaVersionSpec("1", QUERY_SCHEMA), ACTOR)
    tools.install_tools(ACTOR)
    previous_keys = list(ApiKey.objects.filter(name__in=GRANTS_BY_KEY_NAME, revoked_at=None))
    secrets = {
        name: create_api_key(ApiKeySpec(name, **asdict(grants)), ACTOR)[1]
        for name, grants in GRANTS_BY_KEY_NAME.items()
    }
    for key in previous_keys:
        revoke_api_key(key.pk, ACTOR)
    return secrets


def is_demo_ready(table: RoutingTable) -> bool:
    """Return whether the example curl command would succeed."""
    pool = table.pools.get("retrieval")
    hosts = [member.host for member in pool.members.values()] if pool else []
    return any(
        host.health_priority is HealthPriority.READY and host.endpoint.registered_at > STARTED_AT.timestamp()
        for host in hosts
    )


def format_instructions(relay_url: str, api_key: str) -> str:
    body = json.dumps({"capability": "retrieval", "payload": {"query": "when does a breaker open?"}})
    curl_command = f"curl -s {relay_url}/api/reach -H 'Authorization: Bearer {api_key}' -d {shlex.quote(body)}"
    hint = "Watch the console: retriever-3 soon trips its breaker, and after 2 minutes summarizer-1 slows down."
    return f"\nReach a demo agent:\n\n  {curl_command}\n\n{hint}\n"
