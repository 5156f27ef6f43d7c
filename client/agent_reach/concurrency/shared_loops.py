"""Event loops for async handlers that have no usable loop of their own. Each runs in a daemon thread."""

import asyncio

from agent_reach.concurrency import fork
from agent_reach.concurrency.sync_bridge import blocked_loops
from agent_reach.concurrency.thread_pool import start_daemon_thread
from agent_reach.wire.types import MAX_HOPS

_shared_loops: list[asyncio.AbstractEventLoop] = []


def select_loop(home_loop: asyncio.AbstractEventLoop | None, trace_id: str) -> asyncio.AbstractEventLoop:
    """Return `home_loop` or a shared loop, skipping any that a sync call in the trace `trace_id` is blocking.

    That call waits for the one being scheduled, so using its loop would deadlock.
    """
    for loop in (home_loop, *_shared_loops) if home_loop and home_loop.is_running() else _shared_loops:
        if blocked_loops.get(loop) != trace_id:
            return loop
    if len(_shared_loops) <= MAX_HOPS:  # each hop of a trace can block one loop
        new_loop = asyncio.new_event_loop()
        start_daemon_thread(new_loop.run_forever)
        _shared_loops.append(new_loop)
    return _shared_loops[-1]


@fork.register_reset_hook
def _discard_inherited_loops() -> None:
    fork.prevent_finalization(*_shared_loops)
    _shared_loops.clear()
