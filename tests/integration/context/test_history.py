"""Appending messages to a context, and deleting it."""

import json
from datetime import timedelta

import pytest
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from context.models import AppendIdempotencyRecord, Block, Context, Message, StateVersion, ToolCall
from tests.support.clients.contexts import (
    ContextClient,
    assert_valid_for_anthropic,
    assert_valid_for_openai,
    build_message,
    build_tool_call,
    build_tool_result,
    generate_turns,
)
from tests.support.polling import run_concurrently

MESSAGE_FIELDS = "role content name tool_calls tool_call_id refusal reasoning parsed pinned kind tags"

json_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
json_values = st.recursive(
    json_scalars, lambda values: st.lists(values) | st.dictionaries(st.text(), values), max_leaves=4
)
valid_messages = st.sampled_from([build_message("user", "x"), build_tool_call("a"), build_tool_result("a", "x")])


def test_reasoning_and_null_fields_are_in_history_but_not_in_window(context):
    null_fields = {"refusal": None, "audio": None, "function_call": None, "tool_calls": None}
    reply = build_message("assistant", "Hello", reasoning_content="They greet me.", annotations=[], **null_fields)
    context.append_messages(build_message("user", "Hi"), reply).assert_ok()
    assert context.get_window(100)["messages"][1] == build_message("assistant", "Hello")
    assert context.get_history()[1] == reply


def test_fields_added_by_sdks_are_in_history_but_not_in_window(context):
    tool_call = build_tool_call(
        "a", parsed=None, reasoning_details=[{"type": "reasoning.text"}], provider_specific_fields={}
    )
    tool_call["tool_calls"][0] |= {"index": 0, "extra_content": {"google": {"thought_signature": "x"}}}
    tool_call["tool_calls"][0]["function"]["parsed_arguments"] = {"order": 7}
    question = build_message("user", [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}])
    empty_replies = [build_message("assistant", ""), build_message("assistant", None, reasoning_content="So the")]
    messages = [question, tool_call, build_tool_result("a", "Paris"), *empty_replies]
    context.append_messages(*messages).assert_ok()
    assert context.get_history() == messages
    assert context.get_window(200)["messages"] == [
        build_message("user", [{"type": "text", "text": "Hi"}]),
        build_tool_call("a"),
        build_tool_result("a", "Paris"),
        build_message("assistant", "..."),
        build_message("assistant", "..."),
    ]
    assert_valid_for_anthropic(context.get_window(200, format="anthropic")["messages"])


@pytest.mark.parametrize(
    ("message", "expected_field", "expected_advice"),
    [
        ({"content": "x"}, "role", "is required"),
        (build_message("robot", "x"), "role", "one of assistant"),
        (build_message("user", " \n"), "content", "blank"),
        (build_message("user", 7), "content", "`int`"),
        (build_message("user", [{"type": "image_url", "image_url": {"url": "x"}}]), "content[0].type", "one of text"),
        (build_message("user", "x", pined=True), "pined", "pinned?"),
        (build_message("assistant", "x", pin=True), "pin", "pinned?"),
        (build_message("assistant", None), "content", "blank"),
        (build_message("user", "x", tags=["A b"]), "tags[0]", "lower-case"),
        (build_message("tool", "x"), "tool_call_id", "is required"),
        (build_tool_result("unknown", "x"), "tool_call_id", "id unknown"),
        (build_tool_result("a", "second result"), "tool_call_id", "id a"),
        (build_tool_call("b", "b"), "tool_calls", "unique ids"),
        (build_tool_call("b") | {"role": "user"}, "tool_calls", "role assistant"),
    ],
)
def test_invalid_message_is_reported_by_index_and_nothing_is_stored(context, message, expected_field, expected_advice):
    response = context.append_messages(build_tool_call("a"), build_tool_result("a", "valid"), message)
    assert response.problem == (400, "invalid_request")
    assert response["field"] == f"messages[2].{expected_field}"
    assert expected_advice in response["detail"]
    assert context.get_window(100).problem == (404, "not_found")


def test_control_characters_and_special_tokens_are_preserved(context):
    text = "a\0b <|endoftext|> \\u0000 %s \U0001f600"
    tool_call = build_tool_call("a", arguments='{"x": "\\ud800"}')
    context.append_messages(build_message("user", text), tool_call, build_tool_result("a", text * 50)).assert_ok()
    assert context.put("state/text", value=text).assert_ok()["value"] == text
    state_message, user_message, _, tool_result = context.get_window(5000).assert_ok()["messages"]
    assert state_message["content"].endswith(text)
    assert user_message["content"] == text
    assert tool_result["content"] == text * 50
    assert_valid_for_anthropic(context.get_window(150, format="anthropic").assert_ok()["messages"])


def test_lone_surrogate_is_reported_by_message_index(context):
    response = context.append_messages(build_message("user", "valid"), build_message("user", "a\ud800b"))
    assert response.problem == (400, "invalid_request")
    assert response["field"] == "messages[1]"


def test_context_id_with_nul_character_is_rejected(owner):
    assert ContextClient(owner, "a%00b").append_messages(build_message("user", "x"))["field"] == "id"


def test_message_over_size_limit_is_rejected(context):
    assert context.append_messages(build_message("user", "a" * 2**20)).problem == (413, "too_large")


def test_append_over_message_limit_is_rejected(context):
    assert context.append_messages(*generate_turns(1001))["field"] == "messages"


def test_append_over_tool_call_limit_is_rejected(context):
    tool_call = build_tool_call(*map(str, range(100)))
    assert context.append_messages(*[tool_call] * 21).problem == (413, "too_large")


@settings(suppress_health_check=list(HealthCheck))
@given(valid_messages, st.sampled_from(MESSAGE_FIELDS.split()), json_values)
def test_arbitrary_field_value_causes_no_server_error_or_invalid_window(context, message, field, value):
    assert context.append_messages(build_tool_call("a"), message | {field: value}).status in (200, 400)
    context.put("state/any", value=value).assert_ok()
    assert_valid_for_openai(context.get_window(10**6).assert_ok()["messages"])


def test_append_with_repeated_idempotency_key_is_stored_once(context):
    headers = {"Idempotency-Key": "append-1"}
    responses = run_concurrently(4, lambda _: context.append_messages(*generate_turns(2), headers=headers))
    assert [response.assert_ok()["first"] for response in responses] == [0] * 4
    assert context.get_history() == generate_turns(2)


def test_idempotency_key_reused_for_other_messages_is_rejected(context):
    headers = {"Idempotency-Key": "append-1"}
    context.append_messages(*generate_turns(2), headers=headers).assert_ok()
    assert context.append_messages(*generate_turns(3), headers=headers).problem == (422, "idempotency_mismatch")
    assert context.get_history() == generate_turns(2)


def test_deletion_removes_all_rows_and_frees_id(context):
    context.append_messages(*generate_turns(3), build_tool_call("a"), headers={"Idempotency-Key": "1"}).assert_ok()
    context.put("state/tier", value=1).assert_ok()
    context_id = Context.objects.get(name=context.name).pk
    child_models = (Message, Block, ToolCall, AppendIdempotencyRecord, StateVersion)
    assert all(model.objects.filter(context_id=context_id).exists() for model in child_models)
    context.api.delete(context.path).assert_ok()
    assert [model for model in child_models if model.objects.filter(context_id=context_id).exists()] == []
    assert context.append_messages(build_message("user", "Again")).assert_ok()["length"] == 1


def test_concurrent_first_appends_create_one_context(relays):
    context = ContextClient(relays[0].create_api_key())
    responses = run_concurrently(4, lambda _: context.append_messages(build_message("user", "Start.")))
    assert sorted(response.assert_ok()["first"] for response in responses) == [0, 1, 2, 3]


def test_concurrent_agents_results_match_their_own_tool_calls(deployment, relays):
    agents = [relays[0].create_api_key(context_owners=["*"]) for _ in range(4)]
    context = ContextClient(agents[0])
    context.append_messages(build_message("user", "Start.")).assert_ok()
    context.put("sharing", keys=[agent.name for agent in agents]).assert_ok()
    deployment.sync_journal()

    def run_agent(index):
        shared_context = context.with_api(agents[index].with_relay(relays[index % len(relays)]))
        for step in range(5):
            label = f"{index}-{step}"
            shared_context.append_messages(
                build_tool_call("call_0", arguments=json.dumps({"label": label}))
            ).assert_ok()
            assert_valid_for_openai(shared_context.get_window(300).assert_ok()["messages"])
            shared_context.append_messages(build_tool_result("call_0", label)).assert_ok()

    run_concurrently(4, run_agent)
    messages = context.get_window(10_000)["messages"][1:]
    call_labels = [json.loads(message["tool_calls"][0]["function"]["arguments"])["label"] for message in messages[::2]]
    assert call_labels == [message["content"] for message in messages[1::2]]
    assert len(set(call_labels)) == 20


def test_prune_deletes_contexts_that_were_neither_written_nor_read_for_idle_days(deployment):
    relay = deployment.start_relay(config="context: {idle_days: 7}")
    idle_context, read_context, recent_context = (ContextClient(relay) for _ in range(3))
    for context, idle_days in ((idle_context, 8), (read_context, 8), (recent_context, 6)):
        context.append_messages(*generate_turns(2)).assert_ok()
        Context.objects.filter(name=context.name).update(used_at=timezone.now() - timedelta(days=idle_days))
    read_context.get_window(100).assert_ok()
    deployment.run_task("context.tasks.prune")
    assert idle_context.get_window(100).problem == (404, "not_found")
    read_context.get_window(100).assert_ok()
    recent_context.get_window(100).assert_ok()
    assert Message.objects.count() == 4
