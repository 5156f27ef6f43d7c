"""What the state machines of one dispatcher share."""

from random import Random
from typing import Any

from agent_reach.dispatch.interfaces import CapacitySource, Observer, RouteSource
from agent_reach.dispatch.subsetting import SubsetCache


class DispatchEnvironment:
    """The collaborators that the state machine calls synchronously. Without `admission`, limits are ignored."""

    def __init__(
        self,
        routes: RouteSource[Any],
        observer: Observer[Any],
        random: Random,
        admission: CapacitySource[Any] | None = None,
    ) -> None:
        self.routes = routes
        self.observer = observer
        self.random = random
        self.admission = admission
        self.subsets = SubsetCache(random)
