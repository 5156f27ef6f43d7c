"""The quotas on the number, size and changes of one API key name's contexts."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from context import key_state
from context.access import ContextRef
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.config import Quotas
from tests.support.clients.contexts import ContextClient, build_message

CONFIG = "quotas: {contexts: 3, context_changes_per_day: 5, context_mib: 1}"
QUOTA_EXCEEDED = (429, "quota_exceeded")
SMALL_MESSAGE = build_message("user", "Hello")
LARGE_MESSAGE = build_message("user", "word " * 120_000)  # one fits in 1 MiB, and two do not


@pytest.fixture(scope="module")
def admin(module_deployment):
    return module_deployment.start_relay(config=CONFIG)


def capture_creation_queries(role):
    with CaptureQueriesContext(connection) as queries:
        key_state.set_value(ContextRef(role), Caller(role, role, Grants()), "tier", b"1", None, Quotas())
    return [query["sql"] for query in queries]


def test_context_count_is_limited_per_api_key_name(admin, owner):
    contexts = [ContextClient(owner) for _ in range(3)]
    for context in contexts:
        context.append_messages(SMALL_MESSAGE).assert_ok()
    response = ContextClient(admin.create_api_key(owner.name)).append_messages(SMALL_MESSAGE)
    assert response.problem == QUOTA_EXCEEDED
    assert "quotas.contexts=3" in response["detail"]
    assert owner.get("/api/contexts")["count"] == 3
    contexts[0].append_messages(SMALL_MESSAGE).assert_ok()
    ContextClient(admin.create_api_key()).append_messages(SMALL_MESSAGE).assert_ok()


def test_deleting_context_frees_its_quota(owner):
    for _ in range(5):
        context = ContextClient(owner)
        context.append_messages(LARGE_MESSAGE).assert_ok()
        owner.delete(context.path).assert_ok()
    assert owner.get("/api/contexts")["count"] == 0


def test_change_quota_limits_sharing_and_creation_but_not_unsharing_or_deletion(admin, owner, context):
    recipient = admin.create_api_key(context_owners=["*"])
    context.append_messages(SMALL_MESSAGE).assert_ok()
    for _ in range(4):
        context.put("sharing", keys=[recipient.name]).assert_ok()
        context.put("sharing", keys=[]).assert_ok()
    assert context.put("sharing", keys=[recipient.name]).problem == QUOTA_EXCEEDED
    owner.delete(context.path).assert_ok()
    assert ContextClient(owner).append_messages(SMALL_MESSAGE).problem == QUOTA_EXCEEDED


def test_writes_of_recipient_count_against_owner(admin, owner, context):
    recipient = admin.create_api_key(context_owners=[owner.name])
    context.append_messages(LARGE_MESSAGE).assert_ok()
    context.put("sharing", keys=[recipient.name]).assert_ok()
    assert context.with_api(recipient).append_messages(LARGE_MESSAGE).problem == QUOTA_EXCEEDED
    assert len(context.get_history()) == 1
    ContextClient(recipient).append_messages(LARGE_MESSAGE).assert_ok()


def test_old_key_state_versions_count_against_quota(context):
    statuses = [context.put("state/text", value="x" * 16_000).status for _ in range(66)]
    assert statuses == [200] * 64 + [429] * 2


def test_admin_api_key_is_exempt(admin):
    assert [ContextClient(admin).append_messages(SMALL_MESSAGE).status for _ in range(6)] == [200] * 6


@pytest.mark.parametrize(("role", "expected_sum_count"), [("agent", 3), ("admin", 0)])
def test_usage_is_summed_only_if_limits_apply(admin, role, expected_sum_count):
    assert sum("sum(amount)" in sql for sql in capture_creation_queries(role)) == expected_sum_count


def test_creation_scans_contexts_of_other_owners_once(admin):
    queries = capture_creation_queries("viewer")
    conditions = [sql.partition("WHERE")[2] for sql in queries if 'FROM "context_context"' in sql]
    assert sum('"owner"' not in condition for condition in conditions) == 1
