"""Every route and WebSocket: with no API key or login, as a viewer, and with the API key of another owner."""

from types import SimpleNamespace

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.clients.messaging import SubscriptionClient
from tests.support.clients.page_client import PageClient, create_user
from tests.support.environment import make_unique_name
from tests.support.protocols import a2a, mcp
from tests.support.routes import route_rules as rules
from tests.support.routes.resources import (
    METADATA_TEXT,
    PRIVATE_TEXT,
    build_path,
    create_resources,
    iter_admin_model_paths,
    list_routes,
)

CSRF_TOKEN = "c" * 32
TASK_NOT_FOUND = -32001
OWNER_OPERATIONS = [operation for operation, rule in rules.API_RULES.items() if rule in rules.OWNER_RULES]


def send_operation(client, operation, resources):
    method, route = operation.split()
    if route == "mcp":
        return mcp.send_rpc(client, "tools/list")
    if route == "a2a/<capability>":
        return a2a.send_rpc(client, resources.a2a_capability, "ListTasks", {})
    query = f"?owner={resources.owner.name}" if route.startswith("api/contexts/") else ""
    return client.request(method, build_path(route, resources) + query, resources.bodies.get(operation, {}))


def request_page(client, method, path, session_id=""):
    """Send a valid CSRF token, so that a rejection is never for the lack of one."""
    headers = {
        "Cookie": f"reach_csrf={CSRF_TOKEN}; reach_session={session_id}",
        "X-CSRFToken": CSRF_TOKEN,
        "Content-Type": "application/x-www-form-urlencoded",
    }
    return client.request(method, path, b"", headers)


def is_login_redirect(response):
    return response.status == 302 and response.headers["Location"].startswith(("/login/?", "/admin/login/?"))


def open_websocket(relay, path, headers):
    return connect(f"ws://127.0.0.1:{relay.port}{path}", origin=relay.url, additional_headers=headers, proxy=None)


@pytest.fixture(scope="module")
def resources(shared_deployment, admin):
    with create_resources(shared_deployment, admin) as resources:
        yield resources


@pytest.fixture(scope="module")
def anonymous(admin):
    return admin.with_api_key(None)


@pytest.fixture(scope="module")
def other_agent(admin):
    """A client with every grant, so that only ownership restricts it."""
    return admin.create_api_key(**rules.ALL_GRANTS)


@pytest.fixture(scope="module")
def viewer(admin):
    return admin.create_api_key(role="viewer")


@pytest.fixture
def viewer_login(shared_deployment, admin):
    """The username and the session of a user who is in no group."""
    username = create_user(shared_deployment)
    return SimpleNamespace(username=username, session_id=PageClient(admin).log_in(username).session_id)


@pytest.fixture
def unchanged_resources(shared_deployment, resources):
    """`resources`. The test fails if they, or their journal entries, are different afterwards."""

    def take_snapshot():
        responses = {
            operation: send_operation(resources.owner, operation, resources).assert_ok().json()
            for operation in OWNER_OPERATIONS
            if operation.startswith("GET")
        }
        for response in responses.values():
            for time_dependent_field in ("oldest_seconds", "health_stale"):
                response.pop(time_dependent_field, None)
        subjects = [resources.owner.name, resources.ids["agent_id"], *resources.names.values()]
        sql = "SELECT * FROM messaging_delivery WHERE subscription_id = ? ORDER BY id"
        first, second, queued = shared_deployment.execute_sql(sql, resources.ids["subscription_id"])
        second["ready_at"] -= first.pop("ready_at")  # after a stall, the relay extends both leases equally
        return responses, [*map(shared_deployment.list_journal_entries, subjects)], (first, second, queued)

    snapshot = take_snapshot()
    yield resources
    assert take_snapshot() == snapshot


def test_every_route_has_a_rule():
    routes = list_routes()
    assert routes.api == rules.API_RULES.keys()
    assert routes.console == rules.CONSOLE_STATUSES.keys() | rules.PUBLIC_PAGES
    assert routes.admin >= rules.ADMIN_SITE_PATHS.keys()
    assert {route.split("/")[2] for route in routes.admin - rules.ADMIN_SITE_PATHS.keys()} == rules.ADMIN_MODELS


def test_only_the_agent_card_needs_no_api_key(anonymous, unchanged_resources):
    responses = {operation: send_operation(anonymous, operation, unchanged_resources) for operation in rules.API_RULES}
    assert [name for name, response in responses.items() if response.status != 401] == [rules.AGENT_CARD_OPERATION]
    assert unchanged_resources.a2a_agent.url not in responses[rules.AGENT_CARD_OPERATION].assert_ok().text


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_health_paths_return_only_a_status(anonymous, path):
    assert anonymous.get(path).json() == {"status": "ok"}


def test_api_does_not_accept_a_login(anonymous, viewer_login, unchanged_resources):
    for method, route in map(str.split, rules.API_RULES.keys() - {rules.AGENT_CARD_OPERATION}):
        path = build_path(route, unchanged_resources)
        assert request_page(anonymous, method, path, viewer_login.session_id).status == 401, path


@pytest.mark.parametrize("role", ["viewer", "other_agent"])
def test_another_api_key_reads_and_changes_nothing_of_the_owner(request, role, unchanged_resources):
    client, resources = request.getfixturevalue(role), unchanged_resources
    responses = {operation: send_operation(client, operation, resources) for operation in rules.API_RULES}
    expected_statuses = {operation: getattr(rule, role) for operation, rule in rules.API_RULES.items()}
    assert {operation: response.status for operation, response in responses.items()} == expected_statuses
    for operation, response in responses.items():
        hidden_texts = [PRIVATE_TEXT, METADATA_TEXT, resources.task["id"], resources.owner.api_key]
        # Statistics are labelled with the caller's name, and an error may repeat the request's `owner` parameter.
        repeats_request = "api/contexts/" in operation and response.status == 403
        if not (rules.API_RULES[operation] is rules.VIEWER_OR_ADMIN or repeats_request):
            hidden_texts.append(resources.owner.name)
        assert [text for text in hidden_texts if text in response.text] == [], operation
    subscription_path = build_path("api/subscriptions/<name>", resources)
    assert client.delete(f"{subscription_path}?owner={resources.owner.name}").status == 403
    client.delete(subscription_path)  # its own, if it created one


def test_a2a_task_is_hidden_from_another_api_key(other_agent, unchanged_resources):
    resources = unchanged_resources
    capability, task_id, request_count = (
        resources.a2a_capability,
        resources.task["id"],
        len(resources.a2a_agent.requests),
    )
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert a2a.send_rpc(other_agent, capability, method, {"id": task_id})["error"]["code"] == TASK_NOT_FOUND
    assert a2a.send_message(other_agent, capability, taskId=task_id)["error"]["code"] == TASK_NOT_FOUND
    assert len(resources.a2a_agent.requests) == request_count
    assert PRIVATE_TEXT in a2a.get_task(resources.owner, capability, task_id).text


def test_idempotency_key_is_scoped_to_its_api_key(other_agent, unchanged_resources):
    response = other_agent.reach(unchanged_resources.names["capabilities"], "mine", {"Idempotency-Key": "once"})
    assert response["result"] == "mine"


def test_receipts_are_invalid_for_another_subscription_with_the_same_name(other_agent, unchanged_resources):
    resources = unchanged_resources
    subscription = SubscriptionClient(other_agent, make_unique_name("topic"), name=resources.names["subscriptions"])
    assert subscription.pull_messages() == []
    for action in ("ack", "nack", "extend"):
        response = send_operation(other_agent, f"POST api/subscriptions/<name>/{action}", resources)
        assert response.problem == (409, "lease_lost")
    send_operation(other_agent, "POST api/subscriptions/<name>/release", resources).assert_ok()
    other_agent.delete(subscription.path).assert_ok()


def test_mcp_tool_needs_a_grant(viewer, other_agent, unchanged_resources):
    params = {"name": unchanged_resources.names["tools"]}
    assert mcp.send_rpc(viewer, "tools/list")["result"]["tools"] == []
    assert "error" in mcp.send_rpc(viewer, "tools/call", params).json()
    assert not mcp.send_rpc(other_agent, "tools/call", params)["result"].get("isError")


def test_pages_redirect_to_the_login_even_with_an_api_key(shared_deployment, admin, anonymous, unchanged_resources):
    statuses = {build_path(route, unchanged_resources): rule for route, rule in rules.CONSOLE_STATUSES.items()}
    admin_paths = iter_admin_model_paths(shared_deployment, unchanged_resources)
    for path in [*statuses, *admin_paths, *filter(None, rules.ADMIN_SITE_PATHS.values())]:
        assert is_login_redirect(request_page(admin, "POST", path)), path
        response = request_page(anonymous, "GET", path)
        if path in statuses and statuses[path][0] == 405:
            assert response.status == 405, path
        else:
            assert is_login_redirect(response), path


def test_viewer_reads_the_console_and_sees_no_payload(anonymous, viewer_login, unchanged_resources):
    for route, (get_status, post_status) in rules.CONSOLE_STATUSES.items():
        path = build_path(route, unchanged_resources)
        page = request_page(anonymous, "GET", path, viewer_login.session_id)
        assert page.status == get_status, route
        assert PRIVATE_TEXT not in page.text, route
        assert request_page(anonymous, "POST", path, viewer_login.session_id).status == post_status, route


def test_admin_site_needs_a_staff_user(anonymous, viewer_login):
    assert is_login_redirect(request_page(anonymous, "GET", "/admin/", viewer_login.session_id))


def test_staff_user_without_permissions_gets_no_model(shared_deployment, anonymous, viewer_login, unchanged_resources):
    shared_deployment.execute_sql("UPDATE auth_user SET is_staff = true WHERE username = ?", viewer_login.username)
    assert request_page(anonymous, "GET", "/admin/", viewer_login.session_id).status == 200
    for path in iter_admin_model_paths(shared_deployment, unchanged_resources):
        for method in ("GET", "POST"):
            response = request_page(anonymous, method, path, viewer_login.session_id)
            if response.status == 302:
                assert response.headers["Location"] in (f"{path}change/", "/admin/"), (method, path)
            else:
                assert response.status == 403, (method, path)


def test_live_is_the_only_websocket(admin, viewer_login):
    headers = {"Cookie": f"reach_session={viewer_login.session_id}"}
    with open_websocket(admin, "/live", headers) as websocket:
        assert websocket.response.status_code == 101
    for path in ("/", "/mcp", "/api/reach", "/admin/"):
        with pytest.raises(InvalidStatus), open_websocket(admin, path, headers):
            pass


@pytest.mark.parametrize("role", ["anonymous", "admin", "other_agent", "viewer"])
def test_websocket_needs_a_login(request, admin, role):
    api_key = request.getfixturevalue(role).api_key
    with (
        pytest.raises(InvalidStatus),
        open_websocket(admin, "/live", {"Authorization": f"Bearer {api_key}"} if api_key else {}),
    ):
        pass


def test_owner_may_use_every_operation_that_others_may_not(shared_deployment, admin):
    """This shows that the other tests' requests are rejected for their API key, and not for a wrong id or body."""
    with create_resources(shared_deployment, admin) as resources:
        # Deletions come last, and nested resources before their parents.
        for operation in sorted(
            OWNER_OPERATIONS, key=lambda operation: (operation.startswith("DELETE"), -len(operation))
        ):
            assert send_operation(resources.owner, operation, resources).status in (200, 204), operation
