"""Imports the official SDKs on first use, off the event loop. They are slow to import and take tens of megabytes."""

import asyncio
from importlib import import_module
from threading import Lock
from types import ModuleType

_import_lock = Lock()  # the MCP SDK has circular imports, which are unsafe across threads


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    @property
    def is_loaded(self) -> bool:
        return self._module is not None

    def load_blocking(self) -> ModuleType:
        if self._module is None:
            with _import_lock:
                self._module = import_module(self._name)
        return self._module

    async def load(self) -> ModuleType:
        return self._module or await asyncio.to_thread(self.load_blocking)
