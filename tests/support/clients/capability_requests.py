"""Capability requests and decisions, through the API."""

from tests.support.environment import make_unique_name

UNUSED_URL = "http://127.0.0.1:1/"


def register_tags(client, *tags, agent_id=None):
    """Register an endpoint that no agent serves, and return its agent_id."""
    agent_id = agent_id or make_unique_name("agent")
    client.post("/api/register", agent_id=agent_id, capabilities=tags, url=UNUSED_URL).assert_ok()
    return agent_id


def get_served_tags(admin, agent_id):
    return admin.get(f"/api/endpoints/{agent_id}").assert_ok()["capabilities"]


def post_decision(admin, decision, tag, client, **fields):
    """Approve, merge or reject `tag` for the API key of `client`."""
    return admin.post(f"/api/capabilities/{tag}/{decision}", keys=[client.name], **fields)


def list_pending_tags(admin, key_name):
    return [row["tag"] for row in _list_pending_requests(admin) if row["key"] == key_name]


def list_pending_key_names(admin, tag):
    return [row["key"] for row in _list_pending_requests(admin) if row["tag"] == tag]


def _list_pending_requests(admin):
    return admin.get("/api/capability-requests?limit=1000").assert_ok()["results"]
