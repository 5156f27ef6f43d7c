"""The effective settings of a capability, endpoint or tool, and the origin of each value."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from agent_reach.wire import policy
from registry import config
from registry.models import Capability, Endpoint, LayeredSettings, Policy, Settings
from toolbox.adapters import adapter_classes
from toolbox.definition import ToolDefinition
from toolbox.models import Tool

DEFAULT_ORIGIN = "default"
POOL_ONLY_SETTINGS = ("balancer", "sticky_session")  # hidden for a tool, which is a single endpoint


class EffectiveSetting(NamedTuple):
    name: str
    value: Any
    origin: str

    @property
    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        return msgspec.json.encode(self.value).decode().removesuffix(".0")

    @property
    def is_overridden(self) -> bool:
        return self.origin != DEFAULT_ORIGIN


def get_capability_settings(
    capability: Capability, relay_policy: Policy, settings: config.Settings
) -> list[EffectiveSetting]:
    own_policy = capability.policy
    effective_settings = {
        name: _get_capability_field(capability, name) for name in ("idempotent", "fallback", "default_version")
    }
    for name, value in config.flatten_mapping(msgspec.to_builtins(own_policy.merge_over(relay_policy))).items():
        origin = (
            _describe_origin(own_policy, name, f"for {capability}")
            or _describe_origin(relay_policy, name, "relay-wide")
            or DEFAULT_ORIGIN
        )
        effective_settings[name] = EffectiveSetting(name, value, origin)
    # Precedence: the capability's own policy, then the channel, then the relay-wide policy.
    for channel in (candidate for candidate in settings.channels if candidate.type == "http"):
        max_attempts = None if channel.retries is None else channel.retries + 1
        for name, value in (("max_attempts", max_attempts), ("timeout.base_timeout_ms", channel.timeout_ms)):
            if value and name not in own_policy.effective_values:
                effective_settings[name] = EffectiveSetting(name, value, f"channel {channel.name}")
    return [setting for setting in effective_settings.values() if setting.value not in (None, "")]


def iter_endpoint_settings(endpoint: Endpoint) -> Iterator[EffectiveSetting]:
    weight_origin = (
        f"operator override (reported: {endpoint.reported_weight})" if endpoint.operator_weight else "registration"
    )
    yield EffectiveSetting("weight", endpoint.weight, weight_origin)
    for name in ("max_concurrency", "rate_per_second"):
        if limit := getattr(endpoint, name):
            yield EffectiveSetting(name, limit, "registration")
    settings_row = Settings.objects.get()
    health_check_values = {"health_check": msgspec.to_builtins(Settings.load_current().health_check)}
    for name, value in config.flatten_mapping(health_check_values).items():
        yield EffectiveSetting(name, value, _describe_origin(settings_row, name, "relay-wide") or DEFAULT_ORIGIN)


def iter_tool_settings(tool: Tool, definition: ToolDefinition, relay_policy: Policy) -> Iterator[EffectiveSetting]:
    spec, definition_origin = definition.spec, "tool definition"
    yield EffectiveSetting(
        "idempotent", definition.idempotent, DEFAULT_ORIGIN if spec.idempotent is None else definition_origin
    )
    for name in ("max_concurrency", "rate_per_second"):
        if limit := getattr(spec, name):
            yield EffectiveSetting(name, limit, definition_origin)
    origin_by_name = dict.fromkeys(config.flatten_mapping(spec.policy), definition_origin)
    origin_by_name |= dict.fromkeys(definition.adapter.fixed_policy, "protocol")
    for name, value in config.flatten_mapping(msgspec.to_builtins(_resolve_tool_policy(tool, relay_policy))).items():
        if value is not None and name not in POOL_ONLY_SETTINGS:
            origin = origin_by_name.get(name) or _describe_origin(relay_policy, name, "relay-wide") or DEFAULT_ORIGIN
            yield EffectiveSetting(name, value, origin)


def get_default_deadline_ms(tool: Tool, relay_policy: Policy) -> int:
    """Return the deadline of a call to `tool` that specifies neither a deadline nor a priority."""
    tool_policy = _resolve_tool_policy(tool, relay_policy)
    return tool_policy.priorities.normal.deadline_ms or tool_policy.timeout.deadline_ms


def _resolve_tool_policy(tool: Tool, relay_policy: Policy) -> policy.Policy:
    values = tool.values
    overrides = (
        config.flatten_mapping(values.get("policy", {})) | adapter_classes[values.get("protocol", "http")].fixed_policy
    )
    return msgspec.convert(
        config.unflatten_mapping(relay_policy.effective_values | overrides), policy.Policy, strict=False
    )


def _get_capability_field(capability: Capability, name: str) -> EffectiveSetting:
    value = getattr(capability, name)
    origin = "operator" if value else DEFAULT_ORIGIN
    if name in capability.set_by_file:
        origin = "relay.yaml"
    return EffectiveSetting(name, value.name if isinstance(value, Capability) else value, origin)


def _describe_origin(row: LayeredSettings, name: str, scope: str) -> str:
    """Describe who set `name` in `row`, or return "" if `row` does not set it."""
    if name in row.set_by_file:
        return f"relay.yaml, {scope}"
    return f"operator, {scope}" if name in row.effective_values else ""
