"""Uses a relay through its API and its pages until every table has rows. `verify.py` checks this data."""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from tests.support.clients.api_client import ApiClient
from tests.support.clients.contexts import (
    ContextClient,
    build_message,
    build_tool_call,
    build_tool_result,
    generate_turns,
)
from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.clients.page_client import PageClient
from tests.support.environment import ADMIN_PASSWORD
from tests.support.polling import wait_until
from tests.support.protocols import a2a, mcp
from tests.support.stubs.stub_agent import StubAgent, respond_from_payload

# The dumps contain these values, so they cannot change.
SPECIAL_CHARACTERS = 'tab\t line\n return\r back\\slash \\N "quoted" it\'s é 漢 🙂'
TEXT_WITH_NUL = f"{SPECIAL_CHARACTERS} \0"
AGENT_TOKEN, TOOL_CREDENTIAL = "the-token-of-an-agent", "the-credential-of-a-tool"
IDEMPOTENCY_HEADER = {"Idempotency-Key": "once"}

CONFIG_TEMPLATE = """
log_sample_rate: 1
daily_brief_at: "{hour:02}:00"
context: {{summarizer: summarize}}
capabilities: [{{name: summarize}}]
"""
RUN_PERIODIC_TASKS = """
from reach_project.celery import TASK_INTERVAL_SECONDS, app
app.loader.import_default_modules()
for task_name in TASK_INTERVAL_SECONDS:
    app.tasks[task_name].run()
"""


class Clients(NamedTuple):
    admin: ApiClient
    provider: ApiClient
    user: ApiClient


class FixtureAgents:
    """The agents of the seeded data. In a dump, each one's address is replaced by its placeholder in `addresses`."""

    def __init__(self):
        from tests.support.protocols.mcp_sdk import SdkMcpServer  # slow to import

        self.echo = StubAgent("echo", handler=respond_from_payload).start()
        self.summarizer = StubAgent("summarizer", body=b'"They spoke of an order."').start()
        self.planner = a2a.StubA2aAgent()
        self.adder = SdkMcpServer("add", "add_again", reported_name="sums")
        self.adder.id = "adder"
        self._servers = {
            "echo": self.echo,
            "summarizer": self.summarizer,
            "planner": self.planner.server,
            "adder": self.adder,
        }
        self.addresses = {f"{name}.invalid": f"127.0.0.1:{server.port}" for name, server in self._servers.items()}

    def close(self):
        for server in self._servers.values():
            server.stop()


def run_periodic_tasks(deployment):
    result = deployment.run_manage("shell", "--command", RUN_PERIODIC_TASKS)
    assert result.stderr == ""
    assert result.returncode == 0


def seed_deployment(deployment, agents):
    """Start a relay and fill its database. Return the running relay and the notes: API keys, ids and responses."""
    deployment.environment["REACH_ALERT_URLS"] = agents.summarizer.url.replace("http://", "json://")
    admin = deployment.start_relay(config=CONFIG_TEMPLATE.format(hour=datetime.now(UTC).hour))
    grants = {grant: ["*"] for grant in ("reaches", "tools", "subscribes", "produces")}
    user = admin.create_api_key("user", **grants)
    provider, revoked = admin.create_api_key("provider"), admin.create_api_key("revoked")
    admin.delete(f"/api/keys/{revoked.key_id}").assert_ok()
    notes = {"keys": {client.name: client.api_key for client in (admin, user, provider, revoked)}}
    notes["last_key"] = revoked.key_id
    for seed in (
        _seed_registry,
        _seed_calls,
        _seed_tools,
        _seed_messages,
        _seed_contexts,
        _seed_protocols,
        _seed_users,
    ):
        notes |= seed(agents, Clients(admin, provider, user)) or {}
    wait_until(lambda: "plan" in admin.get("/api/statistics?by=capability").json())  # the last call has been flushed
    run_periodic_tasks(deployment)
    del deployment.environment["REACH_ALERT_URLS"]
    return admin, notes | {"statistics": admin.get("/api/statistics?by=capability&minutes=1440")["echo"]}


def _seed_registry(agents, clients):
    admin = clients.admin
    registration = {
        "capabilities": ["echo", "waiting", "unwanted"],
        "url": agents.echo.url,
        "auth_token": AGENT_TOKEN,
        "metadata": {"note": SPECIAL_CHARACTERS},
        "schema_versions": ["1"],
    }
    for agent_id in ("echo", "spare"):
        clients.provider.post("/api/register", agent_id=agent_id, **registration).assert_ok()
    admin.post("/api/capabilities/echo/approve", description=SPECIAL_CHARACTERS).assert_ok()
    admin.post("/api/capabilities/unwanted/reject", reason="Not here.").assert_ok()
    admin.post("/api/capabilities/echo/schemas", version="1", input_schema={"type": "object"}).assert_ok()
    admin.create_capability(name="echo", aliases=["repeat"], policy={"max_attempts": 2})
    admin.patch("/api/endpoints/spare", drained=True, weight=7).assert_ok()
    admin.register(agents.summarizer, "summarize")


def _seed_calls(agents, clients):
    admin, _, user = clients
    user.reach("echo", {}, session="kept").assert_ok()
    stored_response = user.reach("echo", {"text": TEXT_WITH_NUL}, IDEMPOTENCY_HEADER).assert_ok()
    assert user.reach("echo", {"status": 500}).status == 502
    policy = {"circuit_breaker": {"consecutive_failures": 1, "open_state_seconds": 3600}}
    admin.create_capability(name="fragile", policy=policy)
    admin.post("/api/register", agent_id="broken", capabilities=["fragile"], url=agents.echo.url).assert_ok()
    assert user.reach("fragile", {"status": 500}).status == 502
    wait_until(lambda: admin.get("/api/endpoints/broken")["breaker"] == "open")
    return {"answer": stored_response.json()}


def _seed_tools(agents, clients):
    clients.admin.request("PUT", "/api/credentials/shop", {"type": "bearer", "secret": TOOL_CREDENTIAL}).assert_ok()
    definition = {"input_schema": {"zebra": "string", "ant": "integer"}, "description": "Orders animals."}
    clients.admin.create_tool(name="order", endpoint=agents.echo.url, auth="shop", **definition)


def _seed_messages(agents, clients):
    admin, _, user = clients
    refunds = SubscriptionClient(user, "refund.*", name="refunds", max_attempts=1)
    publish_message(user, "refund.asked", TEXT_WITH_NUL).assert_ok()
    refunds.send_receipts("nack", refunds.wait_for_message()).assert_ok()
    publish_message(user, "nobody.listens", "unheard").assert_ok()
    publish_message(user, "nobody.listens", "dropped").assert_ok()
    last_dead_letter_id = user.get("/api/dead-letters")["results"][-1]["id"]
    admin.delete(f"/api/dead-letters/{last_dead_letter_id}").assert_ok()

    orders = SubscriptionClient(user, "order.*", name="orders", lease_seconds=3600)
    for number in (1, 2, 4, 5, 3):
        publish_message(user, "order.changed", number, id=f"order-{number}", key="order", sequence=number).assert_ok()
    orders.send_receipts("ack", orders.wait_for_message()).assert_ok()
    SubscriptionClient(user, "stock.*", name="stock")
    unanswered = user.post("/api/requests", id="unanswered", topic="stock.check", payload="any?", timeout_ms=300)
    assert unanswered.status == 504
    return {"receipt": orders.wait_for_message()["receipt"], "last_letter": last_dead_letter_id}


def _seed_contexts(agents, clients):
    context = ContextClient(clients.user, "ticket")
    context.append_messages(
        build_message("system", TEXT_WITH_NUL), *generate_turns(40), headers=IDEMPOTENCY_HEADER
    ).assert_ok()
    tool_exchange = build_tool_call("call-1"), build_tool_result("call-1", "shipped")
    context.append_messages(*tool_exchange, build_message("user", "Thanks")).assert_ok()
    for value in ("A-1", "A-2"):
        context.put("state/order", value=value).assert_ok()

    def is_summarized():
        window = context.get_window(600, wait_ms=5000)
        return window["summarized"] and window["summarizer"] == "idle"

    wait_until(is_summarized)
    return {"history": context.get_history()}


def _seed_protocols(agents, clients):
    admin, provider, user = clients
    admin.create_capability(name="plan")
    registration = {"agent_id": "planner", "capabilities": ["plan"], "protocol": "a2a", "url": agents.planner.url}
    admin.post("/api/register", **registration).assert_ok()
    wait_until(lambda: admin.get("/api/endpoints/planner")["health"] == "healthy")
    task = a2a.create_task(user, "plan")
    mcp.register_server(provider, agents.adder).assert_ok()
    admin.post("/api/tools/add/approve", name="add_up").assert_ok()
    return {"task": task}


def _seed_users(agents, clients):
    pages = PageClient(clients.admin)
    assert pages.submit_form("/login/", username="nobody", password="a wrong password").status == 200
    pages.log_in().get("/").assert_ok()
    passwords = {"password1": ADMIN_PASSWORD, "password2": ADMIN_PASSWORD, "usable_password": "true"}
    user_path = pages.submit_form("/admin/auth/user/add/", username="operator", **passwords).headers["Location"]
    group_id = re.search(r'<option value="(\d+)">Operators', pages.get(user_path).text)[1]
    date_joined = {"date_joined_0": datetime.now(UTC).date(), "date_joined_1": "00:00"}
    response = pages.submit_form(user_path, username="operator", is_active="on", groups=group_id, **date_joined)
    assert response.status == 302
    return {"session": pages.session_id}
