"""The current status of all endpoints, findings and pending approvals.

Only endpoints that may need attention are loaded in full, so a large fleet is cheap to read.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self, get_args

from django.db.models import Q
from django.utils import timezone

from agent_reach.wire.types import ChannelType
from console import formatting
from console.models import Finding
from console.queries import component_health
from console.severity import Severity
from protocols.mcp.approval_queries import PendingToolSummary, summarize_pending_tools
from registry import config
from registry.models import TOOL_PREFIX, CapabilityRequest, Endpoint


class StatusBadge(NamedTuple):
    label: str
    severity: Severity
    detail: str = ""


@dataclass(frozen=True)
class FleetStatus:
    """The status of the deployment at `now`.

    `attention_endpoints` holds, by agent id, each registered endpoint that is drained, leaving, stale, failing health
    checks or behind a breaker that is not closed.
    """

    now: datetime
    settings: config.Settings
    agent_ids: list[str]  # excludes tools
    tool_count: int
    attention_endpoints: dict[str, Endpoint]
    findings: list[Finding]
    capability_requests: list[CapabilityRequest]
    system_health: component_health.SystemHealth
    tool_requests: list[PendingToolSummary]

    @classmethod
    def load(cls, settings: config.Settings) -> Self:
        now = timezone.now()
        registered_endpoints = Endpoint.objects.filter(registered=True)
        is_recently_healthy = Q(health=Endpoint.Health.HEALTHY, checked_at__gte=now - settings.health_check.stale_after)
        is_unmonitored = Q(health=Endpoint.Health.UNKNOWN, health_check_url="", heartbeat_at=None)
        is_normal = (is_recently_healthy | is_unmonitored) & Q(
            failed_checks=0, breaker="closed", drained=False, leaving=False
        )
        needs_attention = ~is_normal
        for channel in get_args(ChannelType):
            needs_attention |= Q(**{f"secondary_breakers__{channel}__0__in": ["open", "half_open"]})
        all_agent_ids = list(registered_endpoints.values_list("agent_id", flat=True))
        agent_ids = [agent_id for agent_id in all_agent_ids if not agent_id.startswith(TOOL_PREFIX)]
        return cls(
            now,
            settings,
            agent_ids,
            len(all_agent_ids) - len(agent_ids),
            {
                endpoint.agent_id: endpoint
                for endpoint in registered_endpoints.filter(needs_attention).defer("metadata")
            },
            sorted(Finding.filter_active().order_by("raised_at", "id"), key=lambda finding: finding.sort_key),
            list(CapabilityRequest.objects.filter(status=CapabilityRequest.Status.PENDING).order_by("asked_at")),
            component_health.SystemHealth.load(now),
            summarize_pending_tools(),
        )

    @property
    def pending_tool_count(self) -> int:
        return sum(len(tool_request.names) for tool_request in self.tool_requests)

    @property
    def down_agent_ids(self) -> list[str]:
        return [agent_id for agent_id, endpoint in self.attention_endpoints.items() if endpoint.down_reason]

    @property
    def is_stale(self) -> bool:
        """Whether the health data is out of date, because Celery has stopped or a health check is overdue."""
        health_config = self.settings.health_check
        return self.system_health.is_celery_down or any(
            endpoint.is_health_stale(health_config, self.now) for endpoint in self.attention_endpoints.values()
        )

    def get_health_badge(self, endpoint: Endpoint) -> StatusBadge:
        health_config = self.settings.health_check
        if endpoint.removed:
            return StatusBadge("removed", Severity.NEUTRAL, "registration is blocked until it is restored")
        if not endpoint.registered:
            return StatusBadge("deregistered", Severity.NEUTRAL)
        if endpoint.is_health_stale(health_config, self.now):
            if endpoint.checked_at is None:
                return StatusBadge("stale", Severity.WARNING, "never checked")
            checked_text = formatting.format_time(endpoint.checked_at, with_seconds=True)
            return StatusBadge("stale", Severity.WARNING, f"{endpoint.health} at {checked_text}")
        if endpoint.health == Endpoint.Health.UNREACHABLE:
            detail = f"since {formatting.format_time(endpoint.health_since)}: {endpoint.health_reason}"
            return StatusBadge("unreachable", Severity.CRITICAL, detail)
        if endpoint.failed_checks:
            detail = f"{endpoint.failed_checks} of {health_config.unhealthy_after} checks failed"
            return StatusBadge(endpoint.health, Severity.WARNING, detail)
        if endpoint.health == Endpoint.Health.HEALTHY:
            return StatusBadge("healthy", Severity.OK)
        return StatusBadge(
            "unknown", Severity.NEUTRAL, "not checked yet" if endpoint.is_monitored else "no health check configured"
        )

    def get_breaker_badge(self, endpoint: Endpoint) -> StatusBadge:
        state = endpoint.get_primary_breaker_state(self.now)
        if state == "closed":
            tripped_breakers = {
                channel: status for channel, status in endpoint.breaker_statuses.items() if status.state != "closed"
            }
            detail = "; ".join(f"open on {channel}: {status.reason}" for channel, status in tripped_breakers.items())
            return StatusBadge("closed", Severity.WARNING if tripped_breakers else Severity.OK, detail)
        assert endpoint.breaker_since
        assert endpoint.breaker_trial_at
        since_text, next_probe_text = (
            formatting.format_time(timestamp, with_seconds=True)
            for timestamp in (endpoint.breaker_since, endpoint.breaker_trial_at)
        )
        if state == "open":
            detail = f"since {since_text}: {endpoint.breaker_reason}; next probe at {next_probe_text}"
            return StatusBadge("open", Severity.CRITICAL, detail)
        if endpoint.breaker == "open":
            detail = f"opened at {since_text}: {endpoint.breaker_reason}; the next call is the probe"
            return StatusBadge("half-open", Severity.WARNING, detail)
        return StatusBadge("half-open", Severity.WARNING, f"probing since {since_text}")
