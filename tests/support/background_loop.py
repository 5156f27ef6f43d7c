"""An event loop in a daemon thread, for synchronous tests."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """The thread starts on first use."""

    def __init__(self, name: str, loop_factory: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop):
        self._name, self._loop_factory = name, loop_factory

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        loop = self._loop_factory()
        threading.Thread(target=loop.run_forever, name=self._name, daemon=True).start()
        return loop

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T], timeout: float = 60) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(timeout)
