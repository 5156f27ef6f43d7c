"""Invariants of a DeliveryQueue under any sequence of operations, on a fake clock."""

from collections import defaultdict

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from messaging.models import DeadLetter, Delivery, OrderingKeyCursor
from tests.support.delivery_queues import FakeClockQueues, roll_back_changes

ORDERING_KEYS = ("a", "b")
DRAIN_OPERATIONS = [("wait", 1), ("pull", 50), ("ack", 50)]

operation_lists = st.lists(
    st.tuples(st.just("publish"), st.sampled_from([None, *ORDERING_KEYS]))
    | st.tuples(st.sampled_from(["pull", "ack", "nack", "release", "wait"]), st.integers(1, 3)),
    max_size=40,
)


class QueueSimulation:
    """Applies operations to one queue, and records what its consumer sees. Message ids count from 0."""

    def __init__(self):
        self.published_count = 0
        self.acknowledged_ids = []
        self.delivered_ids_by_ordering_key = defaultdict(list)
        self._queues = FakeClockQueues("topic", max_attempts=2)
        self._leased_messages = []

    def apply_operation(self, operation, argument):
        """Run `operation` in its own group commit, check the invariants, and return the backlog."""
        self._queues.now += 0.6 * argument if operation == "wait" else 0.001
        lease_id = self._queues.generate_lease_id()
        with self._queues.lock_queues() as (queue,):
            if operation == "publish":
                self._queues.publish_message("topic", str(self.published_count), ordering_key=argument)
                self.published_count += 1
            elif operation == "pull":
                self._pull_messages(queue, argument, lease_id)
            elif operation == "release":
                queue.release_lease(lease_id - argument)  # that of an earlier operation, if it was a pull
            elif operation in ("ack", "nack"):
                self._send_receipts(queue, operation, argument)
        deliveries = list(Delivery.objects.values_list("key", "ready_at"))
        assert queue.backlog == len(deliveries)
        head_ordering_keys = [ordering_key for ordering_key, ready_at in deliveries if ordering_key and ready_at]
        assert len(head_ordering_keys) == len(set(head_ordering_keys))
        return queue.backlog

    def _pull_messages(self, queue, max_count, lease_id):
        for message in queue.lease_messages(max_count, lease_id):
            self._leased_messages.append(message)
            self.delivered_ids_by_ordering_key[message.key].append(int(message.id))

    def _send_receipts(self, queue, action, max_count):
        messages, self._leased_messages = self._leased_messages[:max_count], self._leased_messages[max_count:]
        invalid_receipts = queue.apply_ack_action(action, [message.receipt for message in messages], "")
        if action == "ack":
            self.acknowledged_ids += [
                int(message.id) for message in messages if message.receipt not in invalid_receipts
            ]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(operation_lists)
def test_each_message_is_acknowledged_or_dead_lettered_once_and_in_order(db, operations):
    with roll_back_changes():
        simulation = QueueSimulation()
        for operation in operations:
            simulation.apply_operation(*operation)
        for operation in DRAIN_OPERATIONS * (3 + simulation.published_count):
            if not simulation.apply_operation(*operation):
                break
        dead_letter_ids = [int(name) for name in DeadLetter.objects.values_list("message__name", flat=True)]
        assert sorted(simulation.acknowledged_ids + dead_letter_ids) == list(range(simulation.published_count))
        for ordering_key in ORDERING_KEYS:
            delivered_ids = simulation.delivered_ids_by_ordering_key[ordering_key]
            assert delivered_ids == sorted(delivered_ids)
        assert not OrderingKeyCursor.objects.exists()
