"""Topic names, consumer groups and secrets of the mq channel."""

import re
from functools import lru_cache
from hashlib import sha256

from agent_reach.dispatch.pool import EndpointInfo
from agent_reach.wire.heartbeat import KafkaBrokerConfig, KafkaEndpointConfig
from reach_common import crypto
from registry.config import ChannelSpec


def get_broker_config(channel: ChannelSpec) -> KafkaBrokerConfig:
    servers = (channel.broker or "").removeprefix("kafka://")
    return KafkaBrokerConfig(servers, channel.tls, channel.sasl_mechanism, channel.fetch_wait_ms)


def get_reply_topic(channel: ChannelSpec, relay_name: str) -> str:
    return f"{channel.topic_prefix}.replies.{_sanitize_name(relay_name)}"


def get_endpoint_config(endpoint: EndpointInfo, channel: ChannelSpec) -> KafkaEndpointConfig:
    """Return the Kafka configuration of `endpoint`.

    Its secret is stable across restarts, so queued calls survive one. It changes with the registering API key.
    """
    return _build_endpoint_config(endpoint.agent_id, endpoint.key_id, channel)


@lru_cache(maxsize=10_000)
def _build_endpoint_config(agent_id: str, key_id: int, channel: ChannelSpec) -> KafkaEndpointConfig:
    name = _sanitize_name(agent_id)
    topic, group = f"{channel.topic_prefix}.calls.{name}", f"{channel.group_prefix}.{name}"
    return KafkaEndpointConfig(
        get_broker_config(channel), topic, group, crypto.derive_key("mq", f"{key_id} {agent_id}")
    )


def _sanitize_name(name: str) -> str:
    """Return `name` restricted to characters that are safe in a topic, with a hash suffix if it had to change.

    Kafka allows few characters, and treats `.` and `_` as colliding. The suffix keeps names unique.
    """
    sanitized_name = re.sub("[^A-Za-z0-9-]", "-", name)
    return name if sanitized_name == name else f"{sanitized_name[:120]}.{sha256(name.encode()).hexdigest()[:12]}"
