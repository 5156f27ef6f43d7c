"""Factories for aiokafka clients. The relay supplies the broker settings, and the environment the credentials."""

import logging
import os
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError
from aiokafka.helpers import create_ssl_context

from agent_reach.wire.heartbeat import KafkaBrokerConfig

PARTITION = 0  # a topic has one consumer, so it needs only one partition
RETENTION_MS = 2 * 3_600_000  # longer than the maximum deadline
CLIENT_ERRORS = (KafkaError, OSError, ValueError)  # ValueError is for missing credentials
LOG_REPEAT_INTERVAL_SECONDS = 60

_last_logged_at: dict[tuple[str, int], float] = {}


def _should_log_record(record: logging.LogRecord) -> bool:
    """Rate-limit warnings and errors by call site. While a broker is down, aiokafka logs 100 of them a second."""
    if record.levelno < logging.WARNING:
        return True
    call_site = record.name, record.lineno
    if record.created - _last_logged_at.get(call_site, 0) < LOG_REPEAT_INTERVAL_SECONDS:
        return False
    _last_logged_at[call_site] = record.created
    return True


for _logger_name in [name for name in logging.root.manager.loggerDict if name.startswith("aiokafka")]:
    logging.getLogger(_logger_name).addFilter(_should_log_record)


def build_connection_options(broker: KafkaBrokerConfig) -> dict[str, Any]:
    """Return the connection and authentication keyword arguments that every aiokafka client accepts."""

    def get_env(name: str) -> str | None:
        return os.environ.get(f"AGENT_REACH_KAFKA_{name}") or None

    options: dict[str, Any] = {"bootstrap_servers": (get_env("SERVERS") or broker.servers).split(",")}
    if broker.tls:
        tls_files = {"cafile": get_env("CA_FILE"), "certfile": get_env("CERT_FILE"), "keyfile": get_env("KEY_FILE")}
        options |= {"security_protocol": "SSL", "ssl_context": create_ssl_context(**tls_files)}
    if broker.sasl_mechanism:
        if not (get_env("USERNAME") and get_env("PASSWORD")):
            raise ValueError(
                f"sasl_mechanism={broker.sasl_mechanism} requires AGENT_REACH_KAFKA_USERNAME and "
                "AGENT_REACH_KAFKA_PASSWORD."
            )
        options |= {
            "security_protocol": "SASL_SSL" if broker.tls else "SASL_PLAINTEXT",
            "sasl_mechanism": broker.sasl_mechanism,
            "sasl_plain_username": get_env("USERNAME"),
            "sasl_plain_password": get_env("PASSWORD"),
        }
    return options


def create_producer(broker: KafkaBrokerConfig) -> AIOKafkaProducer:
    # A lost acknowledgement can cause a duplicate write. Both the relay and the agent deduplicate.
    producer = AIOKafkaProducer(**build_connection_options(broker), acks="all")
    _enable_rebootstrap(producer.client)
    return producer


def create_consumer(broker: KafkaBrokerConfig, *topics: str, **settings: Any) -> AIOKafkaConsumer:
    consumer = AIOKafkaConsumer(
        *topics, **build_connection_options(broker), fetch_max_wait_ms=broker.fetch_wait_ms, **settings
    )
    _enable_rebootstrap(consumer._client)
    return consumer


def _enable_rebootstrap(client: AIOKafkaClient) -> None:
    """Make `client` bootstrap again when a metadata update fails.

    aiokafka uses the bootstrap servers only at startup, so it never finds brokers that return at new addresses.
    """
    update_from_known_brokers = client._metadata_update

    async def update_metadata(*args: Any) -> bool:
        if await update_from_known_brokers(*args):
            return True
        with suppress(*CLIENT_ERRORS):
            await client.bootstrap()
            return bool(await update_from_known_brokers(*args))
        return False

    client._metadata_update = update_metadata


async def create_topic(broker: KafkaBrokerConfig, name: str) -> None:
    """Create the topic `name` if permitted. Otherwise an operator must, or the broker does on first use."""
    admin = AIOKafkaAdminClient(**build_connection_options(broker), request_timeout_ms=5000)
    try:
        await admin.start()
        with suppress(KafkaError, TimeoutError):
            cluster = await admin.describe_cluster()
            node_ids = [node["node_id"] for node in cluster["brokers"]]
            topic = NewTopic(name, 1, min(3, len(node_ids)), topic_configs={"retention.ms": str(RETENTION_MS)})
            if cluster["controller_id"] in node_ids:
                await admin.create_topics([topic])
    finally:
        await admin.close()
