"""Interruption of a guarded block when its API key changes."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from reach_common.errors import Problem
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.auth.revocation import AccessEnforcer

CALLER = Caller("worker", "agent", Grants(), key_id=1)


@pytest.fixture
def callers_by_id():
    return {CALLER.key_id: CALLER}


@pytest.fixture
def enforcer(callers_by_id):
    return AccessEnforcer(SimpleNamespace(get_by_id=callers_by_id.get))


def run_guarded_block(enforcer, during_block):
    """Call `during_block(task)` while `task` waits in a guarded block, then let the block finish."""

    async def wait_in_block(event):
        with enforcer.create_guard(CALLER):
            await event.wait()
        return "finished"

    async def run_task():
        task = asyncio.create_task(wait_in_block(event := asyncio.Event()))
        await asyncio.sleep(0)
        during_block(task)
        enforcer.enforce_all_guards()
        event.set()
        return await task

    return asyncio.run(run_task())


def test_revocation_interrupts_the_block(enforcer, callers_by_id):
    with pytest.raises(Problem) as raised:
        run_guarded_block(enforcer, lambda _: callers_by_id.clear())
    assert raised.value.code == "unauthenticated"
    assert raised.value.delivered == "unknown"


def test_change_that_passes_the_check_does_not_interrupt_the_block(enforcer, callers_by_id):
    changed_callers = {CALLER.key_id: replace(CALLER, max_concurrency=1)}
    assert run_guarded_block(enforcer, lambda _: callers_by_id.update(changed_callers)) == "finished"
    assert enforcer.active_guards == set()


def test_concurrent_cancellation_is_not_replaced_by_the_error(enforcer, callers_by_id):
    def revoke_and_cancel(task):
        callers_by_id.clear()
        task.cancel()

    with pytest.raises(asyncio.CancelledError):
        run_guarded_block(enforcer, revoke_and_cancel)


def test_revoked_api_key_cannot_enter_the_block(enforcer, callers_by_id):
    callers_by_id.clear()
    with pytest.raises(Problem) as raised, enforcer.create_guard(CALLER):
        pytest.fail("The block ran.")
    assert raised.value.code == "unauthenticated"
