"""The messaging API, as a consumer without the client library uses it."""

from tests.support.environment import make_unique_name

PULL_TIMEOUT_MS = 15_000


class SubscriptionClient:
    """Creates or updates a subscription with the API key of `api`, and consumes it."""

    def __init__(self, api, *topics, name=None, **settings):
        self.api = api
        self.name = name or make_unique_name("subscription")
        self.path = f"/api/subscriptions/{self.name}"
        api.request("PUT", self.path, {"topics": topics, **settings}).assert_ok()

    def pull_messages(self, max_count=100, wait_ms=0):
        return self.api.post(f"{self.path}/pull", max=max_count, wait_ms=wait_ms).assert_ok()["messages"]

    def wait_for_message(self):
        (message,) = self.pull_messages(1, PULL_TIMEOUT_MS)
        return message

    def send_receipts(self, action, *messages):
        """Apply `action`, which is "ack", "nack" or "extend", to `messages`, and return the response."""
        return self.api.post(f"{self.path}/{action}", receipts=[message["receipt"] for message in messages])

    def drain_payloads(self, wait_ms=0):
        """Pull and acknowledge messages until none is ready, and return their payloads."""
        payloads = []
        while messages := self.pull_messages(wait_ms=wait_ms):
            self.send_receipts("ack", *messages).assert_ok()
            payloads += [message["payload"] for message in messages]
        return payloads

    def get_backlog(self):
        return self.api.get(self.path).assert_ok()["backlog"]


def publish_message(api, topic, payload=None, **fields):
    return api.post("/api/messages", **{"id": make_unique_name("message"), "topic": topic, "payload": payload} | fields)


def list_dead_letters(api):
    return api.get("/api/dead-letters").assert_ok()["results"]
