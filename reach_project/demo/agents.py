"""Example agents that use the public client API, and generators of light traffic.

Two agents fail on purpose.
"""

import json
import logging
import os
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from agent_reach import AgentEndpoint, Client, Message, ReachError, register
from reach_project.demo import shop_service
from reach_project.server.process import exit_with_parent

PASSAGES = [
    "A breaker will open after five failures in a row. It stays open for thirty seconds, then allows one probe.",
    "Each endpoint gets a health check every ten seconds. Three failures mark it unreachable, and a pass restores it.",
    "A call that may have run is never sent again, unless it is idempotent. A call that did not run fails over.",
    "An unknown tag waits for an operator, who can approve it, reject it or merge it into another.",
    "One deadline covers a whole call: every attempt, and every backoff between attempts.",
]
QUERIES = ["breaker probe", "health check", "idempotent call", "approve a tag", "deadline"]
API_KEYS = json.loads(os.environ.get("DEMO_KEYS", "{}"))
STARTED_AT = time.monotonic()

Handler = Callable[[dict[str, Any]], dict[str, Any]]


def create_client(key_name: str) -> Client:
    """Return an HTTP-only client.

    The agents share a process only to save memory, so their calls must go through the relay.
    """
    return Client(key=API_KEYS[key_name], channels=["http"])


def extract_words(text: str) -> list[str]:
    return re.findall(r"[a-z]{4,}", text.lower())


def retrieve_passages(payload: dict[str, Any]) -> dict[str, Any]:
    query_words = set(extract_words(payload["query"]))
    overlap = {passage: len(query_words & set(extract_words(passage))) for passage in PASSAGES}
    return {"passages": sorted(filter(overlap.get, PASSAGES), key=overlap.__getitem__, reverse=True)[:2]}


def summarize_text(payload: dict[str, Any]) -> dict[str, Any]:
    frequency = Counter(extract_words(payload["text"]))
    sentences = re.split(r"(?<=[.!?])\s+", payload["text"])
    return {
        "summary": max(sentences, key=lambda sentence: sum(frequency[word] for word in set(extract_words(sentence))))
    }


def count_words(payload: dict[str, Any]) -> dict[str, Any]:
    return {"words": len(payload["text"].split())}


def answer_question(payload: dict[str, Any]) -> dict[str, Any]:
    retrieval_result = create_client("demo-answerer").reach("retrieval", {"query": payload["question"]})
    return {
        "answer": create_client("demo-answerer").reach("summarize", {"text": " ".join(retrieval_result["passages"])})[
            "summary"
        ]
    }


def add_latency(get_median_seconds: Callable[[float], float], handler: Handler) -> Handler:
    """Wrap `handler` with a random delay. `get_median_seconds` maps the process's uptime to the median delay."""

    def handle_call(payload: dict[str, Any]) -> dict[str, Any]:
        time.sleep(get_median_seconds(time.monotonic() - STARTED_AT) * random.lognormvariate(0, 0.25))
        return handler(payload)

    return handle_call


def get_degraded_latency(uptime_seconds: float) -> float:
    """Return a latency in seconds that starts to rise after 2 minutes, up to tenfold, and resets every hour."""
    return 0.06 * min(max(1, (uptime_seconds % 3600 - 110) / 10), 10)


def retrieve_with_outages(payload: dict[str, Any]) -> dict[str, Any]:
    """Retrieve passages, but fail for 45 s of every 5 minutes. The health check still passes."""
    if 15 < (time.monotonic() - STARTED_AT) % 300 < 60:
        raise RuntimeError("the index is being rebuilt")
    return retrieve_passages(payload)


AGENTS = [
    (
        "demo-retriever",
        AgentEndpoint("retriever-1", ["retrieval"], weight=2, metadata={"dc": "zone-a"}),
        retrieve_passages,
    ),
    ("demo-retriever", AgentEndpoint("retriever-2", ["retrieval"], metadata={"dc": "zone-b"}), retrieve_passages),
    ("demo-retriever", AgentEndpoint("retriever-3", ["retrieval"], metadata={"dc": "zone-c"}), retrieve_with_outages),
    ("demo-summarizer", AgentEndpoint("summarizer-1", ["summarize"]), summarize_text),
    ("demo-answerer", AgentEndpoint("answerer-1", ["answer"]), answer_question),
    ("demo-answerer", AgentEndpoint("answerer-2", ["answer"]), answer_question),
    # These two await approval: one tag to merge into retrieval, and one to approve as it is.
    ("demo-retriever", AgentEndpoint("searcher-1", ["search"]), retrieve_passages),
    ("demo-summarizer", AgentEndpoint("counter-1", ["word_count"]), count_words),
]


def generate_calls(mean_interval_seconds: float, key_name: str, capability: str, payload_field: str) -> None:
    while True:
        time.sleep(random.expovariate(1 / mean_interval_seconds))
        with suppress(ReachError):
            create_client(key_name).reach(capability, {payload_field: random.choice(QUERIES)})


def generate_tool_calls() -> None:
    while True:
        time.sleep(random.expovariate(1 / 2))
        with suppress(ReachError):
            create_client("demo").call_tool("demo_order_status", {"order_id": random.randint(1, 500)})
            create_client("demo").call_tool("demo_stock_level", {"product": random.choice(["kettle", "lamp"])})


def generate_messages() -> None:
    def handle_question(message: Message) -> None:
        try:
            result = answer_question(message.payload)
        except ReachError:  # the agents fail on purpose, which should not produce dead letters
            result = {"answer": None}
        create_client("demo-answerer").publish("answer.given", result, key=message.key)

    subscriptions = [
        create_client("demo-answerer").subscribe("question.asked", concurrency=4)(handle_question),
        create_client("demo-nightly-job").subscribe("answer.*", name="archive")(lambda message: None),
        create_client("demo-summarizer").subscribe("text.count", name="count_words")(
            lambda message: message.reply(count_words(message.payload))
        ),
    ]
    for subscription in subscriptions:  # a message published before its subscription exists is dead-lettered
        subscription.wait_ready()
    while True:
        with suppress(ReachError):
            question, user = random.choice(QUERIES), f"user-{random.randint(1, 5)}"
            create_client("demo").publish("question.asked", {"question": question}, key=user)
            create_client("demo").request("text.count", {"text": random.choice(PASSAGES)})
        time.sleep(random.expovariate(1 / 4))


def main() -> None:
    exit_with_parent()
    logging.getLogger("agent_reach").setLevel(logging.CRITICAL)  # the pending tags and the failures are intended
    handles = []
    for key_name, endpoint, handler in AGENTS:
        get_median_seconds = get_degraded_latency if handler is summarize_text else lambda uptime_seconds: 0.025
        handles.append(register(endpoint, handler=add_latency(get_median_seconds, handler), key=API_KEYS[key_name]))
    port, token = os.environ["DEMO_SHOP"].split()
    shop_service.start_server(int(port), token)
    for handle in handles:  # earlier calls would go to the previous run's addresses and open their breakers
        handle.wait_ready()
    threading.Thread(target=generate_tool_calls, daemon=True).start()
    threading.Thread(target=generate_messages, daemon=True).start()
    callers = [*[(0.8, "demo", "answer", "question")] * 2, (0.5, "demo-nightly-job", "retrieval", "query")]
    for caller in callers:
        threading.Thread(target=generate_calls, args=caller, daemon=True).start()
    generate_calls(60, "demo-nightly-job", "translate", "text")  # no endpoint provides this capability


if __name__ == "__main__":
    main()
