"""Constructs the journal follower, the API key cache, the access enforcer and the writers of heartbeats."""

from reach_common.services import Services
from registry.actions.heartbeats import HeartbeatWriter
from registry.auth.key_cache import ApiKeyCache
from registry.auth.revocation import AccessEnforcer
from registry.replication.follower import JournalFollower
from registry.replication.relay_heartbeat import RelayHeartbeat


def add_services(services: Services) -> None:
    follower = services.add(JournalFollower())
    api_key_cache = services.add(ApiKeyCache())
    access_enforcer = services.add(AccessEnforcer(api_key_cache))
    follower.register_cache(api_key_cache)
    follower.listeners.append(access_enforcer.enforce_all_guards)
    relay_heartbeat = services.add(RelayHeartbeat())
    services.add(HeartbeatWriter(relay_heartbeat))
