"""Derives incidents from endpoint state. Every action that can affect `down_reason` calls `reconcile_incident`."""

from datetime import datetime
from typing import NamedTuple

from django.utils import timezone

from registry.models import Endpoint, Incident

Resolution = Incident.Resolution

MAX_STORED_INTERVALS = 200


class IncidentEndEvent(NamedTuple):
    """An event that may end an incident. `description` is a clause that follows "Ended at TIME:"."""

    description: str
    resolution: Resolution = Resolution.RECOVERED


RETIRED = IncidentEndEvent("it never came back, and was retired", Resolution.RETIRED)
DRAINED = IncidentEndEvent("an operator drained it", Resolution.WITHDRAWN)
DELETED = IncidentEndEvent("an operator deleted it", Resolution.WITHDRAWN)
REMOVED = IncidentEndEvent("an operator removed it", Resolution.WITHDRAWN)
LEAVING = IncidentEndEvent("it is shutting down", Resolution.WITHDRAWN)
DEREGISTERED = IncidentEndEvent("it deregistered", Resolution.WITHDRAWN)
REGISTERED = IncidentEndEvent("it registered again")
RESTORED = IncidentEndEvent("an operator restored it")


def get_incident_status(incident: Incident) -> str:
    """Return "down" for an open incident, and otherwise its `resolution`."""
    return (incident.resolution or Resolution.RECOVERED.value) if incident.ended_at else "down"


def reconcile_incident(endpoint: Endpoint, end_event: IncidentEndEvent) -> None:
    """Open or close the endpoint's incident. `end_event` is the current event, and is stored if it closes one."""
    now = timezone.now()
    incident = Incident.objects.filter(agent_id=endpoint.agent_id).first()
    if incident and not incident.ended_at:
        if not endpoint.down_reason:
            _close_incident(incident, end_event, now)
    elif endpoint.down_reason:
        _open_incident(endpoint, incident, now)


def _close_incident(incident: Incident, end_event: IncidentEndEvent, now: datetime) -> None:
    incident.ended_intervals = incident.get_outage_intervals(now)[-MAX_STORED_INTERVALS:]
    incident.ended_downtime_seconds += (now - incident.down_since).total_seconds()
    incident.ended_at = now
    incident.ending, incident.resolution = end_event.description, end_event.resolution
    incident.save()


def _open_incident(endpoint: Endpoint, previous_incident: Incident | None, now: datetime) -> None:
    """Reopen `previous_incident` if it ended within MERGE_WINDOW, and otherwise create an incident."""
    if previous_incident and previous_incident.ended_at and now - previous_incident.ended_at < Incident.MERGE_WINDOW:
        incident = previous_incident
        incident.times += 1
    else:
        incident = Incident(agent_id=endpoint.agent_id, began_at=now)
    served_capabilities = endpoint.advertised_capabilities.exclude(capability=None)
    incident.capabilities = sorted(set(served_capabilities.values_list("capability__name", flat=True)))
    incident.cause, incident.down_since = endpoint.down_reason, now
    incident.ended_at, incident.ending, incident.resolution = None, "", ""
    incident.save()
