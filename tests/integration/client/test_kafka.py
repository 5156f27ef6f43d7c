"""The mq channel, against librdkafka's mock cluster."""

import asyncio

import pytest
from aiokafka import TopicPartition

from agent_reach import AgentEndpoint, Reject
from agent_reach.kafka import clients
from agent_reach.wire.heartbeat import KafkaBrokerConfig
from tests.support.certificates import create_self_signed_certificate
from tests.support.polling import run_concurrently, wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.handlers import create_client, register_handler
from tests.support.stubs.kafka_broker import KafkaProxy, build_kafka_config, get_mock_broker


@pytest.fixture
def broker():
    return get_mock_broker()


@pytest.fixture(scope="module")
def relay(module_deployment):
    return module_deployment.start_relay(config=build_kafka_config(get_mock_broker().address))


@pytest.fixture
def capability(relay):
    return relay.create_capability()


@pytest.fixture
def sasl_relay(deployment, broker, tmp_path, monkeypatch):
    """A relay whose broker requires TLS and SASL. The credentials are in the environment."""
    tls_context, certificate_path = create_self_signed_certificate(tmp_path)
    proxy = KafkaProxy(broker, tls_context, ("reach", "the password"))
    deployment.environment |= {
        "AGENT_REACH_KAFKA_CA_FILE": str(certificate_path),
        "AGENT_REACH_KAFKA_USERNAME": "reach",
        "AGENT_REACH_KAFKA_PASSWORD": "the password",
    }
    return deployment.start_relay(config=build_kafka_config(proxy.address, ", tls: true, sasl_mechanism: PLAIN"))


def find_request_topic(broker, handle):
    prefix = f"t.calls.{handle.agent_id.replace('_', '-')}."
    (topic,) = (topic for topic in broker.list_topics() if topic.startswith(prefix))
    return topic


def read_only_exchange(broker, handle):
    """Return the attempt ID, the request and the response of the one call that `handle` has served."""
    ((attempt_id, request),) = broker.read_records(find_request_topic(broker, handle))
    reply_topics = [topic for topic in broker.list_topics() if topic.startswith("t.replies.")]
    responses = dict(record for topic in reply_topics for record in broker.read_records(topic))
    return attempt_id, request, responses[attempt_id]


def test_first_calls_on_new_topics_each_get_their_own_response(deployment, broker):
    relay_count = 2 if deployment.is_production else 1
    relays = [deployment.start_relay(config=build_kafka_config(broker.address)) for _ in range(relay_count)]
    capability = relays[0].create_capability()
    with register_handler(relays[0], capability, lambda number: number, ["mq"]):
        deployment.sync_journal()
        responses = run_concurrently(
            20, lambda number: relays[number % relay_count].reach(capability, number, timeout_ms=20_000).assert_ok()
        )
    assert [response["result"] for response in responses] == list(range(20))
    assert {response["channel"] for response in responses} == {"mq"}


def test_call_fails_over_to_mq_and_only_the_http_breaker_opens(relay, capability):
    closed_url = f"http://127.0.0.1:{reserve_port()}/"
    with register_handler(relay, capability, len, ["http", "mq"], port=reserve_port(), url=closed_url) as handle:
        responses = [relay.reach(capability, "abc").assert_ok() for _ in range(7)]
        assert {(response["result"], response["channel"]) for response in responses} == {(3, "mq")}
        assert [response["attempts"] for response in responses] == [2, 2, 2, 2, 2, 1, 1]
        expected_breakers = {"http": "open", "mq": "closed"}
        wait_until(lambda: relay.get(f"/api/endpoints/{handle.agent_id}")["breakers"] == expected_breakers)


def test_payload_over_the_kafka_limit_is_not_delivered(relay, capability):
    with register_handler(relay, capability, len, ["mq"]):
        response = relay.reach(capability, "a" * 1_100_000)
    assert response.problem == (503, "no_endpoint")
    assert response["delivered"] == "no"
    assert "too large for mq" in response["detail"]


def test_fastest_strategy_selects_the_faster_channel(relay, capability, new_agent):
    relay.register(new_agent(delay=1.5), capability)
    with register_handler(relay, capability, lambda payload: payload, ["mq"]):
        assert relay.reach(capability, channels=["bridge"]).assert_ok()["channel"] == "mq"
        assert [relay.reach(capability, strategy="fastest")["channel"] for _ in range(4)] == ["http", "mq", "mq", "mq"]


def test_call_that_ran_over_http_is_not_sent_by_mq(relay, capability, new_agent):
    payloads = []
    relay.register(new_agent(status=500), capability)
    with register_handler(relay, capability, payloads.append, ["mq"]):
        assert relay.reach(capability).problem == (502, "upstream_error")
    assert payloads == []


def test_broker_cannot_read_a_call(relay, capability, broker):
    with register_handler(relay, capability, lambda payload: "the answer", ["mq"]) as handle:
        relay.reach(capability, "the question").assert_ok()
    _, request, response = read_only_exchange(broker, handle)
    for plaintext in b"question", b"answer", capability.encode(), b"admin":
        assert plaintext not in request + response


def test_broker_cannot_forge_or_replay_a_call(relay, capability, broker):
    payloads = []
    with register_handler(relay, capability, payloads.append, ["mq"]) as handle:
        relay.reach(capability, "first").assert_ok()
        attempt_id, request, response = read_only_exchange(broker, handle)
        topic = find_request_topic(broker, handle)
        for value in request, response, request[:-1], b"{}":
            broker.write_record(topic, attempt_id, value)
        broker.write_record(topic, bytes(16), request)
        broker.write_record(topic, None, None)
        relay.reach(capability, "second").assert_ok()
    assert payloads == ["first", "second"]


def test_secret_is_not_given_to_another_admin_api_key(relay, capability):
    with register_handler(relay, capability, len, ["mq"]) as handle:
        response = relay.create_api_key(role="admin").post(f"/api/endpoints/{handle.agent_id}/heartbeat")
    assert response.assert_ok()["mq"] is None


def test_auth_token_is_redacted_from_the_result_and_the_error_body(relay, capability):
    token = "the-token-of-the-agent"

    def leak_token(payload):
        if payload == "reject":
            raise Reject(f"{token} has expired")
        return token

    with register_handler(relay, capability, leak_token, ["mq"], auth_token=token):
        assert relay.reach(capability, "return").assert_ok()["result"] == "(hidden)"
        assert relay.reach(capability, "reject")["upstream_body"] == {"detail": "(hidden) has expired"}


def test_broker_outage_fails_calls_undelivered_and_opens_no_breaker(deployment, broker):
    proxy = KafkaProxy(broker)
    relay = deployment.start_relay(config=build_kafka_config(proxy.address))
    capability = relay.create_capability()
    with register_handler(relay, capability, len, ["mq"]) as handle:
        endpoint_path = f"/api/endpoints/{handle.agent_id}"
        relay.reach(capability, "before").assert_ok()
        proxy.stop()
        for _ in range(3):  # the relay needs a few iterations of its event loop to process the disconnect
            relay.get(endpoint_path).assert_ok()
        for _ in range(6):
            response = relay.reach(capability, "during")
            assert response.problem == (503, "no_endpoint")
            assert response["delivered"] == "no"
        assert relay.get(endpoint_path)["breaker"] == "closed"
        proxy.start()
        wait_until(lambda: relay.reach(capability, "after", timeout_ms=5000).status == 200, 60)


def test_clients_bootstrap_again_when_the_broker_moves(broker):
    old_proxy, new_proxy = KafkaProxy(broker), KafkaProxy(broker)
    new_proxy.stop()
    config = KafkaBrokerConfig(f"{old_proxy.address},{new_proxy.address}", False, None, 10)

    async def write_and_read():
        async with (
            clients.create_producer(config) as producer,
            clients.create_consumer(config, auto_offset_reset="earliest") as consumer,
        ):
            await producer.send_and_wait("moving", b"before", partition=0)
            consumer.assign([TopicPartition("moving", 0)])
            assert (await consumer.getone()).value == b"before"
            new_proxy.start()
            old_proxy.stop()
            await producer.send_and_wait("moving", b"after", partition=0)
            assert (await consumer.getone()).value == b"after"

    asyncio.run(asyncio.wait_for(write_and_read(), 30))


def test_relay_and_agent_use_tls_and_sasl(sasl_relay):
    capability = sasl_relay.create_capability()
    with register_handler(sasl_relay, capability, len, ["mq"]):
        assert sasl_relay.reach(capability, "hello").assert_ok()["result"] == 5


def test_wrong_sasl_password_is_logged(sasl_relay, monkeypatch, caplog):
    endpoint = AgentEndpoint(capabilities=[sasl_relay.create_capability()], supported_channels=["mq"])
    with monkeypatch.context() as patch:
        patch.setenv("AGENT_REACH_KAFKA_PASSWORD", "wrong")
        with create_client(sasl_relay).register(endpoint, handler=len) as handle:
            wait_until(lambda: f"{handle.agent_id} cannot connect to the Kafka broker" in caplog.text)
