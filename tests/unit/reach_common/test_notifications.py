"""Delivery of best-effort notifications to a callback."""

import asyncio

from channels.layers import InMemoryChannelLayer

from reach_common import notifications


def test_callback_exception_is_logged_and_the_next_notification_is_delivered(monkeypatch, caplog):
    layer = InMemoryChannelLayer()
    monkeypatch.setattr(notifications, "get_channel_layer", lambda: layer)

    async def publish_twice():
        pubsub, quotients = notifications.BestEffortPubSub("test"), asyncio.Queue()
        receiver = asyncio.create_task(
            pubsub.receive_notifications(lambda notification: quotients.put_nowait(6 / notification["divisor"]))
        )
        await asyncio.sleep(0)  # the receiver joins the group
        await pubsub.publish_notification(divisor=0)
        await pubsub.publish_notification(divisor=2)
        quotient = await asyncio.wait_for(quotients.get(), 30)
        receiver.cancel()
        return quotient

    assert asyncio.run(publish_twice()) == 3
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
