import pytest

from console.queries.impact_analysis import predict_drain_impact
from registry.models import Capability, Endpoint
from tests.support.console import define_tools, open_breaker, set_drained, store_tool_calls
from tests.support.factories import create_endpoints, store_statistics


def predict_impact(agent_id):
    return [
        (route.would_break, route.impact) for route in predict_drain_impact(Endpoint.objects.get(agent_id=agent_id))
    ]


@pytest.fixture
def fallback_cycle(db):
    """`main` has callers, and falls back to `middle`, which is down, and then to `spare`."""
    for name in ("main", "middle", "spare"):
        create_endpoints(name, f"{name}-1")
    for name, fallback in (("main", "middle"), ("middle", "spare"), ("spare", "main")):
        Capability.objects.filter(name=name).update(fallback=Capability.objects.get(name=fallback))
    store_statistics("call", 3, "main")
    open_breaker("middle-1")


def test_draining_primary_reroutes_to_first_healthy_fallback(fallback_cycle):
    assert predict_impact("main-1") == [(False, "Calls will go to the fallback spare.")]


def test_draining_fallback_breaks_callers_only_while_it_is_in_use(fallback_cycle):
    assert predict_impact("spare-1") == []
    open_breaker("main-1")
    assert predict_impact("spare-1") == [(True, "No other healthy provider.")]


def test_drain_impact_follows_tool_fallback(db):
    define_tools("spare")
    define_tools("main", fallback="spare")
    store_tool_calls("main", 3)
    assert predict_impact("tool:main") == [(False, "Calls will go to the fallback tool:spare.")]
    assert predict_impact("tool:spare") == []
    set_drained("tool:main")
    assert predict_impact("tool:spare") == [(True, "No other healthy provider.")]
