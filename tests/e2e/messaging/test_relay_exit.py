"""Leases and requests when a relay process is killed or stopped."""

import signal

from tests.support.clients.messaging import SubscriptionClient, publish_message


def test_lease_is_extended_after_relay_outage(deployment):
    relay = deployment.start_relay()
    subscription = SubscriptionClient(relay, "orders", lease_seconds=600)
    publish_message(relay, "orders").assert_ok()
    message = subscription.wait_for_message()
    relay.stop(signal.SIGKILL)
    deployment.execute_sql("UPDATE messaging_delivery SET ready_at = ready_at - 700")
    deployment.execute_sql("UPDATE messaging_subscription SET maintained_at = maintained_at - 700")
    deployment.start_relay(port=relay.port)
    assert subscription.pull_messages() == []
    subscription.send_receipts("ack", message).assert_ok()


def test_waiting_request_does_not_delay_shutdown(deployment, thread_pool):
    relay = deployment.start_relay()
    subscription = SubscriptionClient(relay, "orders")
    response = thread_pool.submit(relay.post, "/api/requests", id="1", topic="orders", payload=1, timeout_ms=50_000)
    subscription.wait_for_message()
    assert relay.stop() == 0
    assert response.result().problem == (503, "unavailable")
