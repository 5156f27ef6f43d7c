"""The topic graph: edges run from API keys to the topics that they publish, and from those to the API keys that
subscribe.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from math import log10
from typing import NamedTuple

from django.db.models import Count
from django.urls import reverse

from console import formatting
from console.queries import id_ranges
from console.severity import Severity
from console.visualization import graph_layout
from console.visualization.graph_layout import GraphLayout, Link, Node
from messaging.models import Message, Subscription
from registry.models import ApiKey, Settings

MAX_SCANNED_MESSAGES, MAX_PAIRS, MAX_API_KEYS = 20_000, 500, 5000  # limits on what is read
MAX_SHOWN_TOPICS, MAX_API_KEYS_PER_SIDE = 30, 6  # limits on what is drawn

NodeId = tuple[str, str]  # (kind, name)


class Topic(NamedTuple):
    name: str
    publishers: dict[str, int]  # recent message count by publisher; 0 if it only has the grant
    subscribers: list[str]
    is_reply_topic: bool  # replies go to the requester, so they need no subscriber

    @property
    def is_missing_subscriber(self) -> bool:
        return not (self.subscribers or self.is_reply_topic)


class TopicGraph(NamedTuple):
    layout: GraphLayout
    is_truncated: bool
    topics_in_cycles: list[str]
    topics_without_subscriber: list[str]


def build_topic_graph(subscriptions: list[Subscription], search_text: str) -> TopicGraph:
    """Build the graph of topics whose name, publisher or subscriber contains `search_text`.

    Cycle detection covers all topics.
    """
    topics = _load_topics(subscriptions)
    successors: defaultdict[NodeId, list[NodeId]] = defaultdict(list)
    for topic in topics:
        successors["topic", topic.name] = [("api-key", api_key_name) for api_key_name in topic.subscribers]
        for api_key_name in topic.publishers:
            successors["api-key", api_key_name].append(("topic", topic.name))

    @cache
    def find_reachable(start: NodeId) -> set[NodeId]:
        reachable, stack = set(), [start]
        while stack:
            unvisited = [successor for successor in successors[stack.pop()] if successor not in reachable]
            reachable.update(unvisited)
            stack += unvisited
        return reachable

    def is_in_cycle(topic: Topic) -> bool:
        return ("topic", topic.name) in find_reachable(("topic", topic.name))

    matching_topics = [
        topic
        for topic in topics
        if any(
            search_text.casefold() in name.casefold() for name in (topic.name, *topic.publishers, *topic.subscribers)
        )
    ]
    matching_topics.sort(
        key=lambda topic: (not (topic.is_missing_subscriber or is_in_cycle(topic)), -sum(topic.publishers.values()))
    )
    nodes: dict[NodeId, Node] = {}
    links: list[Link] = []

    def get_or_create_node(name: NodeId) -> Node:
        return nodes.setdefault(name, Node(*name, reverse("subscriptions", query={"q": name[1]}), "API key"))

    def add_link(start: NodeId, end: NodeId, css_class: str, width: float, tooltip: str) -> None:
        is_cycle = start in find_reachable(end)
        tooltip += "\nPart of a cycle" if is_cycle else ""
        css_class += f" {Severity.WARNING}" if is_cycle else ""
        links.append(Link(get_or_create_node(start), get_or_create_node(end), css_class, width, tooltip))

    for topic in matching_topics[:MAX_SHOWN_TOPICS]:
        name = "topic", topic.name
        node = get_or_create_node(name)
        node.caption, node.severity = _get_caption_and_severity(topic, is_in_cycle(topic))
        for api_key_name, count in Counter(topic.publishers).most_common(MAX_API_KEYS_PER_SIDE):
            if count:
                tooltip = f"{api_key_name} publishes {topic.name}\n{formatting.format_count(count, 'recent message')}"
                add_link(("api-key", api_key_name), name, "solid", 1.2 + 0.7 * log10(count), tooltip)
            else:
                tooltip = f"{api_key_name} may publish {topic.name}\nNo recent messages"
                add_link(("api-key", api_key_name), name, "dashed", 1.2, tooltip)
        for api_key_name in topic.subscribers[:MAX_API_KEYS_PER_SIDE]:
            add_link(name, ("api-key", api_key_name), "solid", 1.2, f"{api_key_name} subscribes to {topic.name}")
    has_hidden_api_keys = any(
        max(len(topic.publishers), len(topic.subscribers)) > MAX_API_KEYS_PER_SIDE for topic in matching_topics
    )
    return TopicGraph(
        # Draw each cycle from an API key.
        graph_layout.lay_out_graph(sorted(nodes.values(), key=lambda node: node.kind != "api-key"), links),
        has_hidden_api_keys or len(matching_topics) > MAX_SHOWN_TOPICS,
        [topic.name for topic in matching_topics if is_in_cycle(topic)],
        [topic.name for topic in matching_topics if topic.is_missing_subscriber],
    )


def _get_caption_and_severity(topic: Topic, is_in_cycle: bool) -> tuple[str, str]:
    if topic.is_missing_subscriber:
        return "no subscriber", Severity.CRITICAL
    if is_in_cycle:
        return "in a cycle", Severity.WARNING
    if not topic.subscribers:
        return "replies", ""
    message_count = sum(topic.publishers.values())
    return (
        (formatting.format_count(message_count, "message"), Severity.OK)
        if message_count
        else ("no recent messages", "")
    )


def _load_topics(subscriptions: list[Subscription]) -> list[Topic]:
    recent_messages = Message.objects.filter(
        id_ranges.get_latest_range(Message, MAX_SCANNED_MESSAGES).condition
    ).values_list("publisher", "topic")
    pairs = list(
        recent_messages.annotate(count=Count("id"), replies=Count("reply_to")).order_by("-count", "topic")[:MAX_PAIRS]
    )
    api_keys, settings = list(ApiKey.objects.filter(revoked_at=None)[:MAX_API_KEYS]), Settings.load_current()
    # Messages are retained for a day after their API key is revoked, but that publisher will send no more.
    revoked_api_keys = ApiKey.objects.filter(name__in={pair[0] for pair in pairs}, revoked_at__isnull=False)
    revoked_names = set(revoked_api_keys.values_list("name", flat=True).distinct()) - {
        api_key.name for api_key in api_keys
    }

    publishers: defaultdict[str, dict[str, int]] = defaultdict(dict)
    non_reply_counts: Counter[str] = Counter()
    for publisher, topic, count, reply_count in pairs:
        if publisher not in revoked_names:
            publishers[topic][publisher] = count
            non_reply_counts[topic] += count - reply_count
    granted_pairs = [
        (api_key.name, topic)
        for api_key in api_keys
        for topic in api_key.get_effective_grants(settings).produces
        if "*" not in topic
    ]
    for publisher, topic in granted_pairs[:MAX_PAIRS]:
        publishers[topic].setdefault(publisher, 0)

    owners_by_pattern: defaultdict[str, set[str]] = defaultdict(set)
    for subscription in subscriptions:
        for pattern in subscription.topics:
            owners_by_pattern[pattern].add(subscription.owner)
    wildcards = [pattern for pattern in owners_by_pattern if "*" in pattern]
    patterns_by_topic = {topic: [topic] for topic in publishers}
    for pattern in wildcards[:MAX_PAIRS]:
        for topic in publishers:
            if fnmatchcase(topic, pattern):
                patterns_by_topic[topic].append(pattern)

    def get_subscribers(patterns: Iterable[str]) -> list[str]:
        return sorted({owner for pattern in patterns for owner in owners_by_pattern.get(pattern, ())})

    def is_reply_topic(topic: str) -> bool:
        return not non_reply_counts[topic] if topic in non_reply_counts else topic.endswith(".reply")

    topics = [
        Topic(name, publishers[name], get_subscribers(patterns_by_topic[name]), is_reply_topic(name))
        for name in publishers
    ]
    matched_patterns = {pattern for patterns in patterns_by_topic.values() for pattern in patterns}
    unmatched_patterns = [pattern for pattern in owners_by_pattern if pattern not in matched_patterns][:MAX_PAIRS]
    return topics + [Topic(pattern, {}, get_subscribers([pattern]), False) for pattern in unmatched_patterns]
