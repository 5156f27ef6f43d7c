"""A group commit that fails is rolled back as a whole."""

from contextlib import contextmanager

from messaging.broker.group_commit import GroupCommitter
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.delivery_queues import advance_delivery_time
from tests.support.polling import wait_until


@contextmanager
def fail_delivery_deletions(deployment):
    """Make deleting a delivery fail. That statement follows the insertion of its dead letter."""
    create_sql = "CREATE TRIGGER failing BEFORE DELETE ON messaging_delivery"
    if deployment.is_production:
        function_body = "BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN OLD; END"
        deployment.execute_sql(f"CREATE FUNCTION disconnect() RETURNS trigger AS '{function_body}' LANGUAGE plpgsql")
        deployment.execute_sql(f"{create_sql} FOR EACH ROW EXECUTE FUNCTION disconnect()")
    else:
        deployment.execute_sql(f"{create_sql} BEGIN DELETE FROM missing_table; END")
    yield
    deployment.execute_sql("DROP TRIGGER failing" + (" ON messaging_delivery" if deployment.is_production else ""))


def test_database_failure_while_dead_lettering_loses_nothing(deployment, topic):
    relay = deployment.start_relay()
    subscription = SubscriptionClient(relay, topic, max_attempts=1)
    publish_message(relay, topic, "payload").assert_ok()
    message = subscription.wait_for_message()
    with fail_delivery_deletions(deployment):
        assert subscription.send_receipts("nack", message).problem == (503, "unavailable")
        assert list_dead_letters(relay) == []
    subscription.send_receipts("nack", message).assert_ok()
    (dead_letter,) = list_dead_letters(relay)
    relay.post(f"/api/dead-letters/{dead_letter['id']}/replay").assert_ok()
    assert subscription.drain_payloads() == ["payload"]


def test_failed_batch_without_commands_is_logged_and_its_pull_is_retried(deployment, thread_pool, topic, monkeypatch):
    commit_batch = GroupCommitter.commit_batch
    batches, errors = [], [RuntimeError("injected failure")]

    def fail_first_batch_without_commands(committer, batch):
        if errors and not batch.commands:
            raise errors.pop()
        result = commit_batch(committer, batch)
        batches.append(batch)
        return result

    relay = deployment.start_relay()
    subscription = SubscriptionClient(relay, topic, gap_seconds=600)
    publish_message(relay, topic, "payload", key="order", sequence=2).assert_ok()
    monkeypatch.setattr(GroupCommitter, "commit_batch", fail_first_batch_without_commands)
    message = thread_pool.submit(subscription.wait_for_message)
    wait_until(lambda: batches)
    advance_delivery_time(topic, 600)
    assert message.result()["payload"] == "payload"
    (traceback,) = deployment.take_tracebacks()
    assert "injected failure" in traceback
