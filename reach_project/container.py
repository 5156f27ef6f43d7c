"""Builds the object graph of a relay."""

import console.wiring
import context.wiring
import messaging.wiring
import protocols.a2a.wiring
import protocols.mcp.wiring
import registry.wiring
import routing.wiring
import toolbox.wiring
from reach_common.services import Services
from reach_project.secret_key.fencing import RotationWatcher
from registry.replication.follower import JournalFollower
from routing.lifecycle import RelayLifecycle


def build_services() -> Services:
    """Wire the packages from the bottom layer up, so that each finds the services of the layers below it."""
    services = Services()
    registry.wiring.add_services(services)
    routing.wiring.add_services(services)
    toolbox.wiring.add_services(services)
    messaging.wiring.add_services(services)
    context.wiring.add_services(services)
    protocols.mcp.wiring.add_services(services)
    protocols.a2a.wiring.add_services(services)
    console.wiring.add_services(services)
    # The watcher loads last, so it sees any rotation of the secret key that the caches have read.
    rotation_watcher = services.add(RotationWatcher(services.get(RelayLifecycle)))
    services.get(JournalFollower).register_cache(rotation_watcher)
    return services
