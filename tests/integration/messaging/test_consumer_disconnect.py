import asyncio

from messaging.broker.commands import PullCommand
from messaging.broker.message_broker import MessageBroker


def test_pull_that_is_cancelled_as_its_batch_commits_stops_waiting(admin, monkeypatch):
    """Otherwise the relay leases the next message to a consumer that has crashed."""
    broker = admin.services.get(MessageBroker)

    async def cancel_pull_at_commit():
        commit_futures = asyncio.Queue()
        monkeypatch.setattr(broker, "_enqueue_command", lambda _, future: commit_futures.put_nowait(future))
        pull = PullCommand(("admin", "undefined"), 1, 1, lambda: ("*",))
        task = asyncio.create_task(broker.pull_messages(pull, 0.1))
        (await commit_futures.get()).set_result(None)
        task.cancel()
        await asyncio.wait([task])
        return task

    assert admin.run_on_loop(cancel_pull_at_commit).cancelled()
