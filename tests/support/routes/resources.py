"""Lists the relay's routes, and creates a resource for each parameter of their paths."""

import re
from collections import ChainMap
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

from django.urls import URLResolver, get_resolver

from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.environment import make_unique_name
from tests.support.protocols import a2a
from tests.support.routes.route_rules import ADMIN_SITE_PATHS, ALL_GRANTS
from tests.support.stubs.stub_agent import StubAgent

PRIVATE_TEXT = "for-the-owner-only"
METADATA_TEXT = "for-the-owner-and-the-console"


class Routes(NamedTuple):
    api: set[str]  # "METHOD route"
    console: set[str]
    admin: set[str]


def list_routes():
    routes = Routes(set(), set(), set())
    for pattern, view in _iter_patterns(get_resolver().url_patterns):
        untyped_pattern = re.sub(r"<\w+:", "<", pattern)
        route = re.sub(r"\(\?P(<\w+>)[^)]*\)|[\\^$]Z?", lambda match: match[1] or "", untyped_pattern)
        if methods := getattr(getattr(view, "view_class", None), "handlers", None):
            routes.api.update(f"{method} {route}" for method in methods)
        else:
            (routes.admin if route.startswith("admin/") else routes.console).add(route)
    return routes


def build_path(route, resources, **parameters):
    """Fill in the parameters of `route`. `<name>` is the name of the resource that its first segment refers to."""
    resource_type = route.removeprefix("api/").partition("/")[0]
    parameters = ChainMap(parameters, resources.ids, {"name": resources.names.get(resource_type)})
    return "/" + re.sub(r"<(\w+)>", lambda match: str(parameters[match[1]]), route)


def iter_admin_model_paths(deployment, resources):
    for route in sorted(list_routes().admin - ADMIN_SITE_PATHS.keys()):
        _, app_label, model_name, _ = route.split("/", 3)
        first_id = deployment.execute_sql(f"SELECT min(id) AS id FROM {app_label}_{model_name}")[0]["id"]
        yield build_path(route, resources, object_id=first_id or 1, id=first_id)


@contextmanager
def create_resources(deployment, admin):
    """Create one resource of each type with the same owner, and a valid request body for each API operation."""
    agent, a2a_agent = StubAgent(make_unique_name("agent")).start(), a2a.StubA2aAgent()
    owner = admin.create_api_key(make_unique_name("first_owner"), **ALL_GRANTS)
    capability, a2a_capability = admin.create_capability(), admin.create_capability()
    admin.post(f"/api/capabilities/{capability}/schemas", version="1", input_schema=True).assert_ok()
    owner.register(agent, capability, metadata={"note": METADATA_TEXT})
    owner.register(a2a_agent, a2a_capability, protocol="a2a")
    admin.wait_for_endpoint(a2a_agent, health="healthy")
    requester, pending_tag = admin.create_api_key(context_owners=["*"]), make_unique_name("pending")
    requester.post("/api/register", agent_id=pending_tag, capabilities=[pending_tag], url=agent.url).assert_ok()

    unrouted = publish_message(owner, make_unique_name("unrouted"), PRIVATE_TEXT).assert_ok()
    (dead_letter,) = [letter for letter in list_dead_letters(owner) if letter["message_id"] == unrouted["id"]]
    topic = make_unique_name("topic")
    subscription = SubscriptionClient(owner, topic, lease_seconds=3600)
    for _ in range(3):
        publish_message(owner, topic, PRIVATE_TEXT).assert_ok()
    leased_messages = owner.post(f"{subscription.path}/pull", max=2, lease=7)["messages"]
    receipts = [{"receipts": [message["receipt"]]} for message in leased_messages]

    context, append_body = make_unique_name("context"), {"messages": [{"role": "user", "content": PRIVATE_TEXT}]}
    owner.post(f"/api/contexts/{context}/messages", **append_body).assert_ok()
    owner.request("PUT", f"/api/contexts/{context}/state/goal", {"value": PRIVATE_TEXT}).assert_ok()
    credential = admin.create_credential(type="bearer", secret=PRIVATE_TEXT)
    tool = admin.create_tool(endpoint=agent.url, auth=credential)
    logged_call = owner.reach(capability, PRIVATE_TEXT, {"Idempotency-Key": "once"}).assert_ok()
    deployment.wait_for_call_log_entry(logged_call)

    def get_row_id(table, column, value):
        return deployment.execute_sql(f"SELECT id FROM {table} WHERE {column} = ?", value)[0]["id"]

    yield SimpleNamespace(
        owner=owner,
        a2a_agent=a2a_agent,
        a2a_capability=a2a_capability,
        task=a2a.create_task(owner, a2a_capability, PRIVATE_TEXT),
        names={
            "capabilities": capability,
            "contexts": context,
            "credentials": credential,
            "subscriptions": subscription.name,
            "tool-requests": tool,
            "tools": tool,
        },
        ids={
            "agent_id": agent.id,
            "capability": a2a_capability,
            "dead_letter_id": dead_letter["id"],
            "finding_id": 1,
            "key": "goal",
            "key_id": owner.key_id,
            "last_id": 1,
            "last_row_id": 1,
            "letter_id": dead_letter["id"],
            "position": 0,
            "request_id": get_row_id("registry_capabilityrequest", "tag", pending_tag),
            "subscription_id": get_row_id("messaging_subscription", "name", subscription.name),
            "trace_id": logged_call["trace_id"],
            "version": "1",
        },
        bodies={
            "POST api/reach": {"capability": capability, "payload": 1},
            "POST api/register": {"agent_id": agent.id, "capabilities": [capability], "url": agent.url},
            "POST api/endpoints/<agent_id>/heartbeat": {"backlog": 5},
            "POST api/messages": {"id": unrouted["id"], "topic": dead_letter["topic"], "payload": 1},
            "POST api/requests": {"id": "request-1", "topic": dead_letter["topic"], "payload": 1, "timeout_ms": 1},
            "PUT api/subscriptions/<name>": {"topics": [make_unique_name("topic")]},
            "POST api/subscriptions/<name>/ack": receipts[0],
            "POST api/subscriptions/<name>/extend": receipts[1],
            "POST api/subscriptions/<name>/nack": receipts[1],
            "POST api/subscriptions/<name>/release": {"lease": 7},
            "POST api/contexts/<name>/messages": append_body,
            "PATCH api/contexts/<name>/messages/<position>": {"pinned": True},
            "PUT api/contexts/<name>/rules": {"keep": [{"role": "user"}]},
            "PUT api/contexts/<name>/sharing": {"keys": [requester.name]},
            "PUT api/contexts/<name>/state/<key>": {"value": 1},
            "POST api/contexts/<name>/window": {"max_tokens": 1000},
        },
    )
    for agent_id in (pending_tag, agent.id, a2a_agent.id):
        admin.delete(f"/api/endpoints/{agent_id}")
    agent.stop()
    a2a_agent.stop()


def _iter_patterns(patterns, prefix=""):
    for pattern in patterns:
        if isinstance(pattern, URLResolver):
            yield from _iter_patterns(pattern.url_patterns, prefix + str(pattern.pattern))
        else:
            yield prefix + str(pattern.pattern), pattern.callback
