"""Pins the names that the client and the relay of release 0.1.0 send and accept."""

from collections import Counter

import msgspec
import pytest

from agent_reach.kafka.envelope import CancelFrame, EnvelopeCipher, RequestFrame, ResponseFrame
from agent_reach.messaging.publisher import MessageContext
from agent_reach.wire import heartbeat

RELEASED_FRAMES = [
    (
        RequestFrame(1.5, "replies", {"a": "b"}, b"{}"),
        {"type": "Request", "expires_at": 1.5, "reply_to": "replies", "headers": {"a": "b"}, "payload": b"{}"},
    ),
    (CancelFrame(), {"type": "Cancel"}),
    (
        ResponseFrame(0, 200, {"a": "b"}, b"{}", True),
        {"type": "Piece", "number": 0, "status": 200, "headers": {"a": "b"}, "body": b"{}", "is_last": True},
    ),
]
# Encrypted by release 0.1.0 with a secret of 32 zero bytes.
RELEASED_CANCEL_ENVELOPE = "bc5da3c67465f9b378c5edb7d6c2ff11c0ac8c664c65ebbb620ae03cb078dda7ef80e0e037ff0dd9ce"

STATS_KEY = {
    "caller": "a" * 64,
    "capability": "search",
    "version": "1",
    "ending": "hurried",
    "is_retry": False,
    "is_last": True,
}
RELEASED_HEARTBEAT = {
    "instance_id": "host-1",
    "backlog": 1,
    "leaving": True,
    "only_reports": True,
    "callers": ["a" * 64],
    "routes_digest": "b" * 64,
    "batch": {
        "id": "c" * 32,
        "tallies": [{"series": STATS_KEY, "buckets": {"100": 2}}],
        "notes": [
            {
                "series": STATS_KEY,
                "at": 1.5,
                "seconds": 0.5,
                "call_id": "d" * 32,
                "trace_id": "e" * 32,
                "parent_span": "",
                "span": "f" * 16,
                "hops": 0,
                "idempotent": False,
                "payload_sha256": "0" * 64,
                "payload_bytes": 2,
            }
        ],
    },
    "moves": [{"state": "open", "reason": "failures", "since": 1.5, "trial_at": 2.5}],
}
RELEASED_HEARTBEAT_RESPONSE = {
    "agent_id": "search-1",
    "pending_capabilities": ["summarize"],
    "rejected_capabilities": {"translate": "duplicate"},
    "heartbeat_seconds": 2.5,
    "now": 1.5,
    "in_process": {
        "routes": [
            {
                "capability": "search",
                "aliases": ["find"],
                "tag": "search",
                "idempotent": True,
                "default_version": "1",
                "versions": ["1"],
                "schemas": {"1": [{"type": "object"}, None]},
                "deadline_ms": {"high": 1000, "normal": 1000, "low": 1000},
                "base_timeout_ms": 2000,
                "max_attempts": 3,
                "breaker": {
                    "error_rate_threshold": 0.3,
                    "min_request_count": 20,
                    "window_seconds": 60,
                    "consecutive_failures": 5,
                    "open_state_seconds": 30,
                },
                "sticky_session": False,
                "is_relayed": True,
            }
        ],
        "routes_digest": "b" * 64,
        "channel": "local",
        "callers": {"a" * 64: {"name": "admin", "reaches": ["search"], "is_limited": False, "authorized": ["search"]}},
        "weight": 1,
        "breaker": ["open", "failures", 1.5, 2.5],
        "log_sample_rate": 0.5,
    },
    "mq": {
        "broker": {"servers": "127.0.0.1:9092", "tls": True, "sasl_mechanism": "PLAIN", "fetch_wait_ms": 100},
        "topic": "calls",
        "group": "agents",
        "secret": "AAAA",
    },
}


@pytest.mark.parametrize(("frame", "released_fields"), RELEASED_FRAMES)
def test_kafka_frame_has_the_released_tag_and_fields(frame, released_fields):
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(frame)) == released_fields


def test_released_kafka_envelope_is_decrypted():
    envelope = bytes.fromhex(RELEASED_CANCEL_ENVELOPE)
    assert EnvelopeCipher(bytes(32)).decrypt_frame(b"attempt", envelope) == CancelFrame()


@pytest.mark.parametrize(
    ("document", "struct_type"),
    [(RELEASED_HEARTBEAT, heartbeat.Heartbeat), (RELEASED_HEARTBEAT_RESPONSE, heartbeat.HeartbeatResponse)],
)
def test_released_heartbeat_round_trips_with_no_field_added_or_lost(document, struct_type):
    decoded = msgspec.json.decode(msgspec.json.encode(document), type=struct_type)
    assert msgspec.json.decode(msgspec.json.encode(decoded)) == document


def test_derived_message_id_equals_the_released_one():
    parent = MessageContext("m-1", {"publisher": "admin", "topic": "orders"}, "billing", Counter())
    assert parent.derive_message_id("invoices", "customer-1") == "2eaf92d622a698fa62d6141c7ae4b354"
