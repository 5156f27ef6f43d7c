"""The WebSocket that pushes page fragments."""

import asyncio

import pytest
from channels.layers import get_channel_layer
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from agent_reach.concurrency.background_tasks import BackgroundTasks
from console.live import broadcaster, consumer
from reach_common.notifications import BestEffortPubSub
from tests.support.clients.html_browser import HtmlBrowser
from tests.support.polling import wait_until

RECEIVE_TIMEOUT_SECONDS = 30


def connect_socket(relay, session_id, origin=None, query=""):
    url, headers = f"ws://127.0.0.1:{relay.port}/live?{query}", {"Cookie": f"reach_session={session_id}"}
    return connect(url, origin=origin or relay.url, additional_headers=headers, proxy=None)


def test_socket_requires_login(admin):
    with pytest.raises(InvalidStatus, match="403"):
        connect_socket(admin, "invalid")


def test_socket_requires_same_origin(admin, admin_session_id):
    with pytest.raises(InvalidStatus, match="403"):
        connect_socket(admin, admin_session_id, origin="http://127.0.0.1:1")


def test_journal_change_is_pushed_before_next_statistics_refresh(
    admin, admin_session_id, capability, new_agent, monkeypatch
):
    monkeypatch.setattr(broadcaster, "MIN_REFRESH_SECONDS", 600)
    monkeypatch.setattr(broadcaster, "MAX_REFRESH_SECONDS", 600)
    with connect_socket(admin, admin_session_id, query=f"capability={capability}") as socket:
        assert 'id="table"' in socket.recv(RECEIVE_TIMEOUT_SECONDS)
        admin.register(agent := new_agent(), capability)
        wait_until(lambda: agent.id in socket.recv(RECEIVE_TIMEOUT_SECONDS))


def test_logout_closes_open_socket(admin, monkeypatch):
    monkeypatch.setattr(consumer, "AUTH_RECHECK_SECONDS", 0)
    monkeypatch.setattr(consumer, "KEEP_ALIVE_SECONDS", 0.05)
    browser = HtmlBrowser(admin).log_in()
    with connect_socket(admin, browser.cookies["reach_session"].value) as socket:
        assert 'id="table"' in socket.recv(RECEIVE_TIMEOUT_SECONDS)
        browser.click_button("Log out admin")
        with pytest.raises(ConnectionClosed):
            wait_until(lambda: socket.recv(RECEIVE_TIMEOUT_SECONDS) is None)


@pytest.mark.production
def test_resubscribing_reuses_one_group_member(admin):
    async def collect_members():
        layer, pub_sub, members = get_channel_layer(), BestEffortPubSub("visits"), set()
        redis, group = layer.connection(0), layer._group_key("visits")
        for _ in range(3):
            await redis.delete(group)
            tasks = BackgroundTasks()
            tasks.start(pub_sub.receive_notifications(print))
            while not (current_members := await redis.zrange(group, 0, -1)):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            members.update(current_members)
            await tasks.cancel_all()
        return members

    assert len(asyncio.run(asyncio.wait_for(collect_members(), RECEIVE_TIMEOUT_SECONDS))) == 1
