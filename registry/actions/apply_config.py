"""Applies relay.yaml to the registry in one transaction."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from reach_common import validation
from reach_common.errors import prefix_error_path
from registry import config, journal, relay_file
from registry.actions import endpoint_capabilities
from registry.actions.capabilities import (
    check_default_version,
    get_or_create_capability,
    is_set_by_file,
    remove_alias,
    update_capability,
)
from registry.actions.settings import replace_policy, replace_settings
from registry.journal import FILE_ACTOR
from registry.models import Alias, Capability, EndpointCapability, JournalEntry

section_handlers: list[Callable[[config.RelayConfig], None]] = []  # apps in higher layers add theirs at startup


class ApplyResult(NamedTuple):
    entries: list[JournalEntry]
    warnings: list[str]


def apply_file(path: Path, *, dry_run: bool = False) -> ApplyResult:
    with (
        relay_file.open_relay_file(path) as values,
        journal.dry_run_transaction() if dry_run else journal.write_transaction(),
    ):
        relay_config = validation.convert_value(values, config.RelayConfig, strict=False)
        start_id = journal.get_latest_id()
        replace_settings({key: values[key] for key in config.Settings.__struct_fields__ if key in values}, FILE_ACTOR)
        replace_policy(None, values.get("reach_policy", {}), FILE_ACTOR, path="reach_policy")
        previous_defaults = dict(Capability.objects.values_list("name", "default_version"))
        _apply_capabilities(relay_config.capabilities)
        for apply_section in section_handlers:
            apply_section(relay_config)
        endpoint_capabilities.reconcile_capabilities(EndpointCapability.objects.all(), FILE_ACTOR)
        for index, spec in enumerate(relay_config.capabilities):
            with prefix_error_path(f"capabilities[{index}]"):
                check_default_version(Capability.objects.get(name=spec.name), previous_defaults.get(spec.name, ""))
        entries = list(JournalEntry.objects.filter(id__gt=start_id).order_by("id"))
        return ApplyResult(entries, _collect_warnings(relay_config))


def _apply_capabilities(specs: tuple[config.CapabilitySpec, ...]) -> None:
    names = [spec.name for spec in specs]
    config.reject_duplicates("capabilities", "name", names)
    # A capability removed from the file loses the file's values, but stays in the catalog: endpoints may serve it.
    for capability in Capability.objects.exclude(name__in=names).select_related("policy").prefetch_related("aliases"):
        if is_set_by_file(capability):
            update_capability(capability, config.CapabilitySpec(capability.name), FILE_ACTOR)
    # Remove aliases and create capabilities first, so that the order of `specs` does not matter.
    for spec in specs:
        for alias in Alias.objects.filter(capability__name=spec.name, set_by_file=True):
            if alias.name not in (spec.aliases or ()):
                remove_alias(alias, FILE_ACTOR)
                journal.record_entry(journal.Topic.CAPABILITY, spec.name, "alias_removed", FILE_ACTOR, alias.name)
    capabilities = []
    for index, spec in enumerate(specs):
        with prefix_error_path(f"capabilities[{index}]"):
            capabilities.append(get_or_create_capability(spec.name, FILE_ACTOR))
    for index, (capability, spec) in enumerate(zip(capabilities, specs, strict=True)):
        with prefix_error_path(f"capabilities[{index}]"):
            update_capability(capability, spec, FILE_ACTOR)


def _collect_warnings(relay_config: config.RelayConfig) -> list[str]:
    tag = relay_config.context.summarizer
    if tag and not (Capability.objects.filter(name=tag).exists() or Alias.objects.filter(name=tag).exists()):
        return [f"context.summarizer: there is no capability {tag} yet, so contexts cannot be summarized."]
    return []
