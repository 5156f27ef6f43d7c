"""Client library for Agent-Reach: register an agent with a relay, and call other agents through it."""

from agent_reach.api import (
    acall_tool,
    apublish,
    areach,
    arequest,
    astream,
    call_tool,
    list_tools,
    publish,
    reach,
    register,
    request,
    stream,
    subscribe,
)
from agent_reach.call_context import Call, current_call, part_of
from agent_reach.client import Client
from agent_reach.context import Context, Window
from agent_reach.errors import (
    AccessDenied,
    AgentFailed,
    InvalidRequest,
    NoProvider,
    ReachError,
    ReachTimeout,
    Reject,
    Rejected,
    Unavailable,
)
from agent_reach.messaging.message import Message
from agent_reach.messaging.subscription import Subscription
from agent_reach.provider.handle import Handle
from agent_reach.wire.types import AgentEndpoint

__all__ = [
    "AccessDenied",
    "AgentEndpoint",
    "AgentFailed",
    "Call",
    "Client",
    "Context",
    "Handle",
    "InvalidRequest",
    "Message",
    "NoProvider",
    "ReachError",
    "ReachTimeout",
    "Reject",
    "Rejected",
    "Subscription",
    "Unavailable",
    "Window",
    "acall_tool",
    "apublish",
    "areach",
    "arequest",
    "astream",
    "call_tool",
    "current_call",
    "list_tools",
    "part_of",
    "publish",
    "reach",
    "register",
    "request",
    "stream",
    "subscribe",
]
