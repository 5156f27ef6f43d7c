"""Secrets in URLs stay out of the journal, the API and pages."""

from types import SimpleNamespace

from registry.models import JournalEntry
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.clients.page_client import PageClient, create_user
from tests.support.environment import make_unique_name

SECRET = "queryvalue9"


def register_with_secret(api, agent, capability, secret=SECRET):
    url = f"{agent.url}?code={secret}"
    fields = {"health_check_url": f"{agent.health_url}?code={secret}", "metadata": {"docs": url}}
    api.register(SimpleNamespace(id=agent.id, url=url), capability, **fields)


def test_journal_shows_change_of_secret_without_its_value(admin, shared_deployment, new_agent, capability):
    agent = new_agent()
    for secret in (SECRET, f"{SECRET}-rotated"):
        register_with_secret(admin, agent, capability, secret)
    entries = shared_deployment.list_journal_entries(agent.id)
    assert SECRET not in repr(entries)
    url_change = JournalEntry.objects.filter(subject=agent.id, event="registered").latest("id").changes["url"]
    assert url_change == [f"{agent.url}?code=(hidden)", f"{agent.url}?code=(changed)"]


def test_journal_has_no_secret_of_tool_or_credential_url(admin, shared_deployment):
    url = f"http://127.0.0.1:1/?key={SECRET}"
    tool = admin.create_tool(endpoint=url)
    admin.patch(f"/api/tools/{tool}", endpoint=f"{url}2").assert_ok()
    credential = admin.create_credential(type="oauth2", token_url=url, client_id="client", secret="secret")
    for subject in (tool, credential):
        assert "key=(hidden)" in repr(shared_deployment.list_journal_entries(subject))
        assert SECRET not in repr(shared_deployment.list_journal_entries(subject))


def test_api_gives_whole_url_to_owner_only(owner, caller, new_agent, capability):
    register_with_secret(owner, agent := new_agent(), capability)
    assert owner.get_endpoint(agent)["url"] == f"{agent.url}?code={SECRET}"
    for path in (f"/api/endpoints/{agent.id}", "/api/endpoints", f"/api/capabilities/{capability}"):
        assert SECRET.encode() not in caller.get(path).data


def test_pages_show_no_secret_to_user_with_view_permissions(admin, shared_deployment, unauthorized_client, new_agent):
    register_with_secret(unauthorized_client, agent := new_agent(), tag := make_unique_name("tag"))
    tool = admin.create_tool(endpoint=f"{agent.url}?code={SECRET}")
    shared_deployment.execute_sql("INSERT INTO auth_group (name) VALUES (?)", group := make_unique_name("auditors"))
    shared_deployment.execute_sql(
        "INSERT INTO auth_group_permissions (group_id, permission_id) SELECT g.id, p.id"
        " FROM auth_group g, auth_permission p WHERE g.name = ? AND substr(p.codename, 1, 5) = 'view_'",
        group,
    )
    browser = PageClient(admin).log_in(create_user(shared_deployment, group))

    def get_admin_path(app, model, column, value):
        row_id = shared_deployment.execute_sql(f"SELECT id FROM {app}_{model} WHERE {column} = ? ORDER BY id", value)[
            0
        ]["id"]
        return f"/admin/{app}/{model}/{row_id}/change/"

    paths = [
        f"/endpoints/{agent.id}/",
        f"/tools/{tool}/",
        get_admin_path("registry", "endpoint", "agent_id", agent.id),
        get_admin_path("registry", "capabilityrequest", "tag", tag),
        get_admin_path("registry", "journalentry", "subject", agent.id),
        get_admin_path("toolbox", "tool", "name", tool),
    ]
    pages = {path: browser.get(path).assert_ok().data for path in paths}
    assert [path for path, page in pages.items() if SECRET.encode() in page] == []
    assert b'value="export_tools"' not in browser.get("/admin/toolbox/tool/").assert_ok().data


def test_dead_letter_detail_has_no_secret_of_url(admin):
    client, topic = admin.create_api_key(produces=["*"], subscribes=["*"]), make_unique_name("topic")
    subscription = SubscriptionClient(client, topic, max_attempts=1)
    publish_message(client, topic).assert_ok()
    client.post(
        f"{subscription.path}/nack",
        receipts=[subscription.wait_for_message()["receipt"]],
        reason=f"403 at http://h/?code={SECRET}",
    ).assert_ok()
    (letter,) = list_dead_letters(client)
    assert "403 at http://h/?code=(hidden)" in letter["detail"]
