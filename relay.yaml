# The relay's configuration. Every setting is optional, and all are commented out here.
# A value that this file sets is read-only in admin. Other values can be edited there.
#
#   agent-reach-relay --config relay.yaml     loads it at startup, as `docker compose up` does
#   agent-reach-manage apply relay.yaml       loads it into running relays; --dry-run shows the difference

## These values are the defaults.

# health_check: {interval_seconds: 10, unhealthy_after: 3}
# log_sample_rate: 0.1          # the share of successful calls that is logged; failures are not sampled
# time_zone: UTC                # of the console and the alerts, such as Europe/Berlin
# daily_brief_at: null          # such as "08:00"; the daily digest goes to REACH_ALERT_URLS
# deny_networks: []             # addresses that the relay must never call, such as 10.2.0.0/16
# context:
#   summarizer: null            # the capability that summarizes conversations, and so may read them
#   idle_days: 30               # a context is deleted after this many idle days
# reach_policy:
#   max_attempts: 3             # of an idempotent call, including the first
#   schema_validation: enforced # or warn
#   timeout: {deadline_ms: 120000}
#   circuit_breaker:
#     consecutive_failures: 5
#     error_rate_threshold: 0.3
#     min_request_count: 20
#     window_seconds: 60
#     open_state_seconds: 30

## These are examples: an approved capability, and the grants of the API keys with these names.

# capabilities:
#   - {name: retrieval, description: Finds passages for a query, idempotent: true, aliases: [search]}
# agents:
#   - {name: retriever, provides: [retrieval]}
#   - {name: order_agent, reaches: [retrieval]}
