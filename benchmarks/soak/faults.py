"""Types for injected faults and the outages that they cause."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple


class Fault(NamedTuple):
    """A fault that is active inside the context manager `inject()`, and is repaired on exit."""

    name: str
    inject: Callable[[], AbstractContextManager[object]]
    paused_process: str = ""  # the name of the process that it pauses, if any


class FaultWindow(NamedTuple):
    """Faults that are injected together for `seconds`."""

    faults: tuple[Fault, ...]
    seconds: float


@dataclass
class Outage:
    window: FaultWindow
    started_at: float
    repaired_at: float
    recovered_at: float
    unmet_conditions: list[str]  # recovery conditions that still failed at the timeout

    @property
    def name(self) -> str:
        return " and ".join(fault.name for fault in self.window.faults)
