"""The long-lived objects of one relay, such as its routing table and its dispatcher.

Those objects take their collaborators as constructor arguments. Each package's `wiring.py` constructs its own and adds
them here. Views and middleware are constructed by Django, so they find theirs through the ASGI scope of the request.
"""

from typing import Any, Generic, TypeVar

T = TypeVar("T")

SCOPE_KEY = "reach.services"


class Services:
    """One instance per type."""

    def __init__(self) -> None:
        self._by_type: dict[type, Any] = {}

    def add(self, service: T) -> T:
        self._by_type[type(service)] = service
        return service

    def get(self, service_type: type[T]) -> T:
        service: T = self._by_type[service_type]
        return service


def get_service(request: Any, service_type: type[T]) -> T:
    """Return a service of the relay that received `request`, which is anything with an ASGI `scope`."""
    services: Services = request.scope[SCOPE_KEY]
    return services.get(service_type)


class Inject(Generic[T]):
    """Declares a service as an attribute of a view that has a `services` attribute: `table = Inject(RoutingTable)`."""

    def __init__(self, service_type: type[T]) -> None:
        self._service_type = service_type

    def __get__(self, view: Any, view_class: type) -> T:
        if view is None:  # the schema generator inspects view classes
            return self  # type: ignore[return-value]
        services: Services = view.services
        return services.get(self._service_type)
