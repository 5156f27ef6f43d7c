"""Reads and writes affinity records from the event loop. Concurrent calls share one query or one commit."""

import asyncio
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q

from protocols.a2a.models import Affinity, ContextAffinity, TaskAffinity
from reach_common.db.executor import DATABASE_TIMEOUT_SECONDS
from reach_common.db.group_commit import Batcher

ID_FIELD_BY_MODEL: dict[type[ContextAffinity | TaskAffinity], str] = {
    ContextAffinity: "context_id",
    TaskAffinity: "task_id",
}


class AffinityKey(NamedTuple):
    model: type[Affinity]
    id: str
    owner: str
    capability: str


class TaskAffinityStore:
    """Its methods raise `DatabaseUnavailable`."""

    def __init__(self) -> None:
        self._read_batcher = Batcher("a2a-reads", _read_batch)
        self._write_batcher = Batcher("a2a-writes", _write_batch)

    async def find_affinities(
        self, owner: str, capability: str, task_ids: Collection[str], context_id: str | None, timeout_seconds: float
    ) -> list[Affinity]:
        """Return the records that `owner` has for `task_ids` and `context_id`."""
        keys = [AffinityKey(TaskAffinity, task_id, owner, capability) for task_id in task_ids]
        if context_id:
            keys.append(AffinityKey(ContextAffinity, context_id, owner, capability))
        return await self._read_batcher.submit_and_wait(keys, timeout_seconds)

    async def save_affinities(
        self, affinities: Sequence[Affinity], timeout_seconds: float = DATABASE_TIMEOUT_SECONDS
    ) -> None:
        """Upsert `affinities`, and return after the commit."""
        await self._write_batcher.submit_and_wait(affinities, timeout_seconds)

    async def close(self) -> None:
        await asyncio.gather(self._read_batcher.close(), self._write_batcher.close())


def _read_batch(batch: list[list[AffinityKey]]) -> list[list[Affinity]]:
    affinity_by_key: dict[AffinityKey, Affinity] = {}
    for model, id_field in ID_FIELD_BY_MODEL.items():
        if model_keys := [key for keys in batch for key in keys if key.model is model]:
            rows = model.objects.filter(**{f"{id_field}__in": {key.id for key in model_keys}})
            if model is ContextAffinity:
                rows = rows.filter(Q(has_context_alias=False) | Q(owner__in={key.owner for key in model_keys}))
            affinity_by_key |= _exclude_superseded(sorted(rows, key=attrgetter("used_at"), reverse=True), model)
    return [[affinity_by_key[key] for key in keys if key in affinity_by_key] for keys in batch]


def _exclude_superseded(
    newest_first: Sequence[Affinity], model: type[ContextAffinity | TaskAffinity]
) -> dict[AffinityKey, Affinity]:
    """Index the records by key, keeping only the latest owner of each agent-issued id.

    An agent with sequential ids issues them again after a restart.
    """
    affinity_by_key: dict[AffinityKey, Affinity] = {}
    latest_owners: dict[tuple[str, str], str] = {}
    for affinity in newest_first:
        key = _build_key(affinity, model)
        is_caller_supplied = model is ContextAffinity and affinity.has_context_alias
        if is_caller_supplied or latest_owners.setdefault((affinity.agent_id, key.id), key.owner) == key.owner:
            affinity_by_key[key] = affinity
    return affinity_by_key


@transaction.atomic
def _write_batch(batch: list[Sequence[Affinity]]) -> list[None]:
    rows = [affinity for affinities in batch for affinity in affinities]
    _restore_stored_states([row for row in rows if isinstance(row, TaskAffinity) and not row.state])
    for model, id_field in ID_FIELD_BY_MODEL.items():
        latest_by_key = {_build_key(row, model): row for row in rows if isinstance(row, model)}
        unique_fields = [id_field, "owner", "capability"]
        model.objects.bulk_create(
            # Write each row once, in the same order on every relay, so that two batches cannot deadlock.
            [latest_by_key[key] for key in sorted(latest_by_key)],  # type: ignore[misc]
            update_conflicts=True,
            unique_fields=unique_fields,
            update_fields=[field.name for field in model._meta.fields if field.name not in ("id", *unique_fields)],
        )
    return [None] * len(batch)


def _restore_stored_states(stateless_affinities: Sequence[TaskAffinity]) -> None:
    """Copy the stored state into each record, so that a response without a status does not erase it."""
    if stateless_affinities:
        rows = TaskAffinity.objects.filter(task_id__in={affinity.task_id for affinity in stateless_affinities})
        stored_by_key = {_build_key(affinity, TaskAffinity): affinity for affinity in rows}
        for affinity in stateless_affinities:
            if stored_affinity := stored_by_key.get(_build_key(affinity, TaskAffinity)):
                affinity.state, affinity.changed_at = stored_affinity.state, stored_affinity.changed_at


def _build_key(affinity: Affinity, model: type[ContextAffinity | TaskAffinity]) -> AffinityKey:
    return AffinityKey(model, getattr(affinity, ID_FIELD_BY_MODEL[model]), affinity.owner, affinity.capability)
