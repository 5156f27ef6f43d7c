"""Recent incidents, cleared findings and new providers. Loaded once, then filtered by each user's last visit."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import F

from console.models import Finding
from registry.models import TOOL_OWNER, Endpoint, Incident
from routing.observability.stats_queries import MINUTE

MAX_ITEMS_PER_KIND = 100


class RecentActivity(NamedTuple):
    incidents: tuple[Incident, ...]
    cleared_findings: tuple[Finding, ...]
    new_providers: tuple[Endpoint, ...]

    @classmethod
    def load(cls) -> "RecentActivity":
        cleared_findings = Finding.objects.filter(cleared_at__gt=F("raised_at") + 5 * MINUTE, dismissed_at=None)
        # A provider shortage only duplicates the incident that caused it, which is already listed.
        cleared_findings = cleared_findings.exclude(kind__in=[Finding.Kind.NO_PROVIDER, Finding.Kind.LAST_PROVIDER])
        incidents = Incident.objects.defer("ended_intervals").order_by(
            F("ended_at").desc(nulls_first=True), "-began_at", "id"
        )
        agents = Endpoint.objects.filter(registered=True).exclude(owner=TOOL_OWNER)
        return cls(
            tuple(incidents[:MAX_ITEMS_PER_KIND]),
            tuple(cleared_findings.order_by("-cleared_at")[:MAX_ITEMS_PER_KIND]),
            tuple(agents.only("agent_id", "owner", "created_at").order_by("-id")[:MAX_ITEMS_PER_KIND]),
        )

    def filter_since(self, since: datetime) -> "RecentActivity":
        return RecentActivity(
            tuple(incident for incident in self.incidents if not incident.ended_at or incident.ended_at > since),
            tuple(finding for finding in self.cleared_findings if finding.cleared_at and finding.cleared_at > since),
            tuple(endpoint for endpoint in self.new_providers if endpoint.created_at > since),
        )
