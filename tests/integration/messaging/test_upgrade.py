"""Subscriptions and requests that release 0.1.0 stored. The SQL here runs on the schema of that release."""

from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.releases.dumps import load_release


def test_request_that_timed_out_before_upgrade_is_not_delivered(empty_deployment):
    api_keys = load_release(empty_deployment)["keys"]
    empty_deployment.execute_sql("UPDATE messaging_ask SET until = 1")
    subscriber = empty_deployment.start_relay().with_api_key(api_keys["user"])
    assert SubscriptionClient(subscriber, "stock.*", name="stock").pull_messages() == []


def test_api_key_revoked_before_upgrade_has_suspended_subscription_and_expired_request(empty_deployment):
    load_release(empty_deployment)
    empty_deployment.execute_sql("UPDATE registry_apikey SET revoked_at = created_at WHERE name = 'user'")
    empty_deployment.execute_sql("UPDATE messaging_ask SET until = 1e10")
    relay = empty_deployment.start_relay()
    publish_message(relay, "order.changed").assert_ok()
    subscriber = relay.create_api_key("user", subscribes=["*"])
    assert subscriber.get("/api/subscriptions/orders")["backlog"] == 4
    assert SubscriptionClient(subscriber, "stock.*", name="stock").pull_messages() == []
