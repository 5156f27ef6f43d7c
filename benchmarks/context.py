"""Measures context windows: latency by history length, against LangChain, and fact retention in 1,000 conversations."""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from random import Random
from statistics import median
from typing import Any

from agent_reach import Context, InvalidRequest
from benchmarks.support.harness import (
    LOAD_CORE,
    PEERS_BIN_DIRECTORY,
    PROXY_CORE,
    BenchmarkHarness,
    BenchmarkRelay,
    add_stores_option,
    build_store_environment,
    measure_ms,
)
from tests.support.environment import REPOSITORY_ROOT

Message = dict[str, Any]

CORPUS_WORDS = (REPOSITORY_ROOT / "docs/load-balancing.md").read_text().split()
HISTORY_LENGTHS = (1000, 10_000, 100_000)
TOKEN_BUDGETS = (4000, 8000, 32_000, 128_000)


def generate_conversation(random: Random) -> Iterator[Message]:
    """Yield messages indefinitely. One turn in three has parallel tool calls, and one in five has reasoning."""

    def sample_text(min_words: int, max_words: int) -> str:
        start = random.randrange(len(CORPUS_WORDS) - max_words)
        return " ".join(CORPUS_WORDS[start : start + random.randint(min_words, max_words)])

    yield {"role": "system", "content": sample_text(30, 80)}
    for turn in count():
        yield {"role": "user", "content": sample_text(5, 60)}
        if random.random() < 1 / 5:
            yield {"role": "assistant", "content": sample_text(40, 200), "kind": "reasoning"}
        if random.random() < 1 / 3:
            call_ids = [f"call_{turn}_{index}" for index in range(random.randint(1, 3))]
            function = {"name": "search", "arguments": json.dumps({"query": sample_text(2, 8)})}
            tool_calls = [{"id": call_id, "type": "function", "function": function} for call_id in call_ids]
            yield {"role": "assistant", "content": "", "tool_calls": tool_calls}
            yield from (
                {"role": "tool", "tool_call_id": call_id, "content": sample_text(20, 300)} for call_id in call_ids
            )
        yield {"role": "assistant", "content": sample_text(10, 120)}


def create_context(relay: BenchmarkRelay, name: str, messages: list[Message]) -> Context:
    context = Context(f"{name}-{os.getpid()}", relay_url=relay.url, key=relay.api_key)
    for start in range(0, len(messages), 1000):
        context.append(messages[start : start + 1000])
    return context


def measure_window_latency(harness: BenchmarkHarness, relay: BenchmarkRelay, rounds: int) -> None:
    # All histories end with the same messages, so the windows differ only in the length of the history before them.
    system_message, *messages = islice(generate_conversation(Random(0)), max(HISTORY_LENGTHS) + 10)
    turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    histories = [
        [system_message, *messages[max(index for index in turn_starts if index <= len(messages) - length) :]]
        for length in HISTORY_LENGTHS
    ]
    initial_megabytes, started_at = relay.read_total_rss_megabytes(), time.perf_counter()
    contexts = [create_context(relay, f"speed-{len(history)}", history) for history in histories]
    print(f"Appending 1,000 at a time: {sum(map(len, histories)) / (time.perf_counter() - started_at):,.0f} messages/s")
    for context in contexts:
        context.lock("order", "A-1029")

    command = [
        "taskset",
        "-c",
        str(PROXY_CORE),
        str(PEERS_BIN_DIRECTORY / "python"),
        str(REPOSITORY_ROOT / "benchmarks/support/langchain_baseline.py"),
    ]
    environment = os.environ | {"PYTHONSAFEPATH": "1"}  # keeps the script's directory off sys.path
    langchain_process = harness.enter_context(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)
    )
    print(json.dumps(histories[0]), file=langchain_process.stdin, flush=True)

    def time_langchain_trim(budget: int) -> float:
        assert langchain_process.stdout
        print(budget, file=langchain_process.stdin, flush=True)
        return 1000 * float(langchain_process.stdout.readline())

    print("\n| Budget | 1,000 messages | 10,000 | 100,000 | `trim_messages`, 1,000 | Speed-up |")
    print("|--:" * 6 + "|")
    for budget in TOKEN_BUDGETS:
        latency_rows = [
            [*(measure_ms(partial(context.window, budget)) for context in contexts), time_langchain_trim(budget)]
            for _ in range(rounds)
        ]
        medians = " | ".join(f"{median(column):.1f} ms" for column in zip(*latency_rows, strict=True))
        print(f"| {budget:,} | {medians} | {median(row[-1] / row[0] for row in latency_rows):.1f} |")
    append_ms = median(
        measure_ms(partial(contexts[-1].append, {"role": "user", "content": "And then?"})) for _ in range(rounds)
    )
    print(
        f"\nOne more message: {append_ms:.1f} ms. "
        f"Memory: {initial_megabytes:.0f} MB before, {relay.read_total_rss_megabytes():.0f} MB after."
    )


def has_room_for_omitted_message(context: Context, window_text: str, remaining_tokens: int) -> bool:
    standalone_entries = (entry for entry in context.history() if entry["kind"] in ("message", "reasoning"))
    return any(
        entry["tokens"] <= remaining_tokens and entry["message"]["content"] not in window_text
        for entry in standalone_entries
    )


def measure_fact_retention(relay: BenchmarkRelay, conversation_count: int) -> None:
    window_count, missing_fact_count, over_budget_count, rejected_count, underfilled_count, utilizations = (
        0,
        0,
        0,
        0,
        0,
        [],
    )
    for seed in range(conversation_count):
        random = Random(seed)
        messages = list(islice(generate_conversation(random), random.randint(20, 200)))
        pinned_messages = random.sample([item for item in messages if item["role"] == "user"], 2)
        for index, message in enumerate(pinned_messages):
            message |= {"content": f"Fact {seed}.{index}: {message['content']}", "pinned": True}
        context = create_context(relay, f"facts-{seed}", messages)
        context.lock("order", order_id := f"A-{random.getrandbits(40)}")
        for budget in (random.randint(300, 1000), random.randint(1000, 4000), random.randint(4000, 16_000)):
            try:
                window = context.window(budget)
            except InvalidRequest as error:
                rejected_count += 1
                window = context.window(budget := error.problem["needed_tokens"])
            text = "\n".join(item["content"] or "" for item in window.messages)
            window_count += 1
            missing_fact_count += not all(
                fact in text for fact in (order_id, *(item["content"] for item in (messages[0], *pinned_messages)))
            )
            over_budget_count += window.tokens > budget
            if window.trimmed or window.shortened:
                utilizations.append(window.tokens / budget)
                underfilled_count += utilizations[-1] < 0.9 and has_room_for_omitted_message(
                    context, text, budget - window.tokens
                )
    print(
        f"\n{window_count:,} windows of {conversation_count:,} conversations: "
        f"{missing_fact_count} lack a fact, {over_budget_count} are over budget."
    )
    print(f"{rejected_count} got `budget_too_small`, and were requested again with the required budget.")
    print(
        f"Of {len(utilizations):,} trimmed windows, {sum(utilization < 0.9 for utilization in utilizations)} "
        f"use under 90% of their budget, "
        f"and {underfilled_count} of those omitted a message that would have fit. "
        f"The minimum utilization is {min(utilizations):.1%}, and the median {median(utilizations):.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--conversations", type=int, default=1000)
    add_stores_option(parser)
    options = parser.parse_args()
    os.sched_setaffinity(0, {LOAD_CORE})
    with BenchmarkHarness() as harness:
        relay = harness.start_relay(build_store_environment(options.stores))
        time.sleep(3)  # for Celery to start
        if options.rounds:
            measure_window_latency(harness, relay, options.rounds)
        if options.conversations:
            measure_fact_retention(relay, options.conversations)


if __name__ == "__main__":
    main()
