"""The routing policy of a capability. The field defaults are the product's defaults."""

from typing import Annotated, Literal

from msgspec import Meta

from agent_reach.wire.types import Milliseconds, StrictStruct

Seconds = Annotated[float, Meta(gt=0, le=86_400)]
CallCount = Annotated[int, Meta(ge=1, le=10_000)]


class BackoffConfig(StrictStruct, frozen=True):
    base_ms: Annotated[int, Meta(ge=0, le=60_000)] = 200
    multiplier: Annotated[float, Meta(ge=1, le=10)] = 1.5

    def get_delay_seconds(self, backoff_count: int) -> float:
        """Return the delay before retrying an endpoint, after `backoff_count` earlier delays in the same call."""
        return self.base_ms / 1000 * self.multiplier**backoff_count


class CircuitBreakerConfig(StrictStruct, frozen=True):
    error_rate_threshold: Annotated[float, Meta(gt=0, le=1)] = 0.3
    min_request_count: CallCount = 20
    window_seconds: Seconds = 60
    consecutive_failures: CallCount = 5
    open_state_seconds: Seconds = 30


class TimeoutConfig(StrictStruct, frozen=True):
    deadline_ms: Milliseconds = 120_000
    dynamic_enabled: bool = True
    base_timeout_ms: Milliseconds = 2000
    scale_by_p99: bool = True


class PriorityConfig(StrictStruct, frozen=True):
    """Overrides of the policy's timeouts for the calls of one priority."""

    deadline_ms: Milliseconds | None = None
    base_timeout_ms: Milliseconds | None = None


class PriorityOverrides(StrictStruct, frozen=True):
    high: PriorityConfig = PriorityConfig()
    normal: PriorityConfig = PriorityConfig()
    low: PriorityConfig = PriorityConfig()


class Policy(StrictStruct, frozen=True):
    balancer: Literal["adaptive", "weighted", "least_conn"] = "adaptive"
    sticky_session: bool = False
    schema_validation: Literal["enforced", "warn"] = "enforced"
    max_attempts: Annotated[int, Meta(ge=1, le=20)] = 3
    retry_backoff: BackoffConfig = BackoffConfig()
    circuit_breaker: CircuitBreakerConfig = CircuitBreakerConfig()
    timeout: TimeoutConfig = TimeoutConfig()
    priorities: PriorityOverrides = PriorityOverrides()
