"""The soak test's agents, capabilities and subscriptions."""

from typing import Any

DEADLINE_SECONDS = 3
STREAM_EVENT_COUNT = 5

STABLE_AGENT, TOOL_AGENT, OTHER_AGENT = AGENTS = "agent-1", "agent-2", "agent-3"
SUBSCRIBERS = {"shared": AGENTS, "alone": (OTHER_AGENT,)}
TOPIC = "soak.happened"


def build_relay_config(tool_port: int) -> dict[str, Any]:
    """Return the content of relay.yaml. Health checks, breakers and retries keep their defaults."""
    capabilities = [{"name": name, "idempotent": name == "idempotent"} for name in ("plain", "idempotent", "limited")]
    tool = {
        "name": "tool",
        "description": "Does what its arguments say.",
        "input_schema": {"id": "string", "seconds": "float", "fails": "boolean"},
        "protocol": "http",
        "endpoint": f"http://127.0.0.1:{tool_port}/",
    }
    return {
        "reach_policy": {"timeout": {"deadline_ms": 1000 * DEADLINE_SECONDS}},
        "capabilities": [*capabilities, {"name": "stream"}],
        "tools": [tool],
    }
