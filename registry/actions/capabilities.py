"""Actions on the capability catalog: capabilities, aliases and schema versions."""

from itertools import chain
from typing import Any

from django.db.models import QuerySet
from msgspec import UNSET

from agent_reach.json_schema.validator import CompiledSchema
from agent_reach.wire.types import StrictStruct, Version
from reach_common.errors import Problem, ValidationError, find_similar_names
from registry import journal
from registry.actions import endpoint_capabilities
from registry.actions.settings import build_set_by_file_error, replace_policy
from registry.config import CapabilitySpec
from registry.journal import Topic
from registry.models import Alias, Capability, EndpointCapability, Policy, SchemaVersion

FIELD_DEFAULTS = {"description": "", "idempotent": False, "fallback": None, "default_version": ""}


class SchemaVersionSpec(StrictStruct, frozen=True):
    version: Version
    input_schema: dict[str, Any] | bool
    output_schema: dict[str, Any] | bool | None = None


def get_capability(tag: str) -> Capability:
    """Return the capability with the name or alias `tag`, or raise `unknown_capability`."""
    capability = endpoint_capabilities.find_capability(tag)
    if capability is None:
        suggestions = find_similar_names(tag, Capability.objects.values_list("name", flat=True))
        raise Problem(
            "unknown_capability", f"Capability {tag} is not in the capability catalog.", suggestions=suggestions
        )
    return capability


@journal.write_transaction()
def define_capability(spec: CapabilitySpec, actor: str) -> Capability:
    """Create or update a capability."""
    capability = get_or_create_capability(spec.name, actor)
    previous_default = capability.default_version
    update_capability(capability, spec, actor)
    advertising_rows = EndpointCapability.objects.filter(tag__in=capability.all_names)
    endpoint_capabilities.reconcile_capabilities(advertising_rows | capability.endpoint_capabilities.all(), actor)
    check_default_version(capability, previous_default)
    return capability


def get_or_create_capability(name: str, actor: str) -> Capability:
    if alias := Alias.objects.filter(name=name).first():
        raise ValidationError("name", f"{name} is already an alias of {alias.capability}.")
    capability, is_created = Capability.objects.get_or_create(name=name)
    if is_created:
        Policy.objects.create(capability=capability)
        journal.record_entry(Topic.CAPABILITY, name, "created", actor)
    return capability


def update_capability(capability: Capability, spec: CapabilitySpec, actor: str) -> None:
    """Apply the fields that are set in `spec`. For relay.yaml, also reset the fields that the file no longer sets."""
    spec_values = {
        name: value or FIELD_DEFAULTS[name] for name in FIELD_DEFAULTS if (value := getattr(spec, name)) is not UNSET
    }
    if spec.fallback:
        spec_values["fallback"] = _resolve_fallback(capability, spec.fallback)
    before = _snapshot_capability(capability)
    if actor == journal.FILE_ACTOR:
        values = {name: FIELD_DEFAULTS[name] for name in capability.set_by_file} | spec_values
        capability.set_by_file = list(spec_values)
    else:
        values = spec_values
        for name in capability.set_by_file:
            if name in values and values[name] != getattr(capability, name):
                raise build_set_by_file_error(name)
    for name, value in values.items():
        setattr(capability, name, value)
    if "default_version" in values:
        capability.default_is_provisional = False
    if capability.default_version in capability.retired_versions:
        raise ValidationError("default_version", f"version {capability.default_version} is retired. Restore it first.")
    capability.save()
    if spec.aliases is not UNSET or actor == journal.FILE_ACTOR:
        _replace_aliases(capability, spec.aliases or [], actor)
    if changes := journal.compute_changes(before, _snapshot_capability(capability)):
        journal.record_entry(Topic.CAPABILITY, capability.name, "changed", actor, changes=changes)
    if spec.policy is not UNSET or actor == journal.FILE_ACTOR:
        replace_policy(capability.name, spec.policy or {}, actor, path="policy")


def check_default_version(capability: Capability, previous_default: str) -> None:
    """Refuse a changed `default_version` that has no schema and that no provider lists.

    A capability with no known version accepts any, since relay.yaml is applied before its schemas and providers exist.
    """
    if capability.default_version in ("", previous_default):
        return
    known_versions = {
        *capability.versions.values_list("version", flat=True),
        *_list_versions(capability.endpoint_capabilities.all()),
    }
    if known_versions and capability.default_version not in known_versions:
        raise ValidationError(
            "default_version",
            f"version {capability.default_version} has no schema, and no provider of {capability} lists it. "
            f"Choose one of {', '.join(sorted(known_versions)[:20])}, or add its schema first.",
        )


def remove_alias(alias: Alias, actor: str) -> None:
    """Delete `alias`. The caller must reconcile the endpoint capabilities with that tag."""
    alias.delete()
    endpoint_capabilities.handle_alias_removed(Capability.objects.get(pk=alias.capability_id), alias.name, actor)


@journal.write_transaction()
def delete_capability(name: str, actor: str) -> None:
    """Delete a capability. Its endpoints stay registered, and their tags become pending requests."""
    capability = get_capability(name)
    if is_set_by_file(capability):
        raise build_set_by_file_error(capability.name)
    tags = capability.all_names
    for dependent_capability in Capability.objects.filter(fallback=capability):
        update_capability(dependent_capability, CapabilitySpec(dependent_capability.name, fallback=None), actor)
    for agent_id in capability.endpoint_capabilities.values_list("endpoint__agent_id", flat=True):
        journal.record_entry(Topic.ENDPOINT, agent_id, "not_serving", actor, f"{capability} was deleted")
    journal.record_entry(Topic.CAPABILITY, capability.name, "deleted", actor)
    capability.delete()
    endpoint_capabilities.reconcile_capabilities(EndpointCapability.objects.filter(tag__in=tags), actor)


def is_set_by_file(capability: Capability) -> bool:
    aliases = capability.aliases.all()
    return bool(capability.set_by_file or capability.policy.set_by_file or any(alias.set_by_file for alias in aliases))


@journal.write_transaction()
def publish_version(name: str, spec: SchemaVersionSpec, actor: str) -> SchemaVersion:
    """Add a schema version, or replace its schemas. The first becomes the default if no provider lists a version."""
    capability = get_capability(name)
    schemas = {"input_schema": spec.input_schema, "output_schema": spec.output_schema}
    for field, schema in schemas.items():
        try:
            CompiledSchema(True if schema is None else schema)
        except ValueError as error:
            raise ValidationError(field, f"is not a self-contained JSON Schema: {error}.") from None
    if _should_become_default(capability, spec.version):
        update_capability(capability, CapabilitySpec(capability.name, default_version=spec.version), actor)
        providers = capability.endpoint_capabilities.filter(endpoint__registered=True)
        capability.default_is_provisional = not providers.exists()
        capability.save()
    version = capability.versions.filter(version=spec.version).first()
    version = version or SchemaVersion(capability=capability, version=spec.version)
    if changes := journal.assign_fields(version, schemas):
        version.save()
        journal.record_entry(
            Topic.CAPABILITY, capability.name, "version_published", actor, f"version {spec.version}", changes
        )
    return version


@journal.write_transaction()
def delete_version(name: str, version: str, actor: str) -> None:
    capability = get_capability(name)
    _reject_default_version(capability, version)
    deleted_count, _ = capability.versions.filter(version=version).delete()
    if not deleted_count:
        raise Problem("not_found", f"{capability} has no version {version}.")
    journal.record_entry(Topic.CAPABILITY, capability.name, "version_deleted", actor, f"version {version}")


@journal.write_transaction()
def retire_version(name: str, version: str, actor: str, *, retired: bool = True) -> None:
    """Reject calls for `version`, or accept them again if `retired` is False. Its schemas are kept."""
    capability = get_capability(name)
    if retired:
        _reject_default_version(capability, version)
    versions = {*capability.retired_versions, version} if retired else set(capability.retired_versions) - {version}
    if changes := journal.assign_fields(capability, {"retired_versions": sorted(versions)}):
        capability.save()
        event = "version_retired" if retired else "version_restored"
        journal.record_entry(Topic.CAPABILITY, capability.name, event, actor, f"version {version}", changes)


def _reject_default_version(capability: Capability, version: str) -> None:
    if version == capability.default_version:
        raise Problem(
            "invalid_request", f"Version {version} is the default of {capability}. Set another default_version first."
        )


def _should_become_default(capability: Capability, version: str) -> bool:
    """Return whether `version` is the first schema, and no call could use it unless it were the default."""
    return not (
        capability.default_version
        or "default_version" in capability.set_by_file
        or version in capability.retired_versions
        or capability.versions.exists()
        or _list_versions(capability.endpoint_capabilities.filter(endpoint__registered=True))
    )


def _list_versions(advertised_capabilities: QuerySet[EndpointCapability]) -> set[str]:
    return set(chain.from_iterable(advertised_capabilities.values_list("schema_versions", flat=True)))


def _snapshot_capability(capability: Capability) -> dict[str, Any]:
    values = {name: getattr(capability, name) for name in FIELD_DEFAULTS}
    aliases = list(Alias.objects.filter(capability=capability).values_list("name", flat=True))
    return values | {"fallback": capability.fallback and capability.fallback.name, "aliases": aliases}


def _resolve_fallback(capability: Capability, tag: str) -> Capability:
    fallback = endpoint_capabilities.find_capability(tag)
    if fallback is None or fallback == capability:
        raise ValidationError("fallback", f"must be another capability in the catalog, but is {tag}.")
    return fallback


def _replace_aliases(capability: Capability, names: list[str], actor: str) -> None:
    """Replace the aliases that `actor` owns with `names`.

    relay.yaml and operators own separate lists, so an operator can merge a tag into a capability that the file defines.
    """
    is_from_file = actor == journal.FILE_ACTOR
    capabilities_by_name = endpoint_capabilities.load_capabilities_by_name(names)
    for index, name in enumerate(names):
        if name == capability.name or capabilities_by_name.get(name, capability) != capability:
            raise ValidationError(
                f"aliases[{index}]", f"{name} already names the capability {capabilities_by_name[name]}."
            )
        _, is_created = Alias.objects.get_or_create(name=name, capability=capability)
        if is_created:
            endpoint_capabilities.handle_alias_added(Capability.objects.get(pk=capability.pk), name, actor)
    for alias in capability.aliases.filter(set_by_file=is_from_file).exclude(name__in=names):
        remove_alias(alias, actor)
    if is_from_file:
        capability.aliases.filter(name__in=names).update(set_by_file=True)
