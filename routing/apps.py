"""Tells the registry, at start-up, how to check whether an unreachable endpoint still serves calls."""

from django.apps import AppConfig


class RoutingConfig(AppConfig):
    name = "routing"

    def ready(self) -> None:
        from registry.actions.health import serving_checks
        from routing.observability.stats_queries import is_serving_calls

        serving_checks.append(is_serving_calls)
