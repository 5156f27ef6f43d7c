import pytest

from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.console import MARKUP
from tests.support.environment import make_unique_name


@pytest.fixture
def client(admin):
    return admin.create_api_key(produces=["*"], subscribes=["*"], reaches=["*"])


@pytest.fixture
def topic():
    return make_unique_name("topic")


@pytest.fixture
def subscription(client, topic):
    """A subscription with one dead letter, whose child message had no subscriber."""
    subscription = SubscriptionClient(client, topic, name="inbox", max_attempts=1)
    publish_message(client, topic, MARKUP, id=MARKUP, key=MARKUP).assert_ok()
    publish_message(client, f"{topic}.stray", parent=MARKUP).assert_ok()
    receipt = subscription.wait_for_message()["receipt"]
    client.post(f"{subscription.path}/nack", receipts=[receipt], reason=MARKUP).assert_ok()
    return subscription


def open_dead_letter(browser, subscription):
    browser.open(f"/messages/?subscription={subscription.api.name}/inbox").click_link("1", within="#subscriptions")
    (link,) = browser.select("[data-dead-letter] a")
    return browser.open(link.get("href"))


def test_topic_graph_warns_of_cycle_and_missing_subscriber(browser, subscription, topic):
    browser.open(f"/messages/?q={topic}")
    assert browser.get_text('[data-warning="cycle"]') == f"In a cycle {topic}"
    assert browser.get_text('[data-warning="no-subscriber"]') == f"No subscriber {topic}.stray"


def test_dead_letter_page_shows_payload_as_text(browser, subscription):
    open_dead_letter(browser, subscription)
    assert browser.get_text("#payload") == f'"{MARKUP}"'
    assert browser.select("main img") == []


def test_trace_nests_child_message_and_links_to_dead_letter(browser, subscription):
    dead_letter_path = open_dead_letter(browser, subscription).path
    browser.click_link("View trace")
    assert MARKUP in browser.get_text(".message.depth-0")
    assert "1 hop" in browser.get_text(".message.depth-1")
    assert browser.click_link("dead letter").path == dead_letter_path


def test_replay_returns_dead_letter_to_backlog(browser, subscription):
    open_dead_letter(browser, subscription).click_button("Replay")
    assert browser.get_text('[role="status"]') == "Replayed 1 dead letter."
    assert subscription.get_backlog() == 1


def test_subscription_is_deleted_after_confirmation(browser, client, topic):
    subscription = SubscriptionClient(client, topic, name="inbox")
    publish_message(client, topic).assert_ok()
    browser.open(f"/messages/?subscription={client.name}/inbox").click_link("Delete…")
    assert "deletes 1 pending message and 0 dead letters." in browser.get_text(".notice")
    assert browser.click_button("Delete subscription").get_text(".notice") == f"Deleted {client.name}/inbox."
    assert client.get(subscription.path).status == 404


def test_viewer_cannot_act_on_dead_letters_or_read_payloads(viewer_browser, client, topic):
    publish_message(client, topic).assert_ok()
    viewer_browser.open(f"/messages/dead-letters/?topic={topic}")
    assert len(viewer_browser.select("[data-dead-letter]")) == 1
    assert viewer_browser.get_texts("main button") == ["Search"]
    assert viewer_browser.post("/messages/dead-letters/matching/", verb="drop").status == 403
    assert viewer_browser.open(f"/messages/dead-letters/{list_dead_letters(client)[0]['id']}/").status == 200
    assert viewer_browser.select("#payload") == []


@pytest.fixture
def search_results(browser, client, topic):
    """A page with three dead letters on `topic`. A fourth is on another topic."""
    for name in (topic, topic, topic, f"{topic}.other"):
        publish_message(client, name).assert_ok()
    return browser.open(f"/messages/dead-letters/?topic={topic}")


def test_replay_without_subscription_keeps_dead_letters(search_results, client):
    search_results.click_button("Replay all 3")
    assert search_results.get_text(".notice.critical").startswith("3 dead letters were not replayed")
    assert len(list_dead_letters(client)) == 4


def test_drop_selected_drops_only_selected_row(search_results):
    selected_id, *other_ids = search_results.get_attributes("data-dead-letter")
    search_results.fill(id=selected_id).click_button("Drop selected")
    assert search_results.get_attributes("data-dead-letter") == other_ids


def test_drop_all_excludes_dead_letter_that_arrived_after_search(search_results, client, topic):
    search_results.click_link("Drop all 3…")
    publish_message(client, topic).assert_ok()
    assert search_results.click_button("Drop dead letters").get_text(".notice") == "Dropped 3 dead letters."
    assert [dead_letter["topic"] for dead_letter in list_dead_letters(client)] == [f"{topic}.other", topic]


@pytest.fixture
def request_row(browser, client, topic):
    """The selector of a timed-out request that got a late reply."""
    SubscriptionClient(client, topic)
    assert client.post("/api/requests", id=topic, topic=topic, payload=1, timeout_ms=50).problem == (504, "timeout")
    publish_message(client, f"{topic}.reply", MARKUP, reply_to=topic).assert_ok()
    (row,) = [
        row for row in browser.open("/messages/timeouts/").select("[data-request]") if topic in row.text_content()
    ]
    return f'[data-request="{row.get("data-request")}"]'


def test_timed_out_request_shows_late_reply_until_acknowledged(browser, request_row):
    assert browser.get_texts(f"{request_row} pre") == ["1", f'"{MARKUP}"']
    browser.click_button("Acknowledge", within=request_row)
    assert browser.get_text(".notice") == "Acknowledged 1 timed-out request."
    assert browser.path == "/messages/timeouts/"
    assert browser.select(request_row) == []


def test_viewer_sees_timed_out_request_without_payloads(viewer_browser, request_row, topic):
    assert topic in viewer_browser.open("/messages/timeouts/").get_text(request_row)
    assert viewer_browser.select("[data-request] pre") == []


def test_trace_nests_consumer_call_under_its_message(browser, shared_deployment, client, topic, pool):
    subscription, (capability, _) = SubscriptionClient(client, topic), pool({})
    publish_message(client, topic).assert_ok()
    message = subscription.wait_for_message()
    response = client.reach(capability, headers={"traceparent": message["traceparent"]}).assert_ok()
    subscription.send_receipts("ack", message).assert_ok()
    browser.open(f"/traces/{shared_deployment.wait_for_call_log_entry(response)['trace_id']}/")
    assert browser.get_text(".message.depth-0 .status") == "settled"
    assert capability in browser.get_text(".call.depth-1")
