import asyncio
import time

import pytest

from agent_reach.concurrency.deadline_scope import DeadlineScope
from agent_reach.concurrency.sync_bridge import DeadlineExceeded


def create_scope(timeout_seconds):
    return DeadlineScope(asyncio.get_running_loop(), time.monotonic() + timeout_seconds)


async def wait_in_scope(timeout_seconds):
    with create_scope(timeout_seconds):
        await asyncio.Event().wait()


def run_with_timeout(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 30))


def test_each_scope_expires_at_its_own_deadline():
    async def check_scopes():
        distant, second, first = (asyncio.create_task(wait_in_scope(seconds)) for seconds in (3600, 0.002, 0))
        await asyncio.wait([first, second])
        assert isinstance(first.exception(), DeadlineExceeded)
        assert isinstance(second.exception(), DeadlineExceeded)
        assert not distant.done()

    run_with_timeout(check_scopes())


def test_exited_scope_does_not_cancel_its_task():
    async def check_scopes():
        with create_scope(0) as scope:
            pass
        scope.abort_threadsafe(KeyError())
        with pytest.raises(DeadlineExceeded):
            await wait_in_scope(0.002)
        assert asyncio.current_task().cancelling() == 0

    run_with_timeout(check_scopes())


def test_abort_raises_its_error():
    async def abort_scope():
        with create_scope(3600) as scope:
            scope.abort_threadsafe(KeyError())
            await asyncio.Event().wait()

    with pytest.raises(KeyError):
        run_with_timeout(abort_scope())


def test_outside_cancellation_takes_precedence():
    async def abort_and_cancel():
        with create_scope(3600) as scope:
            scope.abort(KeyError())
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(abort_and_cancel())


def test_outer_deadline_passes_through_an_inner_scope():
    async def check_scopes():
        with pytest.raises(DeadlineExceeded), create_scope(0):  # noqa: PT012
            with pytest.raises(asyncio.CancelledError) as raised:
                await wait_in_scope(3600)
            raise raised.value

    run_with_timeout(check_scopes())
