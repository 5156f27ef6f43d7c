import re

import pytest

from console.urls import urlpatterns
from registry.models import JournalEntry
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.clients.page_client import PageClient, create_user
from tests.support.environment import ADMIN_PASSWORD, make_unique_name

PUBLIC_ROUTES = {"login/", "logout/", "metrics"}
QUERY_PARAMETERS = ("q", "page", "span", "caller", "capability", "outcome", "before", "after_row", "trace")
INVALID_VALUES = ["%00", "9" * 40, "-1", "%ff", pytest.param("x" * 3000, id="long"), "0001-01-01T00:00"]


@pytest.fixture
def paths(unauthorized_client, pool):
    """One path for each route that requires a login."""
    capability, agent = pool({})
    values = {"agent_id": agent.id, "name": capability, "key_id": unauthorized_client.key_id}
    routes = [str(pattern.pattern) for pattern in urlpatterns if str(pattern.pattern) not in PUBLIC_ROUTES]
    return ["/" + re.sub(r"<\w+:(\w+)>", lambda match: str(values.get(match[1], 1)), route) for route in routes]


def test_every_page_requires_login(admin, paths):
    for path in paths:
        response = admin.with_api_key(None).get(path)
        assert response.status == 405 or response.headers["Location"].startswith("/login/"), path


@pytest.mark.parametrize("has_api_key", [False, True])
def test_api_key_is_not_a_login(admin, has_api_key):
    client = admin if has_api_key else admin.with_api_key(None)
    assert client.get("/").headers["Location"] == "/login/?next=/"
    assert client.get("/admin/").status == 302


def test_viewer_sees_no_action_buttons(viewer_browser, paths, unauthorized_client, new_agent):
    unauthorized_client.register(new_agent(), make_unique_name("tag"))
    assert viewer_browser.open("/").select("[data-capability-request]")
    labels = {label for path in paths for label in viewer_browser.open(path).get_texts("main button")}
    assert labels == {"Mark as seen", "Search"}


def test_viewer_cannot_post(viewer_browser, paths):
    user_entries = JournalEntry.objects.filter(actor__startswith="user ")
    entry_count = user_entries.count()
    statuses = {path: viewer_browser.post(path, weight="5", minutes="15").status for path in paths}
    assert statuses == dict.fromkeys(paths, 403) | {"/seen/": 200}
    assert user_entries.count() == entry_count


@pytest.fixture
def operator(admin, shared_deployment):
    return PageClient(admin).log_in(create_user(shared_deployment, "Operators"))


def test_operator_can_act_only_with_csrf_token(operator, admin, pool):
    _, agent = pool({})
    assert operator.post(f"/endpoints/{agent.id}/drain/", csrfmiddlewaretoken="").status == 403
    assert operator.post(f"/endpoints/{agent.id}/drain/").status == 302
    assert admin.get_endpoint(agent)["drained"] is True


def test_operator_can_use_admin_except_for_users(operator):
    assert operator.get("/admin/registry/capabilityrequest/").status == 200
    assert operator.get("/admin/auth/user/").status == 403


@pytest.mark.parametrize("value", INVALID_VALUES)
def test_invalid_query_is_never_a_server_error(page_client, paths, value):
    query = "&".join(f"{name}={value}" for name in QUERY_PARAMETERS)
    assert [path for path in paths if page_client.get(f"{path}?{query}").status >= 500] == []
    assert page_client.get(f"/calls/?before={value}").status == 200
    assert page_client.get(f"/calls/?after_row={value}").status == 200


@pytest.mark.parametrize("value", INVALID_VALUES)
def test_invalid_path_segment_is_not_found(page_client, value):
    assert [page_client.get(f"/{kind}/{value}/").status for kind in ("endpoints", "traces", "keys")] == [404] * 3


def test_invalid_form_is_never_a_server_error(admin, paths):
    client = PageClient(admin).log_in()
    fields = {"weight": "0", "minutes": "x", "name": "\0", "capability": "\0", "payload": "[" * 999}
    assert [path for path in paths if client.post(path, **fields).status >= 500] == []


def test_five_failed_logins_on_either_form_lock_only_that_username(admin, shared_deployment):
    username, client = create_user(shared_deployment), PageClient(admin)
    login_paths = ["/login/", "/admin/login/"] * 3
    statuses = [client.submit_form(path, username=username, password="wrong").status for path in login_paths]
    assert statuses == [200, 200, 200, 200, 429, 429]
    assert client.submit_form("/login/", username=username, password=ADMIN_PASSWORD).status == 429
    assert HtmlBrowser(admin).log_in().status == 200


@pytest.mark.parametrize("path", ["/login/", "/admin/login/", "/nothing/"])
def test_content_security_policy_forbids_inline_and_foreign_code(admin, path):
    policy = admin.with_api_key(None).get(path).headers["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self'; style-src 'self';" in policy
    assert "unsafe" not in policy
