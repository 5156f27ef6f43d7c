"""Checks that the data from `seed.py` is usable, by the same users with the same API keys."""

from tests.support.clients.contexts import ContextClient, build_message, generate_turns
from tests.support.clients.messaging import SubscriptionClient, list_dead_letters, publish_message
from tests.support.clients.page_client import PageClient
from tests.support.protocols import a2a
from tests.support.releases.seed import (
    AGENT_TOKEN,
    IDEMPOTENCY_HEADER,
    SPECIAL_CHARACTERS,
    TEXT_WITH_NUL,
    TOOL_CREDENTIAL,
    Clients,
)

CONSOLE_PATHS = (
    "/", "/findings/", "/incidents/", "/calls/", "/endpoints/echo/", "/capabilities/echo/", "/tools/order/",
    "/messages/", "/contexts/ticket/", "/admin/registry/journalentry/",
)  # fmt: skip


def create_clients(relay, notes):
    return Clients(*(relay.with_api_key(notes["keys"][name]) for name in Clients._fields))


def verify_deployment(deployment, agents, notes):
    """Start a relay process, run every check, and return the relay."""
    for variable in ("REACH_ADMIN_KEY", "REACH_ADMIN_PASSWORD"):  # the relay would recreate them if they were lost
        deployment.environment.pop(variable, None)
    relay = deployment.start_relay()
    assert "shown only once" not in relay.output
    for check in CHECKS:
        check(agents, notes, create_clients(relay, notes))
    return relay


def check_api_keys(agents, notes, clients):
    assert clients.admin.with_api_key(notes["keys"]["revoked"]).get("/api/endpoints").status == 401
    assert clients.admin.create_api_key().key_id > notes["last_key"]


def check_registry(agents, notes, clients):
    admin, provider, _ = clients
    tags = ["echo", "waiting", "unwanted"]
    registration = provider.post("/api/register", agent_id="spare", capabilities=tags, url=agents.echo.url).assert_ok()
    assert registration["pending_capabilities"] == ["waiting"]
    assert list(registration["rejected_capabilities"]) == ["unwanted"]
    assert {"drained": True, "weight": 7}.items() <= admin.get("/api/endpoints/spare").json().items()
    assert admin.get("/api/endpoints/broken")["breaker"] != "closed"
    assert provider.reach("echo").status == 403


def check_calls(agents, notes, clients):
    admin, _, user = clients
    assert admin.get("/api/statistics?by=capability&minutes=1440")["echo"] == notes["statistics"]
    call_count = len(agents.echo.calls)
    assert user.reach("echo", {"text": TEXT_WITH_NUL}, IDEMPOTENCY_HEADER).json() == notes["answer"]
    assert user.reach("echo", [], schema_version="1").problem == (422, "invalid_payload")
    assert len(agents.echo.calls) == call_count
    response = user.reach("repeat", {}, session="kept", require={"note": SPECIAL_CHARACTERS}).assert_ok()
    assert response["agent_id"] == "echo"
    assert agents.echo.calls[-1].headers["Authorization"] == f"Bearer {AGENT_TOKEN}"


def check_tools(agents, notes, clients):
    clients.user.call_tool("order", {"zebra": "one", "ant": 2}).assert_ok()
    assert agents.echo.calls[-1].headers["Authorization"] == f"Bearer {TOOL_CREDENTIAL}"
    assert list(clients.admin.get("/api/tools/order")["definition"]["input_schema"]) == ["zebra", "ant"]


def check_ordered_messages(agents, notes, clients):
    def publish_order(number):
        return publish_message(
            clients.user, "order.changed", number, id=f"order-{number}", key="order", sequence=number
        )

    orders = SubscriptionClient(clients.user, "order.*", name="orders", lease_seconds=3600)
    assert publish_order(1)["duplicate"]  # acknowledged
    assert publish_order(5)["duplicate"]  # queued
    publish_order(6).assert_ok()
    assert orders.get_backlog() == 5
    assert orders.pull_messages() == []  # message 2 is still leased
    orders.send_receipts("ack", {"receipt": notes["receipt"]}).assert_ok()
    assert orders.drain_payloads() == [3, 4, 5, 6]


def check_dead_letters(agents, notes, clients):
    admin, _, user = clients
    publish_message(user, "nobody.listens", "new", id="new").assert_ok()
    failed, unrouted, new = list_dead_letters(user)
    assert failed["reason"] == "max_attempts"
    assert unrouted["reason"] == "no_subscriber"
    assert new["id"] > notes["last_letter"] > unrouted["id"]
    admin.post(f"/api/dead-letters/{failed['id']}/replay").assert_ok()
    assert SubscriptionClient(user, "refund.*", name="refunds", max_attempts=1).drain_payloads() == [TEXT_WITH_NUL]


def check_contexts(agents, notes, clients):
    context = ContextClient(clients.user, "ticket")
    context.append_messages(
        build_message("system", TEXT_WITH_NUL), *generate_turns(40), headers=IDEMPOTENCY_HEADER
    ).assert_ok()
    assert context.get_history() == notes["history"]
    context.append_messages(build_message("assistant", "You are welcome")).assert_ok()
    window_text = " ".join(str(message["content"]) for message in context.get_window(600).assert_ok()["messages"])
    for expected_text in ("order: A-2", "They spoke of an order.", "You are welcome"):
        assert expected_text in window_text
    assert ContextClient(clients.provider, "ticket").get_window(600).status == 404
    assert clients.provider.get(f"{context.path}?owner=user").status == 403


def check_protocols(agents, notes, clients):
    admin, _, user = clients
    task = agents.planner.tasks[notes["task"]["id"]] = notes["task"]
    assert a2a.get_task(user, "plan", task["id"])["result"] == task
    assert a2a.create_task(user, "plan", contextId=task["contextId"])["contextId"] == task["contextId"]
    assert user.call_tool("add_up", {"a": 1, "b": 2}).assert_ok()["result"]["total"] == 3
    assert [request["name"] for request in admin.get("/api/tool-requests")["results"]] == ["add_again"]


def check_console(agents, notes, clients):
    old_session = PageClient(clients.admin, notes["session"])
    assert {path: old_session.get(path).status for path in CONSOLE_PATHS} == dict.fromkeys(CONSOLE_PATHS, 200)
    assert "unanswered" in old_session.get("/messages/timeouts/").text
    operator = PageClient(clients.admin).log_in("operator")
    assert operator.submit_form("/endpoints/echo/drain/").status == 302
    assert clients.admin.get("/api/endpoints/echo")["drained"]


CHECKS = (
    check_api_keys,
    check_registry,
    check_calls,
    check_tools,
    check_ordered_messages,
    check_dead_letters,
    check_contexts,
    check_protocols,
    check_console,  # last, because it drains an endpoint
)
