"""The state machine of one call: failover, retries, hedging, fallback and the final error.

An undelivered call always fails over: to each other endpoint, then to the next channel, and then to the fallback pool.
A call that may have run is sent again only if it is idempotent, either as a retry after a failure or as a hedge once an
attempt exceeds its timeout. Retries and hedges count against `max_attempts` and the retry budget. The first response
wins.

Each event returns the next action, or None if the driver only has to wait for what is already outstanding. Exactly one
action is terminal. Attempts that are in flight at that point must still be reported.
"""

from collections.abc import Sequence

from agent_reach.dispatch.attempt import Attempt
from agent_reach.dispatch.call import BaseCall
from agent_reach.dispatch.interfaces import Permit
from agent_reach.dispatch.machine import accounting, routes
from agent_reach.dispatch.machine.accounting import AttemptTracker
from agent_reach.dispatch.machine.actions import Action, Complete, Fail, StartAttempt
from agent_reach.dispatch.machine.environment import DispatchEnvironment
from agent_reach.dispatch.machine.failures import Failure, FailureCode, select_reported_attempt
from agent_reach.dispatch.machine.selector import (
    EndpointSelector,
    GetMembers,
    Selection,
    SelectionStep,
    select_sole_member,
)
from agent_reach.dispatch.outcome import OK, Outcome
from agent_reach.dispatch.pool import Channel, Pool
from agent_reach.dispatch.skip_reasons import SkipCode, SkipReason

# An attempt that loses to a hedge keeps running until this multiple of its timeout. That distinguishes an endpoint that
# has slowed down, whose timeout should grow, from one that hangs.
GRACE_TIMEOUT_MULTIPLE = 2

_ATTEMPT_IN_FLIGHT = SkipReason(SkipCode.ATTEMPT_IN_FLIGHT)


class CallStateMachine:
    """Makes every routing decision for one call. It is the only writer of `call.state`, and is not thread-safe."""

    __slots__ = (
        "_can_defer",
        "_can_hedge",
        "_channel_index",
        "_channels",
        "_environment",
        "_failover_count",
        "_get_allowed_members",
        "_has_ended",
        "_is_selecting",
        "_pool",
        "_retry_count",
        "_selector",
        "_trackers",
        "_unix_time_offset",
        "call",
    )

    _channels: Sequence[Channel]  # those of `_pool` that the call may use, in order
    _channel_index: int

    def __init__(
        self,
        call: BaseCall,
        pool: Pool,
        environment: DispatchEnvironment,
        unix_time_offset: float,
        *,
        can_hedge: bool = True,
        can_defer: bool = False,
        get_allowed_members: GetMembers | None = None,
    ) -> None:
        """Prepare to dispatch `call`, which has been validated for `pool`.

        `unix_time_offset` converts `now` to the Unix time in which breaker statuses are shared.
        Pass `can_hedge=False` if the driver cannot run attempts concurrently. Attempts then have no timeout.
        Pass `can_defer=True` if another dispatcher has further endpoints: the call then fails with `should_defer`
        instead of returning to an endpoint that it has tried.
        `get_allowed_members` restricts the call to some members of `pool`. It is called again for each selection.
        """
        self.call, self._pool, self._environment = call, pool, environment
        self._unix_time_offset = unix_time_offset
        self._can_hedge, self._can_defer, self._get_allowed_members = can_hedge, can_defer, get_allowed_members
        self._trackers: dict[Attempt, AttemptTracker] = {}  # the attempts in flight
        self._selector: EndpointSelector | None = None  # for the current route, created on demand
        self._retry_count = 0  # retries and hedges on the current route
        self._failover_count = 0  # undelivered attempts that have not been replaced yet
        self._is_selecting = False  # whether a preparatory action is outstanding
        self._has_ended = False

    def start(self, now: float) -> Action | None:
        self._enter_pool(self._pool)
        if self._channels and len(self._pool.members) == 1:
            members = self._get_allowed_members() if self._get_allowed_members else self._pool.members
            selection = select_sole_member(
                self.call, self._pool, self._channels[0], members, self._unix_time_offset, now
            )
            if selection:
                return self._start_attempt(selection, now)
        return self._select_on_remaining_routes(now)

    def handle_attempt_result(self, attempt: Attempt, now: float) -> Action | None:
        """Account for `attempt`, whose transport has returned or was cancelled."""
        state, tracker = self.call.state, self._trackers.pop(attempt)
        has_succeeded = attempt.outcome is OK
        if has_succeeded:
            if not attempt.has_response:
                self._record_response(tracker, now)
        elif attempt.outcome is Outcome.ABANDONED and now >= self.call.deadline and not state.winner:
            state.has_deadline_expired = True  # the transport enforced the deadline itself
        tracker.record_end(now)
        if self._has_ended:
            return None
        if has_succeeded and state.winner is attempt:
            self._has_ended = True
            return Complete(attempt)
        if state.winner:
            return self._fail_call(Failure(FailureCode.ATTEMPT_FAILED, attempt)) if state.winner is attempt else None
        if state.has_deadline_expired:
            return self._fail_call(Failure(FailureCode.DEADLINE_EXCEEDED))
        return self._handle_failed_attempt(tracker, now)

    def handle_stream_start(self, attempt: Attempt, now: float) -> bool:
        """Record the first event of `attempt`. Return whether it won, so that its events go to the caller."""
        self._record_response(self._trackers[attempt], now)
        return self.call.state.winner is attempt

    def handle_attempt_timeout(self, attempt: Attempt, now: float) -> Action | None:
        """Hedge `attempt`, which is still in flight at its `hedge_at`."""
        self._trackers[attempt].has_timed_out = True
        return None if self._has_ended or self.call.state.winner else self._start_further_attempt(now)

    def handle_permit(self, permit: Permit | None, now: float) -> Action | None:
        """Take ownership of `permit`, the result of `AcquirePermit`."""
        if self._is_selecting:
            return self._follow_step(self._get_selector().handle_permit(permit, now), now)
        if permit:
            permit.rollback()
        return None

    def handle_affinity(self, agent_id: str | None, now: float) -> Action | None:
        return (
            self._follow_step(self._get_selector().handle_affinity(agent_id, now), now) if self._is_selecting else None
        )

    def handle_refusal(self, error: Exception, now: float) -> Action | None:
        """Fail with `error`, unless only a retry or a hedge was refused."""
        return self._follow_step(Failure(FailureCode.REFUSED, error=error), now) if self._is_selecting else None

    def handle_timer(self, now: float) -> Action | None:
        return self._follow_step(self._get_selector().select_endpoint(now), now) if self._is_selecting else None

    def handle_deadline(self) -> Fail | None:
        if self._has_ended:
            return None
        self.call.state.has_deadline_expired = True
        return self._fail_call(Failure(FailureCode.DEADLINE_EXCEEDED))

    def cancel(self) -> Fail | None:
        return None if self._has_ended else self._fail_call(Failure(FailureCode.CANCELLED))

    def get_cancellation_time(self, attempt: Attempt, now: float) -> float:
        """Return when to cancel `attempt`, which is in flight and has lost to the winner."""
        if attempt.timeout_seconds is None or not self._trackers[attempt].is_slow(now):
            return now
        return min(attempt.started_at + GRACE_TIMEOUT_MULTIPLE * attempt.timeout_seconds, self.call.deadline)

    def _enter_pool(self, pool: Pool) -> None:
        call, request, state = self.call, self.call.request, self.call.state
        self._pool = state.pool = state.visited_pools[pool.name] = pool
        state.subset = None
        state.is_idempotent = pool.idempotent if request.idempotent is None else request.idempotent
        state.has_session_affinity = bool(request.session or pool.policy.sticky_session) and not request.pinned_agent_id
        pool.has_served_calls = True
        pool.retry_budgets[request.priority].record_call(call.started_at)
        self._channels, self._channel_index = routes.get_ordered_channels(call, pool, self._environment.routes), 0

    def _leave_route(self) -> None:
        self._channel_index += 1
        self._selector, self._retry_count, self._failover_count = None, 0, 0

    def _get_selector(self) -> EndpointSelector:
        if self._selector is None:
            channel = self._channels[self._channel_index]
            self._selector = EndpointSelector(
                self.call, self._pool, channel, self._environment, self._unix_time_offset, self._get_allowed_members
            )
            for tracker in self._trackers.values():
                self._selector.excluded[tracker.member] = _ATTEMPT_IN_FLIGHT
        return self._selector

    def _select_on_remaining_routes(self, now: float) -> Action | None:
        """Try this route, the further channels and the fallback pools. No attempt is in flight or was delivered."""
        while True:
            while self._channel_index < len(self._channels):
                if (step := self._get_selector().select_endpoint(now)) is not None:
                    return self._follow_step(step, now)
                self._leave_route()
            fallback = routes.find_next_pool(self.call, self._pool, self._environment.routes)
            if fallback is None:
                return self._fail_call(Failure(FailureCode.NO_ENDPOINT, should_defer=self._can_defer))
            self._get_allowed_members = None
            self._enter_pool(fallback)

    def _follow_step(self, step: SelectionStep, now: float) -> Action | None:
        """Turn the selector's `step` into an action."""
        self._is_selecting = False
        if isinstance(step, Selection):
            return self._start_attempt(step, now)
        if step is not None and not isinstance(step, Failure):
            self._is_selecting = True
            return step
        # No attempt can start. That ends the call only if no earlier attempt can succeed or has an error to report.
        if self._trackers:
            return None
        if self._get_selector().tried:
            return self._fail_with_attempt()
        if step is not None:
            return self._fail_call(step)
        self._leave_route()
        return self._select_on_remaining_routes(now)

    def _start_attempt(self, selection: Selection, now: float) -> StartAttempt:
        call, state, pool, environment = self.call, self.call.state, self._pool, self._environment
        channel = self._channels[self._channel_index]
        tracker = accounting.start_attempt(
            call, pool, channel, selection, environment, self._unix_time_offset, self._can_hedge, now
        )
        attempt, hedge_at = tracker.attempt, None
        if attempt.timeout_seconds and state.is_idempotent and self._may_hedge():
            hedge_at = now + attempt.timeout_seconds
        self._trackers[attempt] = tracker
        state.attempts.append(attempt)
        if self._selector:
            self._selector.excluded[selection.member] = _ATTEMPT_IN_FLIGHT
            if state.subset is None and (subsets := environment.subsets.get_selector(pool)):
                state.subset = subsets.subset_by_agent_id.get(attempt.agent_id)
        return StartAttempt(attempt, selection.member, hedge_at)

    def _may_hedge(self) -> bool:
        # A session's state is on one endpoint, so it cannot be hedged.
        return not self.call.state.has_session_affinity and (bool(self._trackers) or self._has_attempts_left())

    def _has_attempts_left(self) -> bool:
        """Return whether a call that may have run can be sent again."""
        attempt_count = self.call.request.in_process_attempts + 1 + self._retry_count
        return self.call.state.is_idempotent and attempt_count < self._pool.get_max_attempts(
            self._channels[self._channel_index]
        )

    def _record_response(self, tracker: AttemptTracker, now: float) -> None:
        tracker.record_response(now)
        if not (self._has_ended or self.call.state.winner):
            self.call.state.winner = tracker.attempt
            self._is_selecting = False

    def _handle_failed_attempt(self, tracker: AttemptTracker, now: float) -> Action | None:
        attempt, member, selector = tracker.attempt, tracker.member, self._get_selector()
        if attempt.delivered == "no":
            reason = SkipReason(SkipCode.UNDELIVERED, attempt.reason)
            selector.excluded[member] = self.call.state.skip_reasons[attempt.agent_id] = reason
            self._failover_count += 1
        elif attempt.outcome is Outcome.REJECTED:
            return self._fail_call(Failure(FailureCode.ATTEMPT_FAILED, select_reported_attempt(self.call.state)))
        else:
            selector.tried.add(member)
            if self._can_defer:
                selector.excluded[member] = SkipReason(SkipCode.ALREADY_TRIED)
            else:
                selector.excluded.pop(member, None)
        return self._start_further_attempt(now)

    def _start_further_attempt(self, now: float) -> Action | None:
        """Fail over, retry or hedge, unless an attempt is being prepared or is still within its timeout."""
        if self._is_selecting or not all(tracker.is_slow(now) for tracker in self._trackers.values()):
            return None
        if self._failover_count:  # a failover counts against neither `max_attempts` nor the retry budget
            self._failover_count -= 1
        elif not self._try_admit_retry(now):
            return None if self._trackers else self._fail_with_attempt()
        return self._follow_step(self._get_selector().select_endpoint(now), now)

    def _try_admit_retry(self, now: float) -> bool:
        if not (self._has_attempts_left() and self._get_selector().get_eligible_members(now)):
            return False
        if not self._pool.retry_budgets[self.call.request.priority].try_withdraw(now):
            self.call.state.is_retry_budget_exhausted = True
            return False
        self._retry_count += 1
        return True

    def _fail_with_attempt(self) -> Fail:
        state = self.call.state
        should_defer = self._can_defer and self._has_attempts_left() and not state.is_retry_budget_exhausted
        attempt = select_reported_attempt(state)
        return self._fail_call(Failure(FailureCode.ATTEMPT_FAILED, attempt, should_defer=should_defer))

    def _fail_call(self, failure: Failure) -> Fail:
        self._has_ended, self._is_selecting = True, False
        return Fail(failure)
