"""Findings for capabilities and versions that have too few providers, or none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from django.db.models import Max, Sum
from django.utils import timezone

from console.formatting import (
    format_count,
    format_counts,
    format_list,
)
from console.models import Finding
from console.queries.providers import Provider, Providers
from reach_common.errors import find_similar_names
from registry.models import Capability, CapabilityRequest, Endpoint, EndpointCapability
from routing.observability import stats_queries
from routing.observability.stats_queries import DAY, Kind, Period

MAX_FINDINGS_PER_KIND = 50


def iter_findings(providers: Providers) -> Iterator[Finding]:
    yield from _iter_shortage_findings(providers)
    calls_without_provider: defaultdict[str, Counter[str]] = defaultdict(Counter)
    version_rejections: defaultdict[tuple[str, str], dict[str, tuple[int, datetime]]] = defaultdict(dict)
    rows = stats_queries.query_rows(Kind.REFUSAL, Period.HOUR, timezone.now() - DAY)
    grouped_rows = rows.values_list("capability", "version", "caller").annotate(calls=Sum("count"), last=Max("start"))
    for capability, version, caller, call_count, last_at in grouped_rows.order_by("-calls"):
        if version:
            version_rejections[capability, version][caller] = call_count, last_at
        else:
            calls_without_provider[capability][caller] += call_count
    if calls_without_provider:
        yield from _iter_unroutable_findings(calls_without_provider, providers)
    for (capability, version), callers in list(version_rejections.items())[:MAX_FINDINGS_PER_KIND]:
        yield from _iter_unsupported_version_findings(capability, version, callers, providers.get(capability, []))


def _iter_shortage_findings(providers: Providers) -> Iterator[Finding]:
    # An endpoint that failed overnight is retired by morning. It still counts as missing until a new one registers.
    retired_providers = EndpointCapability.objects.filter(
        endpoint__registered=False,
        endpoint__health=Endpoint.Health.UNREACHABLE,
        endpoint__drained=False,
        endpoint__removed=False,
        endpoint__health_since__gt=timezone.now() - 3 * DAY,
        capability__isnull=False,
    )
    unreplaced_providers: defaultdict[str, list[str]] = defaultdict(list)
    if retired_rows := list(
        retired_providers.values_list("capability__name", "endpoint__agent_id", "endpoint__health_since")
    ):
        registered_providers = (
            EndpointCapability.objects.filter(endpoint__registered=True).order_by().values_list("capability__name")
        )
        last_joined_at = dict(registered_providers.annotate(at=Max("endpoint__created_at")))
        for name, agent_id, unreachable_since in retired_rows:
            if name not in last_joined_at or last_joined_at[name] < unreachable_since - stats_queries.MINUTE:
                unreplaced_providers[name].append(f"{agent_id} was retired as unreachable")

    for name in providers.keys() | unreplaced_providers.keys():
        pool = providers.get(name, [])
        ready_ids = [provider.agent_id for provider in pool if not provider.unavailable_reason]
        unavailable_reasons = [
            *(f"{provider.agent_id} {provider.unavailable_reason}" for provider in pool if provider.unavailable_reason),
            *unreplaced_providers[name],
        ]
        if not ready_ids:
            title, kind, evidence_prefix = f"{name} has no healthy provider", Finding.Kind.NO_PROVIDER, ""
        elif len(ready_ids) == 1 and unavailable_reasons:
            title, kind = f"{name} has only one healthy provider", Finding.Kind.LAST_PROVIDER
            evidence_prefix = f"Only {ready_ids[0]} is available: "
        else:
            continue
        yield Finding(
            kind=kind,
            capability=name,
            title=title,
            evidence=f"{evidence_prefix}{format_list(unavailable_reasons)}.",
        )


def _iter_unroutable_findings(calls_by_tag: dict[str, Counter[str]], providers: Providers) -> Iterator[Finding]:
    canonical_names = {alias or name: name for name, alias in Capability.objects.values_list("name", "aliases__name")}
    canonical_names |= {name: name for name in canonical_names.values()}
    pending_tags = set(CapabilityRequest.objects.filter(status="pending").values_list("tag", flat=True))
    for tag in [tag for tag in calls_by_tag if canonical_names.get(tag) not in providers][:MAX_FINDINGS_PER_KIND]:
        if tag in pending_tags:
            cause = "An agent has registered it, and approval is pending."
        elif tag in canonical_names:
            cause = "The capability exists, but no endpoint is registered for it."
        else:
            cause = "No such capability exists." + "".join(
                f" Closest match: {similar_name}." for similar_name in find_similar_names(tag, canonical_names)[:1]
            )
        yield Finding(
            kind=Finding.Kind.UNROUTABLE,
            capability=tag,
            title=f"{tag} is being called but has no provider",
            evidence=f"{_format_rejections(calls_by_tag[tag])} {cause}",
        )


def _iter_unsupported_version_findings(
    capability: str, version: str, callers: dict[str, tuple[int, datetime]], pool: list[Provider]
) -> Iterator[Finding]:
    supported_versions = sorted({provider_version for provider in pool for provider_version in provider.versions})
    if version in supported_versions:
        return
    success_rows = stats_queries.query_rows(
        Kind.ROUTE, Period.HOUR, timezone.now() - DAY, capability=capability, outcome="ok"
    )
    last_success_at = dict(success_rows.values_list("caller").annotate(last=Max("start")))
    # A caller has upgraded once it has had a full hour of successful calls with no rejection.
    rejected_calls = {
        caller: call_count
        for caller, (call_count, last_rejected_at) in callers.items()
        if last_success_at.get(caller, last_rejected_at) - last_rejected_at < 2 * stats_queries.HOUR
    }
    if rejected_calls:
        supported_text = (
            f"Supported versions: {format_list(supported_versions)}."
            if supported_versions
            else "No version is supported."
        )
        yield Finding(
            kind=Finding.Kind.UNSUPPORTED_VERSION,
            capability=capability,
            version=version,
            title=f"Unsupported version {version} of {capability} requested by {format_list(rejected_calls, 3)}",
            evidence=f"{_format_rejections(Counter(rejected_calls))} {supported_text}",
        )


def _format_rejections(calls_by_caller: Counter[str]) -> str:
    count_text = format_count(calls_by_caller.total(), "call")
    return f"{count_text} rejected in the last 24 h, from {format_counts(calls_by_caller)}."
