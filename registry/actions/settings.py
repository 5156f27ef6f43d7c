"""Actions on settings and policies, for operators and relay.yaml."""

from datetime import timedelta
from typing import Any

import msgspec
from django.utils import timezone

from agent_reach.wire import policy
from reach_common import validation
from reach_common.errors import Problem
from registry import config, journal
from registry.journal import Topic
from registry.models import LayeredSettings, Policy, Settings


@journal.write_transaction()
def replace_settings(values: dict[str, Any], actor: str) -> None:
    """Replace the layer of settings that `actor` owns: the file's or the operators'."""
    validated_settings = validation.convert_value(values, config.Settings, strict=actor != journal.FILE_ACTOR)
    validated_settings.validate_constraints()
    if changes := _replace_layer(Settings.objects.get(), values, validated_settings, actor):
        journal.record_entry(Topic.SETTINGS, "settings", "changed", actor, changes=changes)


@journal.write_transaction()
def replace_policy(capability: str | None, values: dict[str, Any], actor: str, path: str = "") -> None:
    """Replace the layer that `actor` owns in the policy of `capability`, or in the relay-wide policy if it is None."""
    validated_policy = validation.convert_value(values, policy.Policy, path=path, strict=actor != journal.FILE_ACTOR)
    row = Policy.objects.get(capability__name=capability) if capability else Policy.load_relay_wide()
    if changes := _replace_layer(row, values, validated_policy, actor):
        topic, subject = (Topic.CAPABILITY, capability) if capability else (Topic.SETTINGS, "reach_policy")
        journal.record_entry(topic, subject, "policy_changed", actor, changes=changes)


@journal.write_transaction()
def log_every_call(duration: timedelta, actor: str) -> None:
    """Raise the log sample rate to 100% for `duration`. A zero `duration` restores the configured rate."""
    Settings.objects.update(log_all_until=timezone.now() + duration if duration else None)
    event, reason = ("sampling_raised", f"for {duration}") if duration else ("sampling_restored", "")
    journal.record_entry(Topic.SETTINGS, "log_sample_rate", event, actor, reason)


def build_set_by_file_error(name: str) -> Problem:
    return Problem("forbidden", f"{name} is set by relay.yaml. Change it there, and apply the file.", field=name)


def _replace_layer(
    row: LayeredSettings, raw_values: dict[str, Any], validated_values: msgspec.Struct, actor: str
) -> journal.Changes:
    typed_values = config.flatten_mapping(msgspec.json.decode(msgspec.json.encode(validated_values)))
    values = {name: typed_values[name] for name in config.flatten_mapping(raw_values)}
    if actor == journal.FILE_ACTOR:
        before, row.set_by_file = row.set_by_file, values
    else:
        for name, value in row.set_by_file.items():
            if values.pop(name, value) != value:
                raise build_set_by_file_error(name)
        before, row.set_by_operator = row.set_by_operator, values
    row.save()
    return journal.compute_changes(before, values)
