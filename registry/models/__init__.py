"""The registry's models, one module per aggregate. Change them only through `registry.actions`."""

from registry.models.api_keys import ApiKey, RegistryUsage
from registry.models.capabilities import Alias, Capability, CapabilityRequest, SchemaVersion
from registry.models.endpoints import TOOL_OWNER, TOOL_PREFIX, Endpoint, EndpointCapability, EndpointTombstone
from registry.models.incidents import Incident
from registry.models.journal import JournalEntry
from registry.models.relays import RelayInstance
from registry.models.settings import LayeredSettings, Policy, Settings

__all__ = [
    "TOOL_OWNER",
    "TOOL_PREFIX",
    "Alias",
    "ApiKey",
    "Capability",
    "CapabilityRequest",
    "Endpoint",
    "EndpointCapability",
    "EndpointTombstone",
    "Incident",
    "JournalEntry",
    "LayeredSettings",
    "Policy",
    "RegistryUsage",
    "RelayInstance",
    "SchemaVersion",
    "Settings",
]
