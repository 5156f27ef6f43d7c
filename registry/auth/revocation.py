"""Interrupts requests in flight when their API key is revoked or changed."""

from collections.abc import Callable
from types import TracebackType

from reach_common.cancellation import convert_cancellation
from reach_common.errors import Problem
from reach_common.http.timer_wheel import timer_wheel
from registry.auth.key_cache import ApiKeyCache, Caller

# Takes the API key's current state, or None if it is revoked. Returns the error that ends the request, if any.
AccessCheck = Callable[[Caller | None], Problem | None]


def build_revocation_error() -> Problem:
    return Problem("unauthenticated", "This API key was revoked while the request was in flight.", delivered="unknown")


def check_not_revoked(current_caller: Caller | None) -> Problem | None:
    return None if current_caller else build_revocation_error()


class AccessEnforcer:
    """Tracks the guarded requests of one relay."""

    def __init__(self, api_keys: ApiKeyCache) -> None:
        self.api_keys = api_keys
        self.active_guards: set[AccessGuard] = set()

    def create_guard(self, caller: Caller, check: AccessCheck = check_not_revoked) -> "AccessGuard":
        return AccessGuard(caller, check, self)

    def enforce_all_guards(self) -> None:
        """Interrupt each guarded block whose check now fails. Call it after the API key cache has changed."""
        for guard in list(self.active_guards):
            guard.enforce_access()


class AccessGuard:
    """Cancels its block and raises the error from `check`, as `asyncio.timeout` raises TimeoutError.

    `check` runs only after the API key of `caller` has changed. A `caller` with no API key is never interrupted.
    """

    __slots__ = ("_caller", "_check", "_enforcer", "_error", "_task")

    def __init__(self, caller: Caller, check: AccessCheck, enforcer: AccessEnforcer) -> None:
        self._caller, self._check, self._enforcer = caller, check, enforcer
        self._error: Problem | None = None

    def __enter__(self) -> None:
        if self._caller.key_id:
            if error := self._find_error():
                raise error
            self._task = timer_wheel.get_current_task()
            self._enforcer.active_guards.add(self)

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._enforcer.active_guards.discard(self)
        if self._error:
            convert_cancellation(self._task, error_type, self._error)

    def enforce_access(self) -> None:
        if error := self._find_error():
            self._enforcer.active_guards.discard(self)
            self._error = error
            self._task.cancel()

    def _find_error(self) -> Problem | None:
        current_caller = self._enforcer.api_keys.get_by_id(self._caller.key_id)
        return None if current_caller is self._caller else self._check(current_caller)
