import asyncio
import re

import pytest
from pydantic import BaseModel

from agent_reach import AccessDenied, Context, InvalidRequest, part_of
from tests.support.environment import REPOSITORY_ROOT, make_unique_name

pytestmark = pytest.mark.usefixtures("relay_environment")


class SdkMessage(BaseModel):
    role: str = "assistant"
    content: str = "Bonjour"
    refusal: str | None = None


class SdkToolCall(BaseModel):
    id: str
    type: str
    function: dict


@pytest.fixture
def context():
    return Context(make_unique_name("context"))


def build_messages(count):
    return [{"role": ("user", "assistant")[index % 2], "content": f"{index}{' word' * 19}"} for index in range(count)]


def test_append_accepts_a_list_or_arguments_and_history_returns_every_page(context):
    assert context.append(build_messages(1000)) == 0
    assert context.append(*build_messages(2)) == 1000
    assert [row["position"] for row in context.history()] == list(range(1002))


def test_async_methods_match_the_sync_ones(context):
    context.append(build_messages(20))
    assert context.lock("tier", "silver") == 1
    assert asyncio.run(context.aappend(SdkMessage())) == 20
    assert asyncio.run(context.alock("tier", "gold")) == 2
    window = asyncio.run(context.awindow(200))
    assert window == context.window(200)
    assert window.messages[-1] == {"role": "assistant", "content": "Bonjour"}
    assert window.tokens <= 200


def test_locked_state_is_in_the_window_until_unlocked(context):
    context.lock("tier", "gold")
    assert context.window(200, format="anthropic").system.endswith("tier: gold")
    assert context.state()["tier"]["value"] == "gold"
    context.unlock("tier")
    assert context.state() == {}


def test_rules_select_what_is_dropped_first(context):
    context.append(build_messages(41))
    context.set_rules(drop_first=[{"role": "assistant"}])
    assert {message["role"] for message in context.window(200).messages} == {"user"}


def test_message_may_contain_sdk_tool_calls(context):
    tool_call = {"id": "a", "type": "function", "function": {"name": "look_up", "arguments": '{"order": 7}'}}
    message = {"role": "assistant", "content": None, "tool_calls": [tool_call]}
    context.append(message | {"tool_calls": [SdkToolCall(**tool_call)]})
    assert [row["message"] for row in context.history()] == [message]


def test_budget_error_gives_the_needed_tokens(context):
    context.lock("order", "A-1029")
    with pytest.raises(InvalidRequest) as raised:
        context.window(5)
    assert context.window(raised.value.problem["needed_tokens"]).trimmed == 0


def test_version_conflict_gives_the_current_version(context):
    context.lock("order", "A-1029")
    with pytest.raises(InvalidRequest) as raised:
        context.lock("order", "B", if_version=0)
    assert raised.value.code == "version_conflict"
    assert raised.value.problem["version"] == 1


def test_lone_surrogate_is_rejected(context):
    with pytest.raises(InvalidRequest, match="surrogate"):
        context.append({"role": "user", "content": "\ud800"})


def test_shared_context_is_readable_until_deleted(admin, context):
    context.append(build_messages(2))
    recipient = admin.create_api_key(context_owners=["*"])
    by_id = Context(context.id, key=recipient.api_key)
    by_owner = Context(context.id, owner=admin.name, key=recipient.api_key)
    with pytest.raises(AccessDenied):
        by_owner.window(100)

    context.share(recipient.name)
    assert by_id.window(100) == by_owner.window(100) == context.window(100)
    assert list(by_owner.history()) == list(context.history())

    context.delete()
    with pytest.raises(InvalidRequest) as raised:
        by_id.window(100)
    assert raised.value.code == "not_found"


def test_request_in_a_handler_joins_its_trace(shared_deployment, context):
    trace_id, span_id = "5a" * 16, "cd" * 8
    with part_of({"traceparent": f"00-{trace_id}-{span_id}-01", "Reach-Hops": "1"}):
        context.append({"role": "user", "content": "A secret"})
    entry = shared_deployment.wait_for_call_log_entry({"trace_id": trace_id})
    assert entry["capability"] == "context:append"
    assert entry["parent_span"] == span_id
    assert entry["hops"] == 1
    assert "secret" not in str(entry)


def test_documented_example_prints_its_documented_output(capsys):
    page = (REPOSITORY_ROOT / "docs/context.md").read_text()
    code, expected_output = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    exec(code, {})
    assert capsys.readouterr().out == expected_output
