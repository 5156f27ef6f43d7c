"""Support for context managers that interrupt their block by cancelling its task, as `asyncio.timeout` does."""

import asyncio


def convert_cancellation(task: asyncio.Task[object], error_type: type[BaseException] | None, error: Exception) -> None:
    """Withdraw one `task.cancel()`, and raise `error` in place of the CancelledError that it caused.

    Call it from `__exit__` with the block's `error_type`. If something else has also cancelled `task`, the
    CancelledError propagates.
    """
    if not task.uncancel() and error_type is asyncio.CancelledError:
        raise error from None
