"""The `agent-reach` command, run in the test's process."""

import io
import json
import signal
import sys
from datetime import timedelta

import pytest
from django.utils import timezone

from agent_reach.cli.main import main
from agent_reach.cli.smoke import fixtures as smoke_fixtures
from registry.models import Endpoint
from tests.support.client_library.cli_results import CommandResult, list_smoke_resources
from tests.support.clients.api_client import ApiClient
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.stub_agent import respond_from_payload

UNSAFE_TEXT = "[bold]x[/nothing] \x1b[2J\x9b31m\x07\u202e"


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """A function that runs the command with the URL and API key of `api`, and checks its exit code."""

    def run_cli(api, *arguments, exit_code=0, stdin=b""):
        monkeypatch.setenv("AGENT_REACH_URL", api.url)
        monkeypatch.setenv("AGENT_REACH_KEY", api.api_key)
        monkeypatch.setattr(sys, "argv", ["agent-reach", *arguments])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return CommandResult(main(), *capsys.readouterr()).assert_exit_code(exit_code)

    sigterm_handler = signal.getsignal(signal.SIGTERM)
    yield run_cli
    signal.signal(signal.SIGTERM, sigterm_handler)  # `smoke` replaces it


@pytest.fixture
def unreachable_relay():
    return ApiClient(f"http://127.0.0.1:{reserve_port()}", "key")


@pytest.fixture
def isolated_relay(deployment, monkeypatch):
    """A relay that may not connect to loopback addresses."""
    monkeypatch.setattr(smoke_fixtures, "PROPAGATION_SECONDS", 0)
    return deployment.start_relay(config='deny_networks: [127.0.0.0/8, "::1/128"]')


def test_payload_is_sent_unchanged_from_an_argument_a_file_or_stdin(run_cli, caller, pool, tmp_path):
    capability, agent = pool({})
    text = '{"n":123456789012345678901234567890,\r\n"text":"世界 🙂"}'
    (tmp_path / "payload.json").write_bytes(text.encode("utf-8-sig"))
    from_argument = run_cli(caller, "call", capability, text)
    from_file = run_cli(caller, "--json", "call", capability, f"@{tmp_path}/payload.json")
    from_stdin = run_cli(caller, "call", capability, "--json", "--timeout-ms", "9000", "-", stdin=text.encode("utf-16"))
    assert from_argument.json() == from_file.json()["result"] == from_stdin.json()["result"] == json.loads(text)
    assert "世界 🙂" in from_argument.stdout
    assert [call.body.decode() for call in agent.calls] == [text.replace("\r\n", "")] * 3


def test_call_options_are_sent_to_the_relay(run_cli, admin, caller, capability, new_agent, unreachable_relay):
    other_agent, required_agent = new_agent(), new_agent()
    for agent, rack in (other_agent, 1), (required_agent, 2):
        admin.register(agent, capability, metadata={"dc": "a", "rack": rack}, schema_versions=["2"])
    options = "--timeout-ms 9000 --schema-version 2 --idempotent --idempotency-key once --session s --channel http"
    options += f" --strategy fastest --priority high --require rack=2 --prefer dc=a --url {admin.url}"
    for _ in range(2):
        assert run_cli(caller.with_relay(unreachable_relay), "call", capability, *options.split()).json() == {}
    assert other_agent.calls == []
    (call,) = required_agent.calls
    assert call.headers["Reach-Schema-Version"] == "2"
    assert int(call.headers["Reach-Timeout-Ms"]) <= 9000


def test_stream_prints_one_event_per_line(run_cli, caller, pool):
    events = [{"a": 1}, UNSAFE_TEXT]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    capability, _ = pool({"body": body, "headers": {"Content-Type": "text/event-stream"}})
    lines = run_cli(caller, "call", capability, "--stream", "--json").stdout.splitlines()
    assert list(map(json.loads, lines)) == [{"event": event} for event in events]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "code"),
    [
        (["call"], 2, "usage"),
        (["call", "undefined"], 4, "unknown_capability"),
        (["status", "undefined"], 4, "not_found"),
    ],
)
def test_invalid_arguments_have_an_exit_code_and_a_json_error(run_cli, caller, arguments, exit_code, code):
    assert run_cli(caller, *arguments, "--json", exit_code=exit_code).json()["error"]["code"] == code


@pytest.mark.parametrize(
    ("arguments", "exit_code", "code"),
    [
        (['{"status": 422}'], 5, "rejected"),
        (['{"status": 500}'], 6, "upstream_error"),
        (['{"sleep": 60}', "--timeout-ms", "200"], 7, "timeout"),
    ],
)
def test_failed_call_has_an_exit_code_and_a_json_error(run_cli, caller, pool, arguments, exit_code, code):
    capability, _ = pool({"handler": respond_from_payload})
    result = run_cli(caller, "call", capability, *arguments, "--json", exit_code=exit_code)
    assert result.json()["error"]["code"] == code


def test_missing_grant_exits_with_3(run_cli, unauthorized_client, capability):
    result = run_cli(unauthorized_client, "call", capability, "--json", exit_code=3)
    assert result.json()["error"]["code"] == "forbidden"


@pytest.mark.parametrize(("api_key", "cause"), [("", "not set"), ("two words", "ASCII")])
def test_missing_or_malformed_api_key_exits_with_3(run_cli, unreachable_relay, api_key, cause):
    error = run_cli(unreachable_relay.with_api_key(api_key), "status", "--json", exit_code=3).json()["error"]
    assert error["code"] == "unauthenticated"
    assert cause in error["detail"]


def test_unreachable_relay_exits_with_8(run_cli, unreachable_relay):
    assert run_cli(unreachable_relay, "smoke", "--json", exit_code=8).json()["error"]["code"] == "unavailable"


@pytest.mark.parametrize(
    ("payload", "expected_text"),
    [('{\n"a": }', "line 2 column 6"), ("@missing.json", "missing.json: No such file")],
)
def test_unreadable_payload_error_gives_its_location(run_cli, unreachable_relay, payload, expected_text):
    result = run_cli(unreachable_relay, "call", "any", payload, exit_code=2)
    assert expected_text in result.stderr
    assert result.stdout == ""


def test_control_characters_from_an_agent_are_escaped(run_cli, caller, pool):
    capability, _ = pool({"status": 400, "body": f"{UNSAFE_TEXT}\nmore".encode()})
    assert r"[bold]x[/nothing] \u001b[2J" in run_cli(caller, "call", capability, exit_code=5).stderr


def test_status_lists_every_page_with_unhealthy_and_stale_endpoints_first(run_cli, deployment, new_agent):
    admin = deployment.start_relay()
    owner, capability = admin.create_api_key(provides=["*"]), admin.create_capability()
    stale_agent, failing_agent = new_agent(), new_agent(status=500)
    owner.register(stale_agent, capability)
    long_ago = timezone.now() - timedelta(hours=1)
    Endpoint.objects.update(
        health="healthy", health_check_url=stale_agent.health_url, checked_at=long_ago, registered_at=long_ago
    )
    failing_capability = admin.create_capability(policy={"circuit_breaker": {"open_state_seconds": 600}})
    owner.register(failing_agent, failing_capability, weight=7)
    wait_until(lambda: admin.reach(failing_capability) and admin.get_endpoint(failing_agent)["breaker"] == "open")
    for index in range(100):
        owner.post("/api/register", agent_id=f"a-{index}", capabilities=[capability], url=stale_agent.url).assert_ok()

    assert run_cli(owner, "status", exit_code=9).split_rows()[1:3] == [
        [failing_agent.id, failing_capability, "unknown", "http", "open", "7", "no", "0"],
        [stale_agent.id, capability, "stale", "http", "closed", "1", "no", "0"],
    ]
    report = run_cli(owner, "status", "--json", exit_code=9).json()
    assert len(report["endpoints"]) == 102
    assert report["endpoints"][1]["health"] == "stale"
    assert report["unhealthy"] == [failing_agent.id, stale_agent.id]
    assert report["pending"] is None
    assert [row[0] for row in run_cli(owner, "status", "a-7").split_rows()] == ["Endpoint", "a-7"]


def test_pending_capability_is_listed_and_approved_for_one_api_key(run_cli, deployment, new_agent):
    admin, capability = deployment.start_relay(), make_unique_name("capability")
    approved_owner, other_owner = admin.create_api_key(provides=["*"]), admin.create_api_key()
    approved_agent, other_agent = new_agent(), new_agent()
    approved_owner.register(approved_agent, capability)
    other_owner.register(other_agent, capability)
    assert [capability, approved_owner.name] in run_cli(admin, "status").split_rows()
    assert "--for" in run_cli(admin, "approve", capability, exit_code=5).stderr

    options = "--for", approved_owner.name, "--idempotent", "--description", "Finds", "--json"
    approved = run_cli(admin, "approve", capability, *options).json()
    assert {"name": capability, "idempotent": True, "description": "Finds"}.items() <= approved.items()
    assert admin.get_endpoint(approved_agent)["capabilities"] == [capability]
    assert admin.get_endpoint(other_agent)["capabilities"] == []


def test_drained_endpoint_gets_no_calls_until_resumed(run_cli, admin, pool):
    capability, agent = pool({})
    assert f"Drained {agent.id}" in run_cli(admin, "drain", agent.id).stdout
    assert admin.reach(capability).problem == (503, "no_endpoint")
    assert run_cli(admin, "drain", agent.id, "--resume", "--json").json() == {"agent_id": agent.id, "drained": False}
    admin.reach(capability).assert_ok()


def test_smoke_requires_an_admin_api_key(run_cli, admin):
    member = admin.create_api_key(provides=["*"], reaches=["*"])
    assert "admin API key" in run_cli(member, "smoke", exit_code=3).stderr
    assert list_smoke_resources(admin) == []


def test_smoke_suggests_advertise_host_when_its_address_is_denied(run_cli, isolated_relay):
    assert "--advertise-host" in run_cli(isolated_relay, "smoke", exit_code=5).stderr
    assert list_smoke_resources(isolated_relay) == []


def test_smoke_suggests_advertise_host_when_the_relay_cannot_connect(run_cli, isolated_relay):
    error = run_cli(isolated_relay, "smoke", "--advertise-host", "localhost", "--json", exit_code=4).json()["error"]
    assert error["check"] == "call"
    assert error["passed"] == []
    assert "--advertise-host" in error["detail"]
    assert list_smoke_resources(isolated_relay) == []
