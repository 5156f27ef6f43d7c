"""Stores the state machine's events."""

from functools import partial

from agent_reach.dispatch.circuit_breaker import BreakerStatus
from agent_reach.dispatch.pool import Host
from registry.actions import health
from registry.replication.follower import JournalFollower
from routing.observability.recorder import Recorder


class RelayObserver:
    """The relay's `Observer`: attempts go to the recorder, and breaker transitions to the journal."""

    def __init__(self, recorder: Recorder, journal_follower: JournalFollower) -> None:
        self.record_attempt = recorder.record_attempt
        self._journal_follower = journal_follower

    def record_breaker_transition(self, host: Host, channel_type: str, status: BreakerStatus) -> None:
        self._journal_follower.write_behind(
            partial(health.record_breaker_transition, host.agent_id, channel_type, status)
        )
