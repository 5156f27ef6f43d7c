"""The schema of the relay's configuration, for relay.yaml, the API and admin."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from ipaddress import ip_network
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from msgspec import UNSET, Meta, UnsetType

from agent_reach.wire.heartbeat import SaslMechanism
from agent_reach.wire.policy import Policy
from agent_reach.wire.types import (
    ChannelType,
    Count,
    Milliseconds,
    Name,
    Rate,
    StrictStruct,
    Tag,
    Version,
    make_pattern_constraint,
)
from reach_common.errors import ValidationError
from reach_common.http.ssrf import Network
from registry.auth.grants import Grants

Description = Annotated[str, Meta(max_length=2000)]
PolicyValues = Annotated[dict[str, Any], Meta(description="Any subset of the fields of a Policy")]
TimeOfDay = Annotated[str, make_pattern_constraint("([01]?[0-9]|2[0-3]):[0-5][0-9]", "a time of day, such as 08:00", 5)]
_HOST_PORT_PATTERN = r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\]):[0-9]{1,5}"
BrokerUrl = Annotated[
    str,
    make_pattern_constraint(
        f"kafka://{_HOST_PORT_PATTERN}(,{_HOST_PORT_PATTERN})*", "kafka://HOST:PORT[,HOST:PORT...]", 2000
    ),
]
KafkaName = Annotated[str, make_pattern_constraint("[A-Za-z0-9._-]+", "letters, digits and . _ -", 100)]


class HealthCheckConfig(StrictStruct, frozen=True):
    interval_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 10
    unhealthy_after: Annotated[int, Meta(ge=1, le=100)] = 3

    @property
    def stale_after(self) -> timedelta:
        return timedelta(seconds=3 * max(self.interval_seconds, 1))


class MessagingConfig(StrictStruct, frozen=True):
    max_hops: Annotated[int, Meta(ge=0, le=100)] = 3
    max_backlog: Annotated[int, Meta(ge=1, le=10**9)] = 1_000_000


class ContextConfig(StrictStruct, frozen=True):
    summarizer: Tag | None = None
    summary_batch_tokens: Annotated[int, Meta(ge=200, le=200_000)] = 4000
    idle_days: Annotated[float, Meta(ge=1, le=36_500)] = 30


Quota = Annotated[int, Meta(ge=1, le=10**9)]


class Quotas(StrictStruct, frozen=True):
    """Limits on what the API keys of one name may store. Admin API keys are exempt."""

    endpoints: Quota = 10_000
    pending_requests: Quota = 1000  # for capabilities; MCP tool requests are counted separately against the same value
    registration_changes_per_hour: Quota = 10_000
    pending_tools_mib: Quota = 64  # of MCP tool definitions that await review, summed over replicas
    subscriptions: Quota = 1000
    subscription_changes_per_hour: Quota = 10_000
    published_mib_per_day: Quota = 65_536
    backlog_mib: Quota = 16_384
    dead_letter_mib: Quota = 1024
    contexts: Quota = 1_000_000  # each is kept for `context.idle_days` after its last use
    context_changes_per_day: Quota = 500_000
    context_mib: Quota = 32_768
    idempotent_results_mib: Quota = 4096  # stored in the last 24 hours
    new_sessions_per_day: Quota = 1_000_000
    logged_refusals_per_hour: Quota = 10_000  # on each relay; further ones are only counted
    a2a_tasks: Quota = 1_000_000  # and as many A2A contexts; the least recently used beyond it are deleted


class ChannelSpec(StrictStruct, frozen=True):
    type: ChannelType
    name: Name
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    timeout_ms: Milliseconds | None = None
    retries: Annotated[int, Meta(ge=0, le=19)] | None = None
    max_concurrency: Count | None = None
    rate_per_second: Rate | None = None
    broker: BrokerUrl | None = None
    tls: bool = False
    sasl_mechanism: SaslMechanism | None = None
    fetch_wait_ms: Annotated[int, Meta(ge=1, le=5000)] = 100
    topic_prefix: KafkaName = "agent_reach"
    group_prefix: KafkaName = "agent_reach"

    @property
    def is_limited(self) -> bool:
        return bool(self.max_concurrency or self.rate_per_second)


class AgentGrants(Grants, frozen=True):
    """Grants that relay.yaml adds to every API key named `name`."""

    name: Name


class CapabilitySpec(StrictStruct, frozen=True):
    """A capability's definition. An omitted field keeps its current value."""

    name: Tag
    description: Description | UnsetType = UNSET
    idempotent: bool | UnsetType = UNSET
    aliases: Annotated[list[Tag], Meta(max_length=100)] | UnsetType = UNSET
    policy: PolicyValues | UnsetType = UNSET
    fallback: Tag | UnsetType | None = UNSET
    default_version: Version | UnsetType | None = UNSET


class Settings(StrictStruct, frozen=True):
    health_check: HealthCheckConfig = HealthCheckConfig()
    log_sample_rate: Annotated[float, Meta(ge=0, le=1)] = 0.1
    auto_discover_in_process: bool = True
    max_queue: Annotated[int, Meta(ge=1, le=100_000)] = 1000
    deny_networks: tuple[str, ...] = ()
    messages: MessagingConfig = MessagingConfig()
    context: ContextConfig = ContextConfig()
    quotas: Quotas = Quotas()
    time_zone: Annotated[str, Meta(max_length=100)] = "UTC"
    daily_brief_at: TimeOfDay | None = None
    channels: tuple[ChannelSpec, ...] = (
        ChannelSpec("http", "default-http", 10),
        ChannelSpec("in_process", "local-channel", 5),
    )
    agents: tuple[AgentGrants, ...] = ()

    def parse_deny_networks(self) -> list[Network]:
        networks = []
        for index, network in enumerate(self.deny_networks):
            try:
                networks.append(ip_network(network.strip(), strict=False))
            except ValueError:
                raise ValidationError(
                    f"deny_networks[{index}]", "must be an address or a CIDR network, such as 10.2.0.0/16."
                ) from None
        return networks

    def get_channel(self, channel_type: ChannelType) -> ChannelSpec | None:
        return next((channel for channel in self.channels if channel.type == channel_type), None)

    def get_time_zone(self) -> ZoneInfo:
        try:
            return ZoneInfo(self.time_zone)
        except (KeyError, ValueError, OSError):
            raise ValidationError("time_zone", "must be the name of a time zone, such as Europe/Berlin.") from None

    def validate_constraints(self) -> None:
        """Raise ValidationError for constraints that the field types cannot express."""
        self.parse_deny_networks()
        self.get_time_zone()
        reject_duplicates("channels", "name", [channel.name for channel in self.channels])
        reject_duplicates("channels", "type", [channel.type for channel in self.channels])
        for index, channel in enumerate(self.channels):
            if channel.type == "mq" and not channel.broker:
                raise ValidationError(f"channels[{index}].broker", "is required for mq, such as kafka://host:9092.")
        reject_duplicates("agents", "name", [agent.name for agent in self.agents])


class RelayConfig(Settings, frozen=True):
    """The contents of relay.yaml."""

    reach_policy: Policy = Policy()
    capabilities: tuple[CapabilitySpec, ...] = ()
    credentials: dict[str, dict[str, Any]] = {}
    tools: tuple[dict[str, Any], ...] = ()


def reject_duplicates(section: str, field: str, values: list[Any]) -> None:
    previous_values = set()
    for index, value in enumerate(values):
        if value in previous_values:
            raise ValidationError(f"{section}[{index}].{field}", f"{value} is listed twice.")
        previous_values.add(value)


# Settings and policies are stored flat, as {"timeout.deadline_ms": 3000}, so that `|` merges one layer over another.


def flatten_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    def iter_leaves(mapping: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in mapping.items():
            if isinstance(value, Mapping):
                yield from iter_leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(iter_leaves(values, ""))


def unflatten_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in values.items():
        *parents, leaf = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree
