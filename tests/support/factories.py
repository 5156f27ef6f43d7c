"""Writes endpoints and their history directly to the active deployment's database."""

import random
from datetime import timedelta

from django.utils import timezone

from agent_reach.dispatch.histogram import Histogram
from agent_reach.wire.types import Registration
from registry.actions.capabilities import define_capability
from registry.actions.endpoints import register_endpoint
from registry.actions.keys import ApiKeySpec, create_api_key
from registry.auth.grants import ALL_GRANTS
from registry.auth.key_cache import Caller
from registry.config import CapabilitySpec
from registry.models import ApiKey, Endpoint, JournalEntry
from routing.observability import stats_store

OWNER = Caller("owner", "admin", ALL_GRANTS)
ENDPOINT_AGE = timedelta(days=40)


def create_endpoints(capability, *agent_ids, **fields):
    """Define `capability` and register its endpoints. Every endpoint and journal entry is then ENDPOINT_AGE old."""
    if not ApiKey.objects.filter(name=OWNER.name).exists():
        create_api_key(ApiKeySpec(OWNER.name, "admin"), "a test")
    define_capability(CapabilitySpec(capability), "a test")
    for agent_id in agent_ids:
        register_endpoint(Registration(agent_id, [capability], url="http://127.0.0.1:1/", **fields), OWNER)
    Endpoint.objects.update(created_at=timezone.now() - ENDPOINT_AGE)
    JournalEntry.objects.update(at=timezone.now() - ENDPOINT_AGE)


def store_statistics(
    kind, count, capability="", agent_id="", caller="caller", version="", outcome="ok", age=timedelta()
):
    stats_key = kind, capability, agent_id, caller, version, outcome
    stats_store.store_records([(timezone.now() - age, stats_key, Histogram.from_latencies([0.1] * count))])


def generate_latency_histogram(rng: random.Random, count, median, sigma):
    return Histogram.from_latencies(median * rng.lognormvariate(0, sigma) for _ in range(count))
