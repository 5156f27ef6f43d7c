"""Constructs the message broker and its background loops."""

from messaging.broker.group_commit import GroupCommitter
from messaging.broker.message_broker import MessageBroker
from messaging.broker.peer_notifier import PeerNotifier
from messaging.broker.reply_waiter import ReplyWaiter
from reach_common.notifications import BestEffortPubSub
from reach_common.services import Services
from registry.replication.relay_heartbeat import RelayHeartbeat
from routing.lifecycle import RelayLifecycle


def add_services(services: Services) -> None:
    lifecycle = services.get(RelayLifecycle)
    reply_waiter = services.add(ReplyWaiter(lifecycle.shutdown_event))
    peer_notifier = PeerNotifier(services.get(RelayHeartbeat), BestEffortPubSub("messages"))
    broker = services.add(MessageBroker(GroupCommitter(), reply_waiter, peer_notifier, lifecycle.shutdown_event))
    lifecycle.background_steps += [broker.wait_and_run_maintenance, broker.listen_for_notifications]
    lifecycle.shutdown_steps.append(broker.close)
