"""Agents, consumers and relays that are killed or suspended."""

import signal
import time
from collections import defaultdict

import pytest

from agent_reach import Client
from tests.support.client_library.client_fixtures import wait_for_empty_backlog
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters
from tests.support.polling import wait_until
from tests.support.stubs.handlers import create_client
from tests.support.stubs.kafka_broker import build_kafka_config, get_mock_broker

KAFKA_SESSION_SECONDS = 2
KAFKA_AGENT = f"""
    from agent_reach.provider import kafka_consumer

    def print_line(text):  # in one write, because threads print concurrently
        os.write(1, f"{{text}}\\n".encode())

    def handle_call(payload):
        print_line(payload["name"])
        time.sleep(payload.get("sleep", 0))
        return payload["name"]

    kafka_consumer.SESSION_TIMEOUT_MS = {KAFKA_SESSION_SECONDS * 1000}
    handle = register(AgentEndpoint("worker", ["work"], supported_channels=["mq"]), handler=handle_call)
    handle.serve_forever()
"""


def test_kafka_agent_that_restarts_runs_no_expired_or_started_call(deployment, start_program, thread_pool):
    relay = deployment.start_relay(config=build_kafka_config(get_mock_broker().address))
    relay.create_capability(name="work")
    first_agent = start_program(relay, KAFKA_AGENT)
    wait_until(lambda: relay.patch("/api/endpoints/worker").status == 200)  # a write also syncs the routing table
    relay.reach("work", {"name": "warm-up"}, timeout_ms=60_000).assert_ok()
    assert first_agent.stdout.readline() == "warm-up\n"
    started_call = thread_pool.submit(relay.reach, "work", {"name": "started", "sleep": 60}, timeout_ms=7000)
    assert first_agent.stdout.readline() == "started\n"
    first_agent.kill()
    expired_response = relay.reach("work", {"name": "expired"}, timeout_ms=300)
    assert expired_response.problem == (504, "timeout")
    assert expired_response["delivered"] == "unknown"

    # This call outlasts the consumer's session, which must not cause a redelivery.
    long_payload = {"name": "long", "sleep": KAFKA_SESSION_SECONDS + 0.5}
    long_call = thread_pool.submit(relay.reach, "work", long_payload, timeout_ms=50_000)
    second_agent = start_program(relay, KAFKA_AGENT)
    assert relay.reach("work", {"name": "short"}).assert_ok()["result"] == "short"
    assert long_call.result().assert_ok()["result"] == "long"
    second_agent.terminate()
    assert sorted(second_agent.stdout.read().split()) == ["long", "short"]
    assert started_call.result()["delivered"] == "unknown"


def test_only_the_message_that_crashes_the_consumer_is_dead_lettered(admin, topic, start_program, tmp_path):
    member, log_path = admin.create_api_key(subscribes=["*"], produces=["*"]), tmp_path / "handled"
    subscription = SubscriptionClient(member, topic, name="handle_message")
    messages = [{"id": str(number), "topic": topic, "payload": number} for number in range(12)]
    member.request("POST", "/api/messages", messages).assert_ok()
    code = f"""
        @subscribe({topic!r}, concurrency=8, lease_seconds=1.5)
        def handle_message(message):
            if message.payload == 3:
                os._exit(1)
            time.sleep(0.1)
            with open({str(log_path)!r}, "a") as log_file:
                print(message.payload, file=log_file)

        handle_message.serve_forever()
    """
    consumers = [start_program(member, code)]

    def restart_until_drained():
        if consumers[-1].poll() is not None:
            consumers.append(start_program(member, code))
        return subscription.get_backlog() == 0

    wait_until(restart_until_drained, 120)
    assert [letter["message_id"] for letter in list_dead_letters(member)] == ["3"]
    assert set(map(int, log_path.read_text().split())) == set(range(12)) - {3}


def test_killing_relays_and_consumers_loses_no_message_and_keeps_order(
    deployment, start_program, thread_pool, tmp_path
):
    relay, log_path = deployment.start_relay(), tmp_path / "handled"
    ordering_keys, messages_per_key, published_numbers = "abcdef", 50, []
    code = f"""
        @subscribe("work", lease_seconds=2, max_attempts=20, concurrency=4)
        def work(message):
            with open({str(log_path)!r}, "a") as log_file:
                log_file.write(f"{{message.key}} {{message.payload}} {{os.getpid()}}\\n")
            time.sleep(0.01)
            assert (message.key, message.payload, message.attempt) != ("a", 13, 1)

        work.wait_ready()
        print("ready")
        work.serve_forever()
    """
    consumers, client = [start_program(relay, code) for _ in range(2)], create_client(relay)
    for consumer in consumers:
        assert consumer.stdout.readline() == "ready\n"

    def publish_messages(ordering_key):
        for number in range(messages_per_key):
            client.publish("work", number, key=ordering_key)
            published_numbers.append(number)
            time.sleep(0.03)

    publishers = [thread_pool.submit(publish_messages, ordering_key) for ordering_key in ordering_keys]
    for kill_index in range(4):
        threshold = (kill_index + 1) * len(ordering_keys) * messages_per_key // 5
        wait_until(lambda threshold=threshold: len(published_numbers) >= threshold, 60)
        if kill_index % 2:
            consumers.pop(0).kill()
            consumers.append(start_program(relay, code))
        else:
            relay.kill()
            relay = deployment.start_relay(port=relay.port)
    for publisher in publishers:
        publisher.result()
    wait_for_empty_backlog(relay, "work", timeout=60)

    runs = [tuple(line.split()) for line in log_path.read_text().splitlines()]
    numbers_by_key = defaultdict(list)
    for ordering_key, number, _ in runs:
        numbers_by_key[ordering_key].append(int(number))
    assert numbers_by_key.keys() == set(ordering_keys)
    for numbers in numbers_by_key.values():
        assert numbers == sorted(numbers)
        assert set(numbers) == set(range(messages_per_key))
    successful_runs = [run for run in runs if run[:2] != ("a", "13")]
    assert len(set(successful_runs)) == len(successful_runs)  # no process ran a message twice
    assert list_dead_letters(relay) == []


@pytest.mark.production
def test_leases_are_renewed_through_another_relay_when_one_is_suspended(relays, blocking_handler):
    first_relay, second_relay = relays
    client = Client(f"{first_relay.url},{second_relay.url}", first_relay.api_key)
    with client.subscribe("work", name="work", lease_seconds=4)(blocking_handler).wait_ready():
        other_consumer = SubscriptionClient(second_relay, "work", name="work", lease_seconds=4)
        client.publish("work", None)
        assert blocking_handler.started.wait(30)
        first_relay.process.send_signal(signal.SIGSTOP)
        try:
            assert other_consumer.pull_messages(wait_ms=6000) == []
        finally:
            first_relay.process.send_signal(signal.SIGCONT)
            blocking_handler.released.set()
