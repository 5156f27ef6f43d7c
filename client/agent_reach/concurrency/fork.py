"""Resets the library's process-wide state in a forked child, which inherits the state but none of its threads."""

import os
from collections.abc import Callable

ForkHook = Callable[[], None]

_reset_hooks: list[ForkHook] = []
_restore_hooks: list[ForkHook] = []
_inherited_objects: list[object] = []


def register_reset_hook(hook: ForkHook) -> ForkHook:
    """Run `hook` in a forked child, to discard inherited state. It must not depend on another reset hook."""
    _reset_hooks.append(hook)
    return hook


def register_restore_hook(hook: ForkHook) -> ForkHook:
    """Run `hook` in a forked child after every reset hook, so that it can use the library again."""
    _restore_hooks.append(hook)
    return hook


def prevent_finalization(*inherited_objects: object) -> None:
    """Keep `inherited_objects` alive in the child. Finalizing an event loop or a task can modify the parent's epoll."""
    _inherited_objects.extend(inherited_objects)


def _run_hooks() -> None:
    for hook in (*_reset_hooks, *_restore_hooks):
        hook()


if hasattr(os, "register_at_fork"):  # unavailable on Windows
    os.register_at_fork(after_in_child=_run_hooks)
