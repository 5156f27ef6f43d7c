"""Who may use each route. test_route_access.py fails for a route that is not listed here."""

from typing import NamedTuple


class AccessRule(NamedTuple):
    """The statuses for a viewer's API key with no grants, and for an agent's that has all but is not the owner."""

    description: str
    viewer: int
    other_agent: int


ADMIN_ONLY = AccessRule("for admin API keys", 403, 403)
VIEWER_OR_ADMIN = AccessRule("for viewer and admin API keys", 200, 403)
ANY_API_KEY = AccessRule("returns what the API key owns or is granted", 200, 200)
NEEDS_GRANT = AccessRule("for API keys with the grant", 403, 200)
OWNER_ONLY = AccessRule("for the owner", 403, 403)
HIDDEN_FROM_OTHERS = AccessRule("for the owner; to others it does not exist", 404, 404)
OWNER_RULES = OWNER_ONLY, HIDDEN_FROM_OTHERS

ALL_GRANTS = {kind: ["*"] for kind in ("provides", "reaches", "tools", "subscribes", "produces")}
AGENT_CARD_OPERATION = "GET a2a/<capability>/.well-known/agent-card.json"

API_RULES = {
    "POST api/reach": NEEDS_GRANT,
    "POST api/register": OWNER_ONLY,
    "GET api/endpoints": ANY_API_KEY,
    "GET api/endpoints/<agent_id>": OWNER_ONLY,
    "PATCH api/endpoints/<agent_id>": ADMIN_ONLY,
    "DELETE api/endpoints/<agent_id>": OWNER_ONLY,
    "POST api/endpoints/<agent_id>/heartbeat": OWNER_ONLY,
    "GET api/capabilities": ANY_API_KEY,
    "POST api/capabilities": ADMIN_ONLY,
    "GET api/capabilities/<name>": NEEDS_GRANT,
    "DELETE api/capabilities/<name>": ADMIN_ONLY,
    "POST api/capabilities/<name>/approve": ADMIN_ONLY,
    "POST api/capabilities/<name>/merge": ADMIN_ONLY,
    "POST api/capabilities/<name>/reject": ADMIN_ONLY,
    "GET api/capabilities/<name>/schemas": NEEDS_GRANT,
    "POST api/capabilities/<name>/schemas": ADMIN_ONLY,
    "GET api/capability-requests": ADMIN_ONLY,
    "GET api/policy": ADMIN_ONLY,
    "PUT api/policy": ADMIN_ONLY,
    "GET api/keys": ADMIN_ONLY,
    "POST api/keys": ADMIN_ONLY,
    "DELETE api/keys/<key_id>": ADMIN_ONLY,
    "GET api/schema": ANY_API_KEY,
    "GET api/statistics": VIEWER_OR_ADMIN,
    "GET metrics": VIEWER_OR_ADMIN,
    "GET api/tools": ANY_API_KEY,
    "POST api/tools": ADMIN_ONLY,
    "POST api/tools/import": ADMIN_ONLY,
    "GET api/tools/export": ADMIN_ONLY,
    "GET api/tools/<name>": ADMIN_ONLY,
    "PATCH api/tools/<name>": ADMIN_ONLY,
    "DELETE api/tools/<name>": ADMIN_ONLY,
    "POST api/tools/<name>/call": NEEDS_GRANT,
    "POST api/tools/<name>/approve": ADMIN_ONLY,
    "POST api/tools/<name>/reject": ADMIN_ONLY,
    "GET api/tool-requests": ADMIN_ONLY,
    "GET api/credentials": ADMIN_ONLY,
    "PUT api/credentials/<name>": ADMIN_ONLY,
    "DELETE api/credentials/<name>": ADMIN_ONLY,
    "POST api/messages": AccessRule("for API keys with the grant", 403, 202),
    "POST api/requests": AccessRule("for API keys with the grant; this request has no responder", 403, 504),
    "GET api/subscriptions": ANY_API_KEY,
    "GET api/subscriptions/<name>": HIDDEN_FROM_OTHERS,
    "DELETE api/subscriptions/<name>": HIDDEN_FROM_OTHERS,
    "POST api/subscriptions/<name>/pull": HIDDEN_FROM_OTHERS,
    "POST api/subscriptions/<name>/ack": HIDDEN_FROM_OTHERS,
    "POST api/subscriptions/<name>/nack": HIDDEN_FROM_OTHERS,
    "POST api/subscriptions/<name>/extend": HIDDEN_FROM_OTHERS,
    "POST api/subscriptions/<name>/release": AccessRule("for the owner; 204 if there is no lease to release", 204, 204),
    "PUT api/subscriptions/<name>": NEEDS_GRANT,  # after those above, because it creates a subscription with that name
    "GET api/dead-letters": ANY_API_KEY,
    "GET api/dead-letters/<letter_id>": HIDDEN_FROM_OTHERS,
    "DELETE api/dead-letters/<letter_id>": ADMIN_ONLY,
    "POST api/dead-letters/<letter_id>/replay": ADMIN_ONLY,
    "POST api/dead-letters/replay": ADMIN_ONLY,
    "POST api/dead-letters/drop": ADMIN_ONLY,
    "GET api/contexts": ANY_API_KEY,
    "GET api/contexts/<name>": OWNER_ONLY,
    "DELETE api/contexts/<name>": OWNER_ONLY,
    "PUT api/contexts/<name>/rules": OWNER_ONLY,
    "PUT api/contexts/<name>/sharing": OWNER_ONLY,
    "GET api/contexts/<name>/messages": OWNER_ONLY,
    "POST api/contexts/<name>/messages": OWNER_ONLY,
    "PATCH api/contexts/<name>/messages/<position>": OWNER_ONLY,
    "GET api/contexts/<name>/state": OWNER_ONLY,
    "GET api/contexts/<name>/state/<key>": OWNER_ONLY,
    "PUT api/contexts/<name>/state/<key>": OWNER_ONLY,
    "DELETE api/contexts/<name>/state/<key>": OWNER_ONLY,
    "GET api/contexts/<name>/state/<key>/versions": OWNER_ONLY,
    "POST api/contexts/<name>/window": OWNER_ONLY,
    "POST mcp": ANY_API_KEY,
    "POST a2a/<capability>": NEEDS_GRANT,
    AGENT_CARD_OPERATION: NEEDS_GRANT,
}

# The statuses of a GET and a POST for a user who is not an operator
PAGE, OPERATOR_PAGE, POST_ONLY = (200, 403), (403, 403), (405, 403)

PUBLIC_PAGES = {"login/", "logout/"}
CONSOLE_STATUSES = {
    "": PAGE,
    "seen/": (405, 302),  # it records when the user last viewed the overview
    "findings/": PAGE,
    "findings/<finding_id>/dismiss/<last_row_id>/": POST_ONLY,
    "incidents/": PAGE,
    "requests/<request_id>/approve/": POST_ONLY,
    "endpoints/<agent_id>/": PAGE,
    "endpoints/<agent_id>/probe/": POST_ONLY,
    "endpoints/<agent_id>/drain/": PAGE,
    "endpoints/<agent_id>/resume/": POST_ONLY,
    "endpoints/<agent_id>/remove/": PAGE,
    "endpoints/<agent_id>/restore/": POST_ONLY,
    "endpoints/<agent_id>/reweight/": POST_ONLY,
    "endpoints/<agent_id>/reset/": POST_ONLY,
    "capabilities/": PAGE,
    "capabilities/<name>/": PAGE,
    "capabilities/<name>/<version>/retire/": PAGE,
    "capabilities/<name>/<version>/restore/": POST_ONLY,
    "servers/new/": PAGE,
    "tools/": PAGE,
    "tools/<name>/": PAGE,
    "tools/<name>/try/": PAGE,
    "tool-requests/": PAGE,
    "tool-requests/<last_id>/approve/": POST_ONLY,
    "tool-requests/<name>/<request_id>/approve/": POST_ONLY,
    "tool-requests/<name>/<request_id>/reject/": POST_ONLY,
    "messages/": PAGE,
    "messages/subscriptions/<subscription_id>/delete/": PAGE,
    "messages/dead-letters/": PAGE,
    "messages/dead-letters/chosen/": POST_ONLY,
    "messages/dead-letters/matching/": PAGE,
    "messages/dead-letters/<dead_letter_id>/": PAGE,
    "messages/timeouts/": PAGE,
    "messages/timeouts/pick-up/": POST_ONLY,
    "contexts/": OPERATOR_PAGE,
    "contexts/<name>/": OPERATOR_PAGE,
    "calls/": PAGE,
    "calls/sample/": POST_ONLY,
    "traces/<trace_id>/": PAGE,
    "map/": PAGE,
    "try/": PAGE,
    "keys/": PAGE,
    "keys/new/": PAGE,
    "keys/<key_id>/": PAGE,
    "keys/<key_id>/rotate/": POST_ONLY,
    "keys/<key_id>/revoke/": PAGE,
}

# Every route of these models needs a staff user with the model's permission.
ADMIN_MODELS = {"user", "group", "apikey", "capability", "capabilityrequest", "schemaversion", "endpoint", "policy"}
ADMIN_MODELS |= {"settings", "journalentry", "credential", "tool", "calllogentry"}
# These routes need any staff user. Each maps to a sample path, or to None if it is public.
ADMIN_SITE_PATHS = {
    "admin/login/": None,
    "admin/logout/": None,
    "admin/": "/admin/",
    "admin/password_change/": "/admin/password_change/",
    "admin/password_change/done/": "/admin/password_change/done/",
    "admin/autocomplete/": "/admin/autocomplete/",
    "admin/jsi18n/": "/admin/jsi18n/",
    "admin/r/<content_type_id>/<object_id>/": "/admin/r/1/1/",
    "admin/<app_label>/": "/admin/registry/",
    "admin/<url>": "/admin/anything/",
}
