"""Endpoints, and the tags that they advertise."""

from datetime import UTC, datetime

from django.db import models
from django.utils import timezone

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from registry import config
from registry.models.capabilities import Capability

TOOL_PREFIX = "tool:"  # of a tool's agent_id, which is also the capability name in its statistics
TOOL_OWNER = "(tools)"  # not a valid API key name, so it cannot collide with one


class Endpoint(models.Model):
    """One instance of an agent. The row persists after deregistration, to keep the operator's settings."""

    class Health(models.TextChoices):
        HEALTHY = "healthy"
        UNREACHABLE = "unreachable"
        UNKNOWN = "unknown"

    agent_id = models.CharField(max_length=128, unique=True)
    owner = models.CharField(max_length=128, db_index=True, help_text="The name of the API key that registered it.")
    created_at = models.DateTimeField(default=timezone.now)
    registered = models.BooleanField(default=True)
    registered_at = models.DateTimeField(default=timezone.now)
    key_id = models.BigIntegerField(default=0)  # the API key of its latest registration

    # Reported by the agent
    url = models.TextField(blank=True)
    health_check_url = models.TextField(blank=True)
    protocol = models.CharField(max_length=16)
    supported_channels = models.JSONField(default=list)
    reported_weight = models.PositiveSmallIntegerField(default=1)
    metadata = models.JSONField(default=dict)
    max_concurrency = models.PositiveIntegerField(null=True)
    rate_per_second = models.FloatField(null=True)
    # The column keeps its released name, because the secret key check reads it before migrating.
    encrypted_token = models.TextField(blank=True, db_column="sealed_token")
    instance_id = models.CharField(max_length=128, blank=True)
    heartbeat_at = models.DateTimeField(null=True)
    backlog = models.PositiveIntegerField(default=0)
    leaving = models.BooleanField(default=False)

    # Set by an operator
    drained = models.BooleanField(default=False, help_text="It receives no new calls. Calls in flight finish.")
    operator_weight = models.PositiveSmallIntegerField(
        "weight", null=True, blank=True, help_text="1 to 1,000. Leave it empty to use the weight that it reports."
    )
    removed = models.BooleanField(default=False, db_default=False, help_text="Its registrations are refused.")
    # It was registered when it was removed and sends no heartbeats, so it would not register again by itself.
    register_on_restore = models.BooleanField(default=False, db_default=False)

    # Observed by the relay
    health = models.CharField(max_length=16, choices=Health, default=Health.UNKNOWN)
    health_reason = models.TextField(blank=True)
    health_since = models.DateTimeField(default=timezone.now)
    failed_checks = models.PositiveIntegerField(default=0)
    checked_at = models.DateTimeField(null=True)
    check_claimed_at = models.DateTimeField(null=True)
    breaker = models.CharField(max_length=16, default="closed")  # the state for `primary_channel`
    breaker_reason = models.TextField(blank=True)
    breaker_since = models.DateTimeField(null=True)
    breaker_trial_at = models.DateTimeField(null=True)
    # A BreakerStatus list per other channel whose breaker has had a transition.
    secondary_breakers = models.JSONField(default=dict)

    class Meta:
        ordering = ["agent_id"]
        indexes = [
            models.Index(fields=["owner", "registered_at"], condition=models.Q(registered=False), name="deregistered")
        ]

    def __str__(self) -> str:
        return self.agent_id

    @property
    def weight(self) -> int:
        return self.operator_weight or self.reported_weight

    @property
    def is_monitored(self) -> bool:
        return bool(self.health_check_url or self.heartbeat_at)

    @property
    def primary_channel(self) -> str:
        """The channel whose circuit breaker determines whether the endpoint is down."""
        remote_channels = (channel for channel in ("http", "mq") if channel in self.supported_channels)
        return next(remote_channels, self.supported_channels[0])

    @property
    def breaker_statuses(self) -> dict[str, BreakerStatus]:
        """The status of each circuit breaker, by channel, with `primary_channel` first."""
        channels = [self.primary_channel, *self.supported_channels, *self.secondary_breakers]
        statuses = {channel: BreakerStatus(*self.secondary_breakers.get(channel, ())) for channel in channels}
        statuses[self.primary_channel] = BreakerStatus(
            self.breaker,  # type: ignore[arg-type]
            self.breaker_reason,
            since=self.breaker_since.timestamp() if self.breaker_since else 0.0,
            probe_at=self.breaker_trial_at.timestamp() if self.breaker_trial_at else 0.0,
        )
        return statuses

    def set_breaker_status(self, channel: str, status: BreakerStatus) -> None:
        if channel != self.primary_channel:
            self.secondary_breakers[channel] = list(status)
            return
        self.breaker, self.breaker_reason = status.state, status.reason
        self.breaker_since = datetime.fromtimestamp(status.since, UTC)
        self.breaker_trial_at = datetime.fromtimestamp(status.probe_at, UTC) if status.probe_at else None

    def get_breaker_states(self, now: datetime) -> dict[str, str]:
        """Return each breaker's state at `now`. An open one is `half_open` once its probe is due, even with no call."""
        return {
            channel: "half_open" if 0 < status.probe_at <= now.timestamp() else status.state
            for channel, status in self.breaker_statuses.items()
        }

    def get_primary_breaker_state(self, now: datetime) -> str:
        return self.get_breaker_states(now)[self.primary_channel]

    def is_health_stale(self, health_config: config.HealthCheckConfig, now: datetime) -> bool:
        return self.is_monitored and (self.checked_at or self.registered_at) < now - health_config.stale_after

    @property
    def down_reason(self) -> str:
        """Why the endpoint is down, or "" if it is up or was deliberately taken out of service."""
        if not self.registered or self.drained or self.leaving:
            return ""
        if self.health == self.Health.UNREACHABLE:
            return f"unreachable after {self.health_reason}"
        return "" if self.breaker == "closed" else f"its breaker opened: {self.breaker_reason}"


class EndpointCapability(models.Model):
    """A tag that an endpoint advertises. `capability` is what it serves under that tag, or None until authorized."""

    endpoint = models.ForeignKey(Endpoint, models.CASCADE, related_name="advertised_capabilities")
    tag = models.CharField(max_length=64, db_index=True)
    schema_versions = models.JSONField(default=list)
    capability = models.ForeignKey(Capability, models.SET_NULL, null=True, related_name="endpoint_capabilities")

    class Meta:
        ordering = ["tag"]
        constraints = [models.UniqueConstraint(fields=["endpoint", "tag"], name="one_offer_per_tag")]

    def __str__(self) -> str:
        return self.tag


class EndpointTombstone(models.Model):
    """A drained or removed endpoint that was deleted. If `owner` registers `agent_id` again, it starts drained."""

    agent_id = models.CharField(max_length=128)
    owner = models.CharField(max_length=128)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["agent_id", "owner"], name="one_tombstone_per_owner")]

    def __str__(self) -> str:
        return f"{self.agent_id} of {self.owner}"
