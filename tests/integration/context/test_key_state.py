"""Key state: the versioned values that every window includes."""

import pytest

from tests.support.polling import run_concurrently


def test_window_shows_numbers_as_sent_and_letters_unescaped(context):
    body = rb'{"value": {"name": "M\u00fcller \"\ud83d\ude00\" a\/b\\u0041\n", "eur": 12.50}}'
    context.api.request("PUT", f"{context.path}/state/member", body).assert_ok()
    content = context.get_window(200)["messages"][0]["content"]
    assert content.endswith(r'member: {"name": "Müller \"😀\" a/b\\u0041\n", "eur": 12.50}')


@pytest.mark.parametrize("value", ["\ud800", ["\udc00"], {"\ud800": 1}, ["\ud800\u0041"]], ids=ascii)
def test_value_with_lone_surrogate_is_rejected(context, value):
    assert context.put("state/text", value=value).problem == (400, "invalid_request")


def test_name_with_nul_character_is_rejected(context):
    assert context.put("state/a%00b", value=1)["field"] == "key"


def test_value_over_size_limit_is_rejected(context):
    assert context.put("state/text", value="a" * 2**14).problem == (413, "too_large")


def test_value_limit_rejects_new_values_but_not_updates(context):
    statuses = [context.put(f"state/name{index}", value=index).status for index in range(101)]
    assert statuses == [200] * 100 + [413]
    assert context.put("state/name0", value="changed").assert_ok()["version"] == 2


def test_one_of_concurrent_compare_and_sets_succeeds(context):
    assert context.put("state/tier", value="silver", if_version=0).assert_ok()["version"] == 1
    responses = run_concurrently(8, lambda index: context.put("state/tier", value=index, if_version=1))
    success, *conflicts = sorted(responses, key=lambda response: response.status)
    assert context.api.get(f"{context.path}/state/tier").json() == success.assert_ok().json()
    for conflict in conflicts:
        assert conflict.problem == (409, "version_conflict")
        assert conflict["version"] == 2


def test_deletion_with_stale_version_is_rejected(context):
    for value in ("silver", "gold"):
        context.put("state/tier", value=value).assert_ok()
    assert context.api.delete(f"{context.path}/state/tier?if_version=1").problem == (409, "version_conflict")


def test_deleted_value_is_not_in_window(context):
    context.put("state/tier", value="silver").assert_ok()
    assert "tier" in context.get_window(100).text
    context.api.delete(f"{context.path}/state/tier").assert_ok()
    assert "tier" not in context.get_window(100).assert_ok().text


def test_versions_continue_after_deletion(context):
    for value in ("bronze", "silver"):
        context.put("state/tier", value=value).assert_ok()
    context.api.delete(f"{context.path}/state/tier").assert_ok()
    assert context.put("state/tier", value="gold", if_version=0).assert_ok()["version"] == 3
    versions = context.api.get(f"{context.path}/state/tier/versions")["results"]
    assert [version["value"] for version in versions] == ["gold", "silver", "bronze"]
