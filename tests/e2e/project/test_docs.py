"""Runs the examples in the manual."""

import json
import re
import shlex
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest
import yaml

from agent_reach import Context, InvalidRequest
from tests.support.clients.contexts import generate_turns
from tests.support.docs import read_code_blocks
from tests.support.environment import BIN_DIRECTORY, REPOSITORY_ROOT, make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import is_listening, reserve_port
from tests.support.protocols.a2a import StubA2aAgent
from tests.support.stubs.stub_agent import StubAgent

STREAMING_OPTIONS = {"headers": {"Content-Type": "text/event-stream"}, "body": b'data: "Once"\n\ndata: "upon"\n\n'}


def adapt_example(example, replacements):
    """Apply `replacements`, and assert that only the test's own addresses remain."""
    for documented, local in replacements.items():
        assert documented in example
        example = example.replace(documented, local)
    assert set(re.findall(r"://([^\s/,\"]+)", example)) <= set(re.findall(r"127.0.0.1:\d+", str(replacements.values())))
    return example


def build_relay_config(orders, *extra_examples):
    """Merge the relay.yaml examples that the relay starts with and `extra_examples` into one file."""
    tools, merged = read_code_blocks("docs/tools.md", "yaml")[0].replace(":8081", f":{orders.port}"), {}
    for example in (tools, read_code_blocks("docs/context.md", "yaml")[0], *extra_examples):
        for key, value in yaml.safe_load(example).items():
            if isinstance(value, list):
                existing_entries = {entry["name"]: entry for entry in merged.get(key, ())}
                value = [existing_entries.pop(entry["name"], {}) | entry for entry in value] + list(
                    existing_entries.values()
                )
            merged[key] = value
    return json.dumps(merged)


class Terminal:
    """A reader's shell, with the relay's address in place of the default one."""

    def __init__(self, relay, environment, directory):
        self.url, self.directory, self.processes = relay.url, directory, []
        self.environment = environment | {"AGENT_REACH_URL": relay.url, "AGENT_REACH_KEY": relay.api_key}
        self.environment |= {"PATH": f"{BIN_DIRECTORY}:{self.environment['PATH']}", "PYTHONUNBUFFERED": "1"}

    def run_shell(self, lines, **variables):
        script = lines.replace("http://127.0.0.1:9000", self.url)
        environment = self.environment | variables
        return subprocess.check_output(
            ["sh", "-ec", script], env=environment, cwd=self.directory, text=True, timeout=120
        )

    def start_python(self, script, **variables):
        return self._start_process([sys.executable, "-c", script.replace("http://127.0.0.1:9000", self.url)], variables)

    def start_command(self, line, **variables):
        return self._start_process(["sh", "-c", f"exec env {line}"], variables)

    def _start_process(self, command, variables):
        environment = self.environment | variables
        self.processes.append(subprocess.Popen(command, env=environment, cwd=self.directory, stdout=PIPE, text=True))
        return self.processes[-1]

    def run_python(self, script, **variables):
        process = self.start_python(script, **variables)
        output, _ = process.communicate(timeout=120)
        assert process.returncode == 0
        return output


@pytest.fixture(scope="module")
def orders():
    service = StubAgent(
        "orders", route_pattern="/v1/{rest:.*}", body=b'{"order_id": "o-1", "total_amount": 9.5, "cost": 4}'
    )
    yield service.start()
    service.stop()


@pytest.fixture(scope="module")
def relay(module_deployment, orders):
    """Not the shared relay: the examples use fixed names, and the tools page needs an environment variable."""
    module_deployment.environment["ORDERS_TOKEN"] = "the orders token"
    (module_deployment.directory / "relay.yaml").write_text(build_relay_config(orders))
    command, *arguments = shlex.split(read_code_blocks("docs/configuration.md", "sh")[0].splitlines()[0], comments=True)
    assert command == "agent-reach-relay"
    return module_deployment.start_relay(*arguments)


@pytest.fixture
def terminal(relay, module_deployment, tmp_path):
    terminal = Terminal(relay, module_deployment.environment, tmp_path)
    yield terminal
    for process in terminal.processes:
        process.kill()
        process.communicate()


@pytest.fixture
def provider(relay, new_agent):
    """A function that starts the only agent of a capability that several examples use."""
    agents = []

    def start_provider(capability, **options):
        agents.append(new_agent(**options))
        relay.post("/api/capabilities", name=capability).assert_ok()
        relay.register(agents[-1], capability)
        return agents[-1]

    yield start_provider
    for agent in agents:
        relay.delete(f"/api/endpoints/{agent.id}").assert_ok()


def test_readme_and_operating_examples(relay, terminal, new_agent):
    agent, curl = read_code_blocks("README.md", "python")[0], read_code_blocks("README.md", "sh")[1]
    first = terminal.start_python(agent)
    wait_until(lambda: relay.post("/api/capabilities/shout/approve").status == 200, 60)
    assert terminal.run_shell(curl).startswith('{"result":"HELLO","agent_id":"shouter-1"')

    api, keys, drain, canary, upgrade, rotate, revoke = read_code_blocks("docs/operating.md", "sh")
    shouter, website = (json.loads(terminal.run_shell(api + line)) for line in keys.splitlines())
    terminal.start_python(agent.replace("shouter-1", "shouter-2"), AGENT_REACH_KEY=shouter["key"])
    wait_until(lambda: relay.get("/api/endpoints/shouter-2").status == 200, 60)
    first.terminate()
    first.wait(60)
    assert '"agent_id":"shouter-2"' in terminal.run_shell(curl, AGENT_REACH_KEY=website["key"])

    for line, status in zip(drain.splitlines(), (503, 200), strict=True):
        terminal.run_shell(line)
        assert relay.reach("shout", {"text": "hello"}).status == status
    assert '"weight":99' in terminal.run_shell(api + canary)

    terminal.run_shell(api + upgrade)
    old_key = relay.with_api_key(shouter["key"])
    old_key.register(new := new_agent(), "shout", schema_versions=["1", "2"])
    assert relay.reach("shout", {"lines": []}, schema_version="2")["agent_id"] == new.id
    assert relay.reach("shout", {"lines": []}).problem == (422, "invalid_payload")

    terminal.run_shell(api + rotate + revoke, OLD_ID=str(shouter["id"]))
    assert old_key.get("/api/endpoints").status == 401
    relay.reach("shout", {"text": "as ever"}).assert_ok()


def test_tool_example_sends_its_credential_and_filters_the_result(relay, terminal, orders):
    script = read_code_blocks("docs/tools.md", "python")[0] + "print(tools[0]['function']['name'], result)"
    output = terminal.run_python(script, AGENT_REACH_KEY=relay.create_api_key("order_agent").api_key)
    assert output == "order_create {'order_id': 'o-1', 'total_amount': 9.5}\n"
    (call,) = orders.calls
    assert call.request_line == "POST /v1/users/u-1/orders"
    assert call.headers["Authorization"] == "Bearer the orders token"
    assert json.loads(call.body) == {"product_id": "p-7", "quantity": 3}


def test_messaging_example_prints_its_documented_output(relay, terminal):
    (script,), (output,) = read_code_blocks("docs/messages.md", "python"), read_code_blocks("docs/messages.md", "text")
    process = terminal.start_python(script)
    assert [process.stdout.readline() for _ in output.splitlines()] == output.splitlines(keepends=True)
    assert relay.get("/api/dead-letters")["count"] == 0


def test_mcp_example_registers_and_calls_a_server(terminal):
    client, server = read_code_blocks("docs/mcp.md", "python")
    port = reserve_port()
    terminal.start_python(server.replace("8000", str(port)))
    wait_until(lambda: is_listening(port), 60)
    assert '"pending_capabilities":[]' in terminal.run_shell(
        read_code_blocks("docs/mcp.md", "sh")[0].replace("8000", str(port))
    )
    assert terminal.run_python(client).endswith("\n{'result': 3}\n")


def test_client_example_fails_over_from_an_unreachable_relay(relay, provider, monkeypatch, capsys):
    summarizer, _ = provider("summarize", body=b'{"summary": "Short"}'), provider("write", **STREAMING_OPTIONS)
    monkeypatch.setenv("AGENT_REACH_URL", relay.url)
    monkeypatch.setenv("AGENT_REACH_KEY", relay.api_key)
    relays = {"http://relay-1:9000": f"http://127.0.0.1:{reserve_port()}", "http://relay-2:9000": relay.url}
    timeouts = {"=3000": "=30_000", "=10_000": "=60_000"}
    exec(adapt_example(read_code_blocks("docs/client.md", "python")[0], relays | timeouts), names := {})
    assert names["result"] == {"summary": "Short"}
    assert capsys.readouterr().out == "Once\nupon\n"
    assert [json.loads(call.body) for call in summarizer.calls] == [{"text": "…"}] * 3
    own_timeout_ms, _, default_timeout_ms = (int(call.headers["Reach-Timeout-Ms"]) for call in summarizer.calls)
    assert own_timeout_ms <= 30_000
    assert default_timeout_ms <= 60_000


def test_provider_example_serves_until_sigint(relay, terminal, new_agent):
    retriever, key = new_agent(), relay.create_api_key(provides=["summarize", "retrieval"])
    for name in ("summarize", "retrieval"):
        relay.post("/api/capabilities", name=name).assert_ok()
    script = adapt_example(
        read_code_blocks("docs/client.md", "python")[1], {"http://127.0.0.1:8080/healthz": retriever.health_url}
    )
    # A test run that was started in the background ignores SIGINT, and its children inherit that.
    restore_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    process = terminal.start_python(restore_sigint + script, AGENT_REACH_KEY=key.api_key)
    wait_until(lambda: key.get("/api/endpoints")["count"] == 2, 60)
    wait_until(lambda: relay.reach("retrieval").status == relay.reach("summarize", {"text": ""}).status == 200)
    summary = relay.reach("summarize", {"text": "It works. There is more."})
    assert summary["result"] == {"summary": "It works"}
    assert summary["agent_id"].split("@")[0] == "summarize"
    assert relay.reach("retrieval")["agent_id"] == "retriever-1"
    assert retriever.calls
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert [relay.reach(name).problem for name in ("summarize", "retrieval")] == [(503, "no_endpoint")] * 2


def test_cli_example_reads_payloads_from_an_argument_a_file_and_stdin(terminal, provider, tmp_path):
    _, explainer = provider("summarize"), provider("explain", **STREAMING_OPTIONS)
    (tmp_path / "payload.json").write_text('{"text": "filed"}')
    output = terminal.run_shell(adapt_example(read_code_blocks("docs/cli.md", "sh")[0], {"-ms 3000": "-ms 30000"}))
    assert output == '{\n  "text": "…"\n}\n{\n  "text": "filed"\n}\n"Once"\n"upon"\n'
    assert [json.loads(call.body) for call in explainer.calls] == [{"text": "filed"}]


def test_import_example_dry_run_and_reimport_change_nothing(relay, terminal, orders, tmp_path):
    document = "openapi: 3.1.0\npaths: {/orders: {get: {operationId: order_list}}}"
    (tmp_path / "orders.openapi.yaml").write_text(document)
    output = terminal.run_shell(
        adapt_example(read_code_blocks("docs/importing.md", "sh")[0], {"127.0.0.1:8081": f"127.0.0.1:{orders.port}"})
    )
    exported = (tmp_path / "tools.yaml").read_text()
    names = [tool["name"] for tool in yaml.safe_load(exported)["tools"]]
    assert output.splitlines() == [
        "created order_list",
        "1 created, 0 changed, 0 unchanged, 0 skipped. This was a dry run.",
        f"0 created, 0 changed, {len(names)} unchanged, 0 skipped.",
    ]
    assert "order_create" in names
    assert "order_list" not in names
    assert exported == relay.get("/api/tools/export")["yaml"]


def test_brief_example_prints_and_sends_to_each_alert_url(terminal, new_agent):
    hooks = new_agent(path="/hook"), new_agent(path="/hook")
    documented = "slack://TOKEN_A/TOKEN_B/TOKEN_C", "json://127.0.0.1:8000/hook"
    local = (hook.url.replace("http://", "json://") for hook in hooks)
    output = terminal.run_shell(
        adapt_example(read_code_blocks("docs/monitoring.md", "sh")[0], dict(zip(documented, local, strict=True)))
    )
    for hook in hooks:
        (sent,) = (json.loads(call.body) for call in hook.calls)
        assert f"{sent['title']} {sent['message']}".replace("\N{ZERO WIDTH SPACE}", "").split() == output.split()


def test_configuration_examples_update_a_running_relay(relay, terminal, orders):
    def get_aliases():
        return relay.get("/api/capabilities/retrieval").json().get("aliases")

    (file := terminal.directory / "relay.yaml").write_text(
        build_relay_config(orders, read_code_blocks("docs/configuration.md", "yaml")[1])
    )
    _, dry_run_command, apply = read_code_blocks("docs/configuration.md", "sh")[0].splitlines()
    diff = terminal.run_shell(dry_run_command)
    assert "keyword_search" in diff
    assert diff.endswith("Nothing was changed.\n")
    assert not get_aliases()
    assert terminal.run_shell(apply) == diff.replace("Nothing was changed.", "Applied.")
    wait_until(lambda: relay.reach("search").problem == (503, "no_endpoint"))
    assert get_aliases() == ["search"]

    file.write_text(build_relay_config(orders))
    prepare = read_code_blocks("docs/deploying.md", "sh")[-1].splitlines()[0]
    assert "shown only once" not in terminal.run_shell(prepare)
    wait_until(lambda: relay.reach("search").problem == (404, "unknown_capability"))
    assert get_aliases() == []


@pytest.mark.production
def test_documented_worker_and_beat_run_health_checks(relay, terminal, new_agent):
    _, _, worker, beat = read_code_blocks("docs/deploying.md", "sh")[-1].splitlines()
    agent, capability = new_agent(), relay.create_capability()
    relay.post(
        "/api/register", agent_id=agent.id, capabilities=[capability], health_check_url=agent.health_url
    ).assert_ok()
    terminal.start_command(worker)
    terminal.start_command(beat)
    wait_until(lambda: relay.get_endpoint(agent)["health"] == "healthy", 90)


def test_a2a_example_registers_an_agent_and_requests_its_skills(relay, terminal, request):
    planner = StubA2aAgent(skills=[{"id": "planRoute"}])
    request.addfinalizer(planner.stop)
    addresses = {"http://127.0.0.1:9000": relay.url, "http://127.0.0.1:9999": planner.url}
    registered = json.loads(terminal.run_shell(adapt_example(read_code_blocks("docs/a2a.md", "sh")[0], addresses)))
    assert registered["pending_capabilities"] == ["plan_route"]
    relay.post("/api/capabilities/plan_route/approve").assert_ok()
    response = relay.reach("plan_route", {"text": "To the coast"}).assert_ok()
    assert response["agent_id"] == "planner-1"
    assert response["result"] == {"text": planner.id}


def test_context_rules_example_drops_messages_in_order(relay):
    def get_window(budget):
        window = context.window(max_tokens=budget)
        return [message["content"] for message in window.messages], window.tokens

    context = Context(make_unique_name("context"), relay_url=relay.url, key=relay.api_key)
    context.append(  # of equal size, so that none is skipped for a smaller one
        {"role": "user", "content": "Terms", "tags": ["legal"], "kind": "small_talk"},
        {"role": "user", "content": "Mine", "tags": ["draft"]},
        {"role": "assistant", "content": "Draft", "tags": ["draft"]},
        {"role": "user", "content": "Weather", "kind": "small_talk"},
        {"role": "user", "content": "Well?"},
    )
    exec(read_code_blocks("docs/context.md", "python")[1], {"context": context})
    _, tokens = get_window(1000)
    for expected in (["Terms", "Mine", "Draft", "Well?"], ["Terms", "Mine", "Well?"], ["Terms", "Well?"]):
        contents, tokens = get_window(tokens - 1)
        assert contents == expected
    with pytest.raises(InvalidRequest) as raised:
        get_window(tokens - 1)
    assert raised.value.code == "budget_too_small"
    context.delete()


def test_summarizer_example_puts_the_summary_in_a_window(relay, terminal, new_agent, tmp_path):
    answer = {"choices": [{"message": {"role": "assistant", "content": "They agreed."}}]}
    model, key = (
        new_agent(path="/v1/chat/completions", body=json.dumps(answer).encode()),
        relay.create_api_key("summarizer"),
    )
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    line = adapt_example(read_code_blocks("docs/context.md", "sh")[0], {"127.0.0.1:8080": f"127.0.0.1:{model.port}"})
    terminal.start_command(line, AGENT_REACH_KEY=key.api_key, OPENAI_API_KEY="", no_proxy="*")
    wait_until(lambda: key.get("/api/endpoints")["count"], 60)
    context = Context(make_unique_name("context"), relay_url=relay.url, key=relay.api_key)
    context.append(*generate_turns(45))
    wait_until(lambda: context.window(max_tokens=1000).messages[0]["content"].endswith("They agreed."), 60)
    assert json.loads(model.calls[0].body)["model"] == "my-model"
