"""The response of the window API."""

import pytest

from tests.support.clients.contexts import (
    assert_valid_for_anthropic,
    build_message,
    build_tool_call,
    build_tool_result,
    generate_text,
    generate_turns,
)

INSTRUCTION = build_message("system", "Answer in French.")


@pytest.fixture
def long_context(context):
    pinned_message = build_message("user", "I am Gold tier.", pinned=True)
    assert context.append_messages(INSTRUCTION, pinned_message, *generate_turns(200)).assert_ok()["length"] == 202
    context.put("state/order", value='A-1029 "rush"').assert_ok()
    context.put("state/total", value={"eur": 12.5}).assert_ok()
    return context


@pytest.fixture
def pinned_context(context):
    pinned_message = build_message("user", generate_text(100), pinned=True)
    context.append_messages(pinned_message, build_message("user", "Well?")).assert_ok()
    return context


def test_trimmed_window_keeps_instruction_key_state_pinned_and_newest_messages(long_context):
    window = long_context.get_window(400).assert_ok()
    instruction, state_message, pinned_message, *_, newest_message = window["messages"]
    assert instruction == INSTRUCTION
    assert state_message["content"].endswith('\norder: A-1029 "rush"\ntotal: {"eur": 12.5}')
    assert pinned_message == build_message("user", "I am Gold tier.")
    assert newest_message == generate_turns(200)[-1]
    assert 360 <= window["tokens"] <= 400


def test_trimmed_window_reports_omissions_and_leaves_history_intact(long_context):
    window = long_context.get_window(400).assert_ok()
    assert window["kept"] + window["trimmed"] == 202
    assert window["summarizer"] == "off"
    assert "context.summarizer" in window["warnings"][0]
    assert long_context.get_history()[2:] == generate_turns(200)


def test_budget_too_small_reports_needed_tokens(pinned_context):
    response = pinned_context.get_window(50)
    assert response.problem == (422, "budget_too_small")
    assert pinned_context.get_window(response["needed_tokens"]).assert_ok()["tokens"] == response["needed_tokens"]


def test_unpinned_message_is_no_longer_required(pinned_context):
    pinned_context.api.patch(f"{pinned_context.path}/messages/0", pinned=False).assert_ok()
    assert pinned_context.get_window(50).assert_ok()["messages"] == [build_message("user", "Well?")]


def test_pinning_missing_position_is_not_found(pinned_context):
    response = pinned_context.api.patch(f"{pinned_context.path}/messages/{10**30}", pinned=True)
    assert response.problem == (404, "not_found")


def test_empty_retention_rule_is_rejected(context):
    assert context.put("rules", keep=[{}])["field"] == "keep[0]"


def test_anthropic_format_merges_instructions_and_adjacent_messages(context):
    context.append_messages(
        build_message("system", "Be brief."),
        build_message("user", [{"type": "text", "text": "Where is it?"}, {"type": "text", "text": " "}]),
        build_tool_call("a", "b"),
        build_tool_result("a", "Paris"),
        build_tool_result("b", ""),
        build_message("developer", "Be kind."),
        build_message("user", "Thanks"),
        build_message("assistant", "Welcome. "),
    ).assert_ok()
    window = context.get_window(1000, format="anthropic").assert_ok()
    assert_valid_for_anthropic(window["messages"])
    assert window["system"] == "Be brief.\n\nBe kind."
    assert window["tokens"] == context.get_window(1000)["tokens"]
    _, tool_calls, tool_results, _ = (message["content"] for message in window["messages"])
    assert tool_calls[0] == {"type": "tool_use", "id": "a", "name": "look_up", "input": {"order": 7}}
    assert [block.get("content", block.get("text")) for block in tool_results] == ["Paris", "", "Thanks"]
