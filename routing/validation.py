"""Checks that run before a call is dispatched: capability, grant, channels, schema version and payload."""

from typing import Literal, get_args

from msgspec import Raw

from agent_reach.dispatch.pool import Pool
from agent_reach.json_schema.validator import CompiledSchema, SchemaViolation
from agent_reach.wire.types import MAX_HOPS, ChannelType
from reach_common.errors import Problem, ValidationError, find_similar_names
from registry.auth.grants import is_granted
from registry.auth.key_cache import ApiKeyCache, Caller
from registry.auth.revocation import build_revocation_error
from routing.call import Call, create_call
from routing.table import RoutingTable


class CallValidator:
    def __init__(self, table: RoutingTable, api_key_cache: ApiKeyCache) -> None:
        self._table, self._api_key_cache = table, api_key_cache

    def resolve_pool(self, call: Call) -> Pool | None:
        """Return the pool for `call`, if any. Replace an alias with the canonical name, and set the deadline."""
        request = call.request
        pool = self._table.pools.get(request.capability)
        if pool and pool.name != request.capability:
            call.update_request(capability=pool.name)
        timeout_ms = request.timeout_ms or (pool or Pool("")).get_deadline_ms(request.priority)
        if request.parent_remaining_ms is not None:
            timeout_ms = min(timeout_ms, request.parent_remaining_ms)
        call.deadline, call.schema_version = call.started_at + timeout_ms / 1000, request.schema_version
        return pool

    def authorize_call(self, call: Call) -> Pool:
        """Return the pool for `call`. Raise a Problem if it does not exist, or if the caller has no grant for it."""
        pool = self.resolve_pool(call)
        if pool is None:
            raise self._build_unknown_capability_problem(call)
        if pool.validator:
            pool.validator.check_grant(call)
        elif not is_granted(call.caller.grants.reaches, pool.name, pool.aliases):
            detail = f"This API key has no grant for {pool.name}. Ask an operator to add it to the API key's `reaches`."
            raise Problem("forbidden", detail)
        return pool

    def authorize_replay(self, call: Call) -> None:
        """Check the grant for a call with an Idempotency-Key.

        A stored result remains replayable after its capability is deleted.
        """
        if self.resolve_pool(call) or not is_granted(call.caller.grants.reaches, call.capability):
            self.authorize_call(call)

    def validate_call(self, call: Call) -> Pool:
        """Authorize and validate `call`, and return its pool. Raise a Problem if it must not be dispatched."""
        pool = self.authorize_call(call)
        request = call.request
        if request.hops >= MAX_HOPS:
            detail = f"The call chain exceeds the maximum depth of {MAX_HOPS}. Check its trace for a loop."
            raise Problem("too_many_hops", detail)
        if request.parent_remaining_ms == 0:
            raise Problem(
                "timeout", "The parent call's deadline has expired (Reach-Timeout-Ms: 0). The call did not run."
            )
        validate_version_and_payload(call, pool, request.schema_version)
        if request.channels:
            self._validate_channel_names(request.channels)
        return pool

    def recheck_access(self, call: Call, current_caller: Caller | None) -> Problem | None:
        """Return the error that ends `call` now that its API key has changed to `current_caller`, or None to continue.

        A stream has no deadline, so it ends when its API key or grant is revoked. A unary call completes if the
        caller's name has another valid API key, so that an API key rotation loses no result.
        """
        if not call.request.stream and call.caller.name in self._api_key_cache.active_names:
            return None
        error = None if current_caller else build_revocation_error()
        if current_caller and call.capability in self._table.pools:
            try:
                self.authorize_call(create_call(current_caller, call.capability, call.payload, call.trace_id))
            except Problem as problem:
                error = problem
        if error:
            error.delivered = call.state.delivered
        return error

    def _validate_channel_names(self, names: list[str]) -> None:
        valid_names = {*get_args(ChannelType), *(channel.name for channel in self._table.settings.channels)}
        for index, name in enumerate(names):
            if name not in valid_names:
                raise ValidationError(f"channels[{index}]", f"must be one of {', '.join(sorted(valid_names))}.")

    def _build_unknown_capability_problem(self, call: Call) -> Problem:
        tag = call.capability
        if tag in self._table.pending_tags:
            return Problem("capability_pending", f"{tag} is pending approval by an operator in the console.")
        granted_names = (
            name
            for name, pool in self._table.pools.items()
            if not pool.validator and is_granted(call.caller.grants.reaches, pool.name)
        )
        suggestions = find_similar_names(tag, granted_names)
        hint = f"Did you mean {suggestions[0]}?" if suggestions else "GET /api/capabilities lists the capabilities."
        return Problem("unknown_capability", f"Capability {tag} does not exist. {hint}", suggestions=suggestions)


def validate_version_and_payload(call: Call, pool: Pool, version: str | None) -> None:
    """Set `call.schema_version` to `version` or the pool's default. Raise a Problem if `call` is invalid for it."""
    if call.request.is_continuation:
        return
    if pool.validator:
        pool.validator.validate_request(call)
    version = call.schema_version = version or pool.default_version
    if not version:
        return
    is_retired = version in pool.retired_versions
    is_unsupported = pool.members and not any(
        pool.supports_version(member, version) for member in pool.members.values()
    )
    if is_retired or is_unsupported:
        supported_versions = pool.get_supported_versions()
        advice = f"Use one of: {', '.join(supported_versions)}." if supported_versions else "Omit schema_version."
        cause = f"{pool.name} has retired" if is_retired else f"No endpoint of {pool.name} supports"
        raise Problem("schema_incompatible", f"{cause} version {version}. {advice}", supported=supported_versions)
    schemas = pool.schemas_by_version.get(version)
    if schemas and (violation := enforce_schema(schemas.payload, call.payload, "payload", call, pool)):
        raise Problem(
            "invalid_payload",
            f"{violation} (version {version} of {pool.name}).",
            log_detail=f"The payload violates the schema at {violation.schema_path}.",
            field=violation.field,
        )


def enforce_schema(
    schema: CompiledSchema, text: Raw, root_name: Literal["payload", "result"], call: Call, pool: Pool
) -> SchemaViolation | None:
    """Return the violation that fails `call`, if any. With `schema_validation: warn`, record a warning instead."""
    violation = schema.find_violation(text, root_name)
    if violation and pool.policy.schema_validation == "warn":
        call.warnings.append(str(violation))
        call.logged_warnings.append(f"The {root_name} violates the schema at {violation.schema_path}.")
        return None
    return violation
