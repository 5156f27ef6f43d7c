"""Which messages a window contains. These tests use the database, and no relay."""

import json
import re

import msgspec
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from context import actions, key_state
from context.access import ContextRef
from context.api import window as window_api
from context.formats import anthropic
from context.formats.openai import NewMessage
from context.history import appender
from context.history.message_validation import validate_messages
from context.models import Block, Context
from context.summarization import summary_store
from context.tokenizer import count_tokens
from context.window.block_loader import INITIAL_PAGE_SIZE
from context.window.builder import Window
from context.window.retention_rules import BlockRanker, RetentionRules
from reach_common.errors import Problem
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.config import ContextConfig, Quotas
from tests.support.clients.contexts import (
    assert_valid_for_anthropic,
    assert_valid_for_openai,
    build_message,
    build_tool_call,
    build_tool_result,
    generate_text,
    generate_turns,
)
from tests.support.environment import make_unique_name

pytestmark = pytest.mark.usefixtures("module_deployment")

OWNER = Caller("owner", "agent", Grants())
QUOTAS = Quotas()
RULE_MATCHERS = [{"tag": "x"}, {"tag": "y"}, {"role": "tool"}, {"kind": "reasoning"}, {"role": "user", "tag": "x"}]


def store_messages(*messages, name=None):
    """Append `messages` to the context `name`, by default a new one, and return the context."""
    validated_messages = validate_messages(msgspec.convert(messages, list[NewMessage]), list(messages))
    ref = ContextRef(name or make_unique_name("context"))
    context, _ = appender.append_messages(ref, OWNER, validated_messages, QUOTAS)
    return context


def set_rules(name, **rules):
    actions.set_rules(ContextRef(name), OWNER, msgspec.convert(rules, RetentionRules), QUOTAS)


def convert_to_json_value(value):
    return json.loads(msgspec.json.encode(value))


def recount_tokens(messages):
    """Count the tokens of a window from its text, independently of the stored counts."""
    token_count = 3
    for message in messages:
        token_count += 4 + count_tokens(message["content"] or "") + count_tokens(message.get("tool_call_id", ""))
        for call in message.get("tool_calls", ()):
            token_count += 8 + sum(map(count_tokens, (call["id"], *call["function"].values())))
    return token_count


def build_valid_window(context, max_tokens):
    """Build a window, and assert the invariants that hold for every window."""
    window = Window(context, max_tokens)
    messages = convert_to_json_value(window.messages)
    assert_valid_for_openai(messages)
    _, anthropic_messages = anthropic.convert_window(window.messages)
    assert_valid_for_anthropic(convert_to_json_value(anthropic_messages))
    assert recount_tokens(messages) == window.token_count <= max_tokens
    assert len(window.full_positions) + len(window.truncated_positions) + window.trimmed_count == context.length
    return window


def get_needed_tokens(context, max_tokens=1):
    with pytest.raises(Problem) as raised:
        Window(context, max_tokens)
    assert raised.value.code == "budget_too_small"
    return raised.value.extensions["needed_tokens"]


def capture_window_queries(context):
    with CaptureQueriesContext(connection) as queries:
        Window(context, 500)
    return [query["sql"] for query in queries if query["sql"].startswith("SELECT")]


def fetch_rows(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def is_required(message, keep_rules):
    labels = {("role", message["role"]), ("kind", message.get("kind")), *(("tag", tag) for tag in message["tags"])}
    return message["pinned"] or message["role"] == "system" or any(rule.items() <= labels for rule in keep_rules)


@st.composite
def generate_conversation(draw):
    """Its tool calls are answered late or never, and have ids that repeat or that one of the APIs rejects."""
    messages, open_call_ids = [], []
    first_words = st.sampled_from(["so", "\0", "<|im_end|>", "漢 ", "a\n"])
    texts = st.builds(generate_text, st.sampled_from([1, 5, 30, 120]), first_words)
    for _ in range(draw(st.integers(1, 25))):
        fields = {"pinned": draw(st.integers(0, 11)) == 11, "tags": draw(st.sampled_from([[], [], ["x"], ["x", "y"]]))}
        match draw(st.sampled_from(["user", "assistant", "call", "result", "result", "reasoning", "system"])):
            case "call":
                call_ids = draw(st.lists(st.sampled_from(["a", "b", "f.g:0", "c" * 50]), min_size=1, unique=True))
                arguments = draw(st.sampled_from(["{}", "", "[1", json.dumps({"text": generate_text(90)})]))
                messages.append(build_tool_call(*call_ids, arguments=arguments, **fields))
                open_call_ids += call_ids
            case "result" if open_call_ids:
                call_id = open_call_ids.pop(draw(st.integers(0, len(open_call_ids) - 1)))
                messages.append(build_tool_result(call_id, draw(texts | st.just("")), **fields))
            case "reasoning" | "result":
                messages.append(build_message("assistant", draw(texts) + " ", kind="reasoning", **fields))
            case role:
                messages.append(build_message(role, draw(texts), **fields))
    return messages


def test_parallel_tool_calls_and_their_results_are_atomic_at_every_budget():
    context = store_messages(
        build_message("system", "Be brief."),
        build_message("user", "My order is A-1029.", pinned=True),
        build_tool_call("a", "b"),
        build_tool_result("b", generate_text(70)),
        build_message("user", "Hello?"),  # from another agent, between the results
        build_tool_result("a", "shipped"),
        build_tool_call("c", "d"),
        build_tool_result("c", "gold", pinned=True),
        build_tool_result("d", "since May"),
        build_message("user", "And now?"),
        build_tool_call("e", "f"),
        build_tool_result("e", generate_text(80)),
        build_tool_result("f", "none"),
    )
    min_tokens = get_needed_tokens(context)
    assert get_needed_tokens(context, min_tokens - 1) == min_tokens
    for max_tokens in range(min_tokens, context.tokens + 4):
        window = build_valid_window(context, max_tokens)
        assert {0, 1, 6, 7, 8, 9} <= window.full_positions
        included_positions = window.full_positions | window.truncated_positions
        for exchange_positions in ({2, 3, 5}, {6, 7, 8}, {10, 11, 12}):
            assert exchange_positions & included_positions in (set(), exchange_positions)
    assert window.full_positions == set(range(13))


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    messages=generate_conversation(),
    rules_position=st.integers(0, 25),
    keep_rules=st.lists(st.sampled_from(RULE_MATCHERS), max_size=2),
    drop_first_rules=st.lists(st.sampled_from(RULE_MATCHERS), max_size=2),
    budget_fractions=st.lists(st.floats(0, 1), min_size=3, max_size=3),
)
def test_any_window_is_valid_and_full_and_has_all_required_messages(
    messages, rules_position, keep_rules, drop_first_rules, budget_fractions
):
    name = make_unique_name("context")
    key_state.set_value(ContextRef(name), OWNER, "order", b'"A-1029 \\"rush\\""', None, QUOTAS)
    if earlier_messages := messages[:rules_position]:
        store_messages(*earlier_messages, name=name)
    set_rules(name, keep=keep_rules, drop_first=drop_first_rules)
    if later_messages := messages[rules_position:]:
        store_messages(*later_messages, name=name)
    context = Context.objects.get(name=name)
    blocks, ranker = list(Block.objects.filter(context=context)), BlockRanker(context)
    assert [block.rank for block in blocks] == [ranker.rank_block(block)[0] for block in blocks]

    user_positions = [position for position, message in enumerate(messages) if message["role"] == "user"]
    required_positions = {position for position, message in enumerate(messages) if is_required(message, keep_rules)}
    required_positions.update(user_positions[-1:])
    min_tokens, total_tokens = get_needed_tokens(context), build_valid_window(context, 10**6).token_count
    assert build_valid_window(context, total_tokens).full_positions == set(range(len(messages)))
    for fraction in (0, *budget_fractions):
        max_tokens = min_tokens + int(fraction * (total_tokens - min_tokens))
        window = build_valid_window(context, max_tokens)
        contents = [message.content for message in window.messages]
        assert required_positions <= window.full_positions
        assert all(messages[position]["content"] in (None, "", *contents) for position in window.full_positions)
        assert f'{key_state.HEADING}\norder: A-1029 "rush"' in contents
        if window.token_count < 0.9 * max_tokens:
            included_positions = window.full_positions | window.truncated_positions
            omitted_blocks = [block for block in blocks if block.position not in included_positions]
            assert all(window.token_count + block.tokens + 5 > max_tokens for block in omitted_blocks)


def test_shrinking_budget_drops_reasoning_then_truncates_results_then_drops_exchanges():
    context = store_messages(
        build_message("user", generate_text(20)),
        build_tool_call("a"),
        build_tool_result("a", generate_text(300, "shipped")),
        build_message("assistant", generate_text(20)),
        build_message("assistant", generate_text(100), kind="reasoning"),
        build_message("user", "And now?"),
    )
    stages, truncated_results = [], set()
    for max_tokens in range(context.tokens + 3, get_needed_tokens(context) - 1, -5):
        window = Window(context, max_tokens)
        stage = window.full_positions, window.truncated_positions
        if stage not in stages and window.token_count >= 0.9 * max_tokens:
            stages.append(stage)
        truncated_results.update(
            message.content for message in window.messages if message.role == "tool" and window.truncated_positions
        )
    expected_stages = [({0, 1, 2, 3, 4, 5}, set()), ({0, 1, 2, 3, 5}, set()), ({0, 1, 3, 5}, {2}), ({0, 3, 5}, set())]
    assert [stage for stage in stages if stage in expected_stages] == expected_stages
    (truncated_result,) = truncated_results
    assert truncated_result.startswith("shipped word")
    assert truncated_result.endswith("more characters left out]")


@pytest.mark.parametrize(("message_count", "expected_positions"), [(4, {0, 1, 2, 4}), (3, {0, 1, 4}), (2, {0, 4})])
def test_drop_first_rules_apply_in_order_and_keep_overrides_them(message_count, expected_positions):
    tag_lists = [["aside", "legal"], [], ["draft"], ["aside"], []]
    context = store_messages(*(build_message("user", generate_text(50), tags=tags) for tags in tag_lists))
    set_rules(context.name, keep=[{"tag": "legal"}], drop_first=[{"tag": "aside"}, {"tag": "draft"}])
    context.refresh_from_db()
    assert Window(context, 3 + 54 * message_count).full_positions == expected_positions


def test_oversized_message_is_skipped_and_window_is_still_filled():
    oversized_message = build_message("assistant", generate_text(5000))
    context = store_messages(*generate_turns(40), oversized_message, build_message("user", "Well?"))
    window = build_valid_window(context, 500)
    assert 40 not in window.full_positions
    assert 39 in window.full_positions
    assert window.token_count >= 450


def test_oversized_newest_result_gets_most_tokens_and_small_result_stays_intact():
    results = build_tool_result("a", generate_text(5000, "start")), build_tool_result("b", "small")
    window = build_valid_window(store_messages(*generate_turns(41), build_tool_call("a", "b"), *results), 1000)
    large_result, small_result = window.messages[-2:]
    assert window.truncated_positions == {42}
    assert large_result.content.startswith("start")
    assert 650 < count_tokens(large_result.content) < 800
    assert small_result.content == "small"


def test_exchanges_of_current_turn_take_priority_over_older_dialogue():
    exchanges = []
    for call_id in (f"c{index}" for index in range(8)):
        exchanges += [build_tool_call(call_id), build_tool_result(call_id, generate_text(200))]
    window = build_valid_window(store_messages(*generate_turns(101), *exchanges), 1400)
    assert window.truncated_positions == {102, 104, 106, 108, 110}
    assert {112, 114, 116} <= window.full_positions


def test_late_tool_result_replaces_its_placeholder():
    context = store_messages(build_message("user", "Go."), build_tool_call("a"), build_message("user", "Well?"))
    assert build_valid_window(context, 100).messages[2].content == "[No result yet]"
    window = build_valid_window(store_messages(build_tool_result("a", "done"), name=context.name), 100)
    assert [message.content for message in window.messages] == ["Go.", None, "done", "Well?"]


def test_status_is_working_if_summary_is_stored_while_window_is_built(monkeypatch):
    def store_summary(available_tokens):
        batch = summary_store.claim_batch(context.pk, available_tokens, max_batch_tokens=1000, lease_seconds=60)
        summary_store.save_summary(batch, b'"They spoke."', "agent")

    def build_window_then_store_summary(*args):
        window = Window(*args)
        store_summary(window.available_tokens)
        return window

    def build_result():
        request, config = window_api.WindowRequest(max_tokens=1000), ContextConfig(summarizer="summarize")
        return window_api.build_window_result(ContextRef(context.name), OWNER, request, config)

    context = store_messages(*generate_turns(85))
    store_summary(Window(context, 1000).available_tokens)
    with monkeypatch.context() as patch:
        patch.setattr(window_api, "Window", build_window_then_store_summary)
        outdated_result = build_result()
    assert outdated_result.window.has_omissions
    assert outdated_result.summarizer_status == "working"
    current_result = build_result()
    assert not current_result.window.has_omissions
    assert current_result.summarizer_status == "idle"


@pytest.fixture(scope="module")
def long_context(module_deployment):
    module_deployment.activate()
    return store_messages(*generate_turns(1000))


def test_query_count_does_not_grow_with_history(long_context):
    short_context = store_messages(*generate_turns(100))
    assert 0 < len(capture_window_queries(long_context)) == len(capture_window_queries(short_context)) <= 7


def test_blocks_are_read_in_limited_pages(long_context):
    queries = capture_window_queries(long_context)
    ordered_queries = [sql for sql in queries if "ORDER BY" in sql]
    assert any('FROM "context_block"' in sql for sql in ordered_queries)
    assert [sql for sql in ordered_queries if "LIMIT" not in sql] == []
    assert max(len(fetch_rows(sql)) for sql in queries) == INITIAL_PAGE_SIZE


def test_each_block_and_message_query_is_one_index_search(long_context):
    if connection.vendor != "sqlite":
        pytest.skip("EXPLAIN QUERY PLAN is specific to SQLite.")
    queries = [sql for sql in capture_window_queries(long_context) if "context_stateversion" not in sql]
    assert queries
    for sql in queries:
        ((*_, plan_detail),) = fetch_rows(f"EXPLAIN QUERY PLAN {sql}")
        assert re.search(r"context_id=\? AND \w+=\?", plan_detail), sql
