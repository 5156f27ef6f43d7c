"""Context ids are scoped to their owner, and a share requires the recipient's grant."""

import pytest

from tests.support.clients.contexts import ContextClient, build_message
from tests.support.environment import make_unique_name

SHARED_OPERATIONS = [
    *(("GET", subpath, None) for subpath in ("", "/messages", "/state", "/state/tier", "/state/tier/versions")),
    ("POST", "/window", {"max_tokens": 1000}),
    ("POST", "/messages", {"messages": [build_message("user", "x")]}),
    ("PUT", "/state/tier", {"value": 1}),
    ("PATCH", "/messages/0", {"pinned": True}),
]


def create_context(api, name, text, recipients=()):
    context = ContextClient(api, name)
    context.append_messages(build_message("system", text)).assert_ok()
    context.put("sharing", keys=[recipient.name for recipient in recipients]).assert_ok()
    return context


def build_messages_path(name, owner=None):
    return f"/api/contexts/{name}/messages" + (f"?owner={owner.name}" if owner else "")


def list_texts(api, name, owner=None):
    entries = api.get(build_messages_path(name, owner)).assert_ok()["results"]
    return [entry["message"]["content"] for entry in entries]


def append_text(api, name, text, owner=None):
    return api.post(build_messages_path(name, owner), messages=[build_message("user", text)])


def collect_statuses(api, context):
    """Return the set of statuses that `api` gets for the operations that a share allows."""
    query = f"?owner={context.api.name}"
    return {
        api.request(method, context.path + subpath + query, body).status for method, subpath, body in SHARED_OPERATIONS
    }


def assert_grant_is_missing(response):
    assert response.problem == (403, "forbidden")
    assert "context_owners" in response["detail"]


@pytest.fixture
def name():
    return make_unique_name("ticket")


@pytest.fixture
def first_owner(admin):
    return admin.create_api_key(make_unique_name("team@first"))


@pytest.fixture
def second_owner(admin):
    return admin.create_api_key(make_unique_name("team@second"))


@pytest.fixture
def recipient(admin):
    return admin.create_api_key(context_owners=["team@*"])


@pytest.fixture
def shared_context(first_owner, recipient, name):
    context = create_context(first_owner, name, "Shared", [recipient])
    context.put("state/tier", value=0).assert_ok()
    return context


def test_any_api_key_of_owner_can_use_context(admin, shared_context):
    assert collect_statuses(admin.create_api_key(shared_context.api.name), shared_context) == {200}


def test_recipient_can_use_context_until_share_is_revoked(recipient, shared_context):
    assert collect_statuses(recipient, shared_context) == {200}
    shared_context.put("sharing", keys=[]).assert_ok()
    assert collect_statuses(recipient, shared_context) == {403}


def test_other_api_keys_cannot_use_context(admin, unauthorized_client, shared_context):
    assert collect_statuses(unauthorized_client, shared_context) == {403}
    assert collect_statuses(admin, shared_context) == {403}


def test_recipient_cannot_share_configure_or_delete(recipient, shared_context):
    assert shared_context.with_api(recipient).put("sharing", keys=[]).problem == (403, "forbidden")
    assert shared_context.with_api(recipient).put("rules").problem == (403, "forbidden")
    assert recipient.delete(shared_context.path).problem == (403, "forbidden")


def test_list_contains_only_own_contexts(unauthorized_client, shared_context):
    assert shared_context.api.get("/api/contexts")["count"] == 1
    assert unauthorized_client.get("/api/contexts")["count"] == 0


def test_share_with_unknown_api_key_is_rejected(shared_context):
    assert shared_context.put("sharing", keys=["unknown"])["field"] == "keys[0]"


def test_shares_and_deletion_are_journaled(admin, shared_deployment, shared_context):
    shared_context.put("sharing", keys=[]).assert_ok()
    admin.delete(shared_context.path).assert_ok()
    events = [entry["event"] for entry in shared_deployment.list_journal_entries(shared_context.name)]
    assert events == ["shared", "shared", "deleted"]


def test_same_id_under_two_owners_is_two_contexts(first_owner, second_owner, name):
    create_context(first_owner, name, "First")
    create_context(second_owner, name, "Second")
    assert list_texts(first_owner, name) == ["First"]
    assert list_texts(second_owner, name) == ["Second"]
    assert first_owner.get(build_messages_path(name, second_owner)).problem == (403, "forbidden")


@pytest.mark.parametrize("role", ["agent", "admin"])
def test_share_without_grant_is_rejected_and_redirects_no_write(admin, first_owner, name, role):
    other_client, context = admin.create_api_key(role=role), create_context(first_owner, name, "First")
    assert_grant_is_missing(context.put("sharing", keys=[other_client.name]))
    append_text(other_client, name, "Private").assert_ok()
    assert context.with_api(other_client).get_window(1000)["messages"] == [build_message("user", "Private")]
    assert list_texts(first_owner, name) == ["First"]


def test_grant_is_checked_on_every_use(admin, first_owner, recipient, shared_context, name):
    recipient_without_grant = admin.create_api_key(recipient.name)
    assert list_texts(recipient, name) == ["Shared"]
    assert_grant_is_missing(recipient_without_grant.get(shared_context.path))
    assert_grant_is_missing(recipient_without_grant.get(build_messages_path(name, first_owner)))


def test_write_without_grant_does_not_fork_shared_context(admin, recipient, shared_context, name):
    assert_grant_is_missing(append_text(admin.create_api_key(recipient.name), name, "Reply"))
    assert list_texts(recipient, name) == ["Shared"]


def test_explicit_owner_creates_context_despite_unaccepted_share(admin, recipient, shared_context, name):
    recipient_without_grant = admin.create_api_key(recipient.name)
    append_text(recipient_without_grant, name, "Own", owner=recipient).assert_ok()
    assert list_texts(recipient_without_grant, name) == ["Own"]


def test_own_context_takes_precedence_over_later_share(first_owner, recipient, name):
    create_context(recipient, name, "Own")
    create_context(first_owner, name, "Shared", [recipient])
    append_text(recipient, name, "Private").assert_ok()
    assert list_texts(recipient, name) == ["Own", "Private"]
    assert list_texts(recipient, name, owner=first_owner) == ["Shared"]


def test_id_shared_by_two_owners_requires_owner(first_owner, second_owner, recipient, name):
    create_context(first_owner, name, "First", [recipient])
    create_context(second_owner, name, "Second", [recipient])
    assert append_text(recipient, name, "Ambiguous")["field"] == "owner"
    append_text(recipient, name, "Reply", owner=second_owner).assert_ok()
    assert list_texts(first_owner, name) == ["First"]
    assert list_texts(second_owner, name) == ["Second", "Reply"]


def test_write_with_other_owner_creates_no_context(first_owner, recipient, name):
    assert append_text(recipient, name, "Hello", owner=first_owner).problem == (403, "forbidden")
    assert first_owner.get(build_messages_path(name)).problem == (404, "not_found")
    assert recipient.get(build_messages_path(name)).problem == (404, "not_found")


def test_admin_deletes_only_context_of_named_owner(admin, first_owner, second_owner, name):
    create_context(first_owner, name, "First")
    create_context(second_owner, name, "Second")
    assert admin.delete(f"/api/contexts/{name}")["field"] == "owner"
    admin.delete(f"/api/contexts/{name}?owner={first_owner.name}").assert_ok()
    assert first_owner.get(build_messages_path(name)).problem == (404, "not_found")
    assert list_texts(second_owner, name) == ["Second"]
