"""docker-compose.yml without a Docker engine: Compose parses it, and its services run as local processes."""

import json
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from graphlib import TopologicalSorter
from pathlib import Path

import psycopg
import pytest
import urllib3
from psycopg import sql
from ruamel.yaml import YAML
from websockets.sync.client import connect

from agent_reach.wire.policy import TimeoutConfig
from tests.support.clients.api_client import ApiClient
from tests.support.clients.page_client import PageClient
from tests.support.environment import BIN_DIRECTORY, REPOSITORY_ROOT, get_clean_environment
from tests.support.polling import wait_until
from tests.support.ports import reserve_port
from tests.support.stubs.stub_agent import RequestBarrier

DECLARED_SERVICES = YAML(typ="safe").load(REPOSITORY_ROOT / "docker-compose.yml")["services"]
SERVICES = {name: service for name, service in DECLARED_SERVICES.items() if "profiles" not in service}
RELAYS = ("relay-1", "relay-2")
STORES = ("postgres", "redis")


@pytest.fixture(scope="module")
def resolve_services():
    """A function that returns the services as Compose resolves them, with the given shell variables."""
    for command in (["docker", "compose"], ["docker-compose"]):
        # Compose 1 has no `ls`, and a Docker client without the plugin answers with its own help.
        if shutil.which(command[0]) and re.search(r"^ +ls ", run_program([*command, "--help"]).stdout, re.MULTILINE):
            break
    else:
        pytest.skip("requires Compose 2 or later: `docker compose`, or `docker-compose` on the PATH")

    def run_compose_config(*options, **variables):
        files = ["--env-file", os.devnull, "--file", REPOSITORY_ROOT / "docker-compose.yml"]
        result = run_program(
            [*command, *files, *options, "config", "--format", "json"], env=get_clean_environment() | variables
        )
        assert result.stderr == ""
        assert result.returncode == 0
        return json.loads(result.stdout)["services"]

    return run_compose_config


def run_program(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def list_published_ports(services):
    return [
        (name, port["host_ip"], port["published"])
        for name, service in services.items()
        for port in service.get("ports", ())
    ]


def test_only_the_proxy_is_published_and_on_loopback_by_default(resolve_services):
    assert list_published_ports(resolve_services()) == [("front", "127.0.0.1", "9000")]
    assert list_published_ports(resolve_services(REACH_BIND="0.0.0.0", REACH_PORT="8000")) == [
        ("front", "0.0.0.0", "8000")
    ]


def test_relays_and_worker_reach_agents_and_the_proxy_cannot_reach_the_stores(resolve_services):
    services = resolve_services()
    for name in (*RELAYS, "worker"):
        assert services[name]["networks"].keys() == {"default", "stores"}
        assert "host-gateway" in str(services[name]["extra_hosts"])
    assert [list(services[name]["networks"]) for name in (*STORES, "front")] == [["stores"], ["stores"], ["default"]]


def test_operator_variables_are_passed_on_and_have_no_defaults(resolve_services):
    variables = {
        "REACH_PUBLIC_URL": "https://reach.example.com",
        "REACH_ADMIN_KEY": "key",
        "REACH_ADMIN_PASSWORD": "password",
    }
    services = resolve_services(**variables)
    assert variables.items() <= services["setup"]["environment"].items()
    assert {services[name]["environment"]["REACH_PUBLIC_URL"] for name in RELAYS} == {variables["REACH_PUBLIC_URL"]}
    assert not any(map(resolve_services()["setup"]["environment"].get, variables))


def test_kafka_runs_only_in_its_profile_and_is_published_on_loopback_alone(resolve_services):
    services = resolve_services("--profile", "kafka", REACH_BIND="0.0.0.0")
    assert services.keys() - resolve_services().keys() == {"kafka"}
    assert list_published_ports(services) == [("front", "0.0.0.0", "9000"), ("kafka", "127.0.0.1", "9094")]


def test_kafka_advertises_reachable_addresses_to_containers_and_the_host(resolve_services):
    services = resolve_services("--profile", "kafka", REACH_KAFKA_PORT="19094")
    kafka, (port,) = services["kafka"], services["kafka"]["ports"]
    listening, advertised, protocols = (
        dict(re.split(":/*", entry, maxsplit=1) for entry in kafka["environment"][f"KAFKA_{name}"].split(","))
        for name in ("LISTENERS", "ADVERTISED_LISTENERS", "LISTENER_SECURITY_PROTOCOL_MAP")
    )
    assert listening.keys() == protocols.keys()
    assert listening["CONTAINERS"] == ":9092"
    assert advertised["CONTAINERS"] == "kafka:9092"
    assert listening["HOST"] == f":{port['target']}"
    assert advertised["HOST"] == f"{port['host_ip']}:{port['published']}"
    assert kafka["environment"]["KAFKA_CONTROLLER_QUORUM_VOTERS"] == f"1@{listening['CONTROLLER']}"
    assert all("default" in services[name]["networks"] for name in ("kafka", *RELAYS))


def test_kafka_credentials_go_only_to_the_relays_and_have_no_defaults(resolve_services):
    variables = {"AGENT_REACH_KAFKA_USERNAME": "relay", "AGENT_REACH_KAFKA_PASSWORD": "password"}
    services = resolve_services("--profile", "kafka", **variables)
    receivers = {
        name for name, service in services.items() if variables.items() <= service.get("environment", {}).items()
    }
    assert receivers == set(RELAYS)
    assert not any(map(resolve_services()["relay-1"]["environment"].get, variables))


def test_stop_grace_period_exceeds_the_default_deadline():
    for name in (*RELAYS, "front"):
        default_seconds = re.fullmatch(r"\${\w+:-(\d+)}s", SERVICES[name]["stop_grace_period"])[1]
        assert int(default_seconds) >= TimeoutConfig().deadline_ms / 1000 + 10


def test_shutdown_grace_variable_sets_the_stop_grace_period(resolve_services):
    services = resolve_services(REACH_SHUTDOWN_GRACE_SECONDS="45")
    assert {services[name]["stop_grace_period"] for name in (*RELAYS, "front")} == {"45s"}
    assert services["relay-1"]["environment"]["REACH_SHUTDOWN_GRACE_SECONDS"] == "45"


class LocalComposeStack:
    """Runs each service's command and health check in its environment, with local hosts, ports and paths."""

    def __init__(self, directory, environment):
        self.directory, self.database_url = directory, environment["DATABASE_URL"]
        self.ports = {name: reserve_port() for name in (*RELAYS, "front")}
        self.url = f"http://127.0.0.1:{self.ports['front']}"
        self.processes = {}
        self.workdir = directory / "workdir"
        self.workdir.mkdir()
        self._replacements = {
            "postgres:5432/reach": self.database_url.partition("@")[2],
            "redis:6379/0": environment["REDIS_URL"].removeprefix("redis://"),
            "5432": str(urllib3.util.parse_url(self.database_url).port),
            "6379": str(urllib3.util.parse_url(environment["REDIS_URL"]).port),
            "0.0.0.0": "127.0.0.1",
            **{f"{name}:9000": f"127.0.0.1:{self.ports[name]}" for name in RELAYS},
        }

    def start_services(self, *, without=()):
        """Start in the order of `depends_on`. PostgreSQL and Redis are the temporary servers, which already run."""
        dependencies = {
            name: service.get("depends_on", {}) for name, service in SERVICES.items() if name not in without
        }
        for name in TopologicalSorter(dependencies).static_order():
            for dependency, options in dependencies[name].items():
                if options["condition"] == "service_healthy":
                    wait_until(lambda dependency=dependency: self.is_healthy(dependency), 60)
                else:
                    assert self.processes[dependency].wait(60) == 0, self.read_log(dependency)
            if name == "postgres":
                self._require_password()
            elif name not in STORES:
                self.start_service(name)
        for name in dependencies:
            if "healthcheck" in SERVICES[name]:
                wait_until(lambda name=name: self.is_healthy(name), 60)
        return ApiClient(self.url, re.search(r"Admin key +(\S+)", self.read_login())[1])

    def read_login(self):
        return self.run_documented("deploying", r"exec (\S+) (cat \S+/login)").stdout

    def run_documented(self, page, pattern):
        """Run the `docker compose` command on a docs page whose service and command are the groups of `pattern`."""
        service, command = re.search(
            f"docker compose {pattern}", (REPOSITORY_ROOT / f"docs/{page}.md").read_text()
        ).groups()
        result = self.run_in_service(service, *command.split())
        assert result.returncode == 0, result.stderr
        return result

    def start_service(self, name):
        with (self.directory / f"{name}.log").open("a") as log:
            command = [self._localize(name, argument) for argument in SERVICES[name]["command"]]
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, **self._get_process_options(name))
        return self.processes[name]

    def is_healthy(self, name):
        form, *arguments = SERVICES[name]["healthcheck"]["test"]
        return self.run_in_service(name, *(["sh", "-c"] if form == "CMD-SHELL" else []), *arguments).returncode == 0

    def create_relay_clients(self, api_key):
        """Return a client of each relay that bypasses the proxy."""
        return [ApiClient(f"http://127.0.0.1:{self.ports[name]}", api_key) for name in RELAYS]

    def run_in_service(self, name, *command):
        return run_program([self._localize(name, argument) for argument in command], **self._get_process_options(name))

    def stop_service(self, name):
        self.processes[name].send_signal(signal.Signals[SERVICES[name].get("stop_signal", "SIGTERM")])

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def close(self):
        for name, process in self.processes.items():
            process.kill()
            process.wait()
            print(f"--- {name}\n{self.read_log(name)}")

    def _get_process_options(self, name):
        variables = SERVICES[name].get("environment", {})
        service_variables = {key: self._localize(name, value) for key, value in variables.items() if value is not None}
        path = os.pathsep.join([str(BIN_DIRECTORY), os.environ["PATH"], "/usr/sbin"])
        return {"env": {"PATH": path, "PYTHONUNBUFFERED": "1", **service_variables}, "cwd": self.workdir}

    def _localize(self, name, text):
        """A path is replaced only for a service that mounts it, so a missing mount fails here too."""
        replacements = {"$$": "$", "9000": str(self.ports.get(name)), **self._replacements}
        for source, target, *_ in (volume.split(":") for volume in SERVICES[name].get("volumes", ())):
            if target in text:
                replacements[target] = str(self.directory / source)
                if source.startswith("./"):
                    (self.directory / source).parent.mkdir(exist_ok=True)
                    (self.directory / source).write_text(self._localize(name, (REPOSITORY_ROOT / source).read_text()))
        pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
        return re.sub(pattern, lambda match: replacements[match[0]], text)

    def _require_password(self):
        """Do as the PostgreSQL image does with its password file, for this database alone."""
        file = self._get_process_options("postgres")["env"]["POSTGRES_PASSWORD_FILE"]
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            connection.execute(sql.SQL("ALTER ROLE reach PASSWORD {}").format(Path(file).read_text()))
            hba_path = Path(connection.execute("SHOW hba_file").fetchone()[0])
            hba_path.write_text(f"host {connection.info.dbname} all all scram-sha-256\n{hba_path.read_text()}")
            connection.execute("SELECT pg_reload_conf()")


def parse_backend_states(stack):
    """A backend server is up until HAProxy logs otherwise."""
    return {"first": "UP", "second": "UP"} | dict(
        re.findall(r"Server relays/(\w+) is (UP|DOWN)", stack.read_log("front"))
    )


@pytest.fixture
def stack(empty_deployment, shared_servers):
    direct_url = shared_servers.get_url(empty_deployment.environment["DATABASE_URL"])  # the file has no PgBouncer
    stack = LocalComposeStack(empty_deployment.directory, empty_deployment.environment | {"DATABASE_URL": direct_url})
    yield stack
    stack.close()


@pytest.mark.production
def test_services_start_serve_and_stop_with_their_own_commands(stack, new_agent):
    admin = stack.start_services()
    password = re.search(r"Login +admin / (\S+)", stack.read_login())[1]
    for name in ("secrets", "setup"):  # as at every later `docker compose up`
        assert stack.start_service(name).wait(60) == 0
    logs = "".join(map(stack.read_log, stack.processes))
    assert password not in logs
    assert admin.api_key not in logs
    assert password in stack.read_login()
    assert (stack.directory / "secrets/login").stat().st_mode & 0o777 == 0o600

    agent, capability = new_agent(), admin.create_capability()
    admin.register(agent, capability, health_check=True)
    # A relay probes only a new endpoint, so a later failure shows that beat and the worker run.
    (stack.directory / "fast_checks.yaml").write_text("health_check: {interval_seconds: 0.5, unhealthy_after: 3}")
    assert stack.run_in_service("setup", "agent-reach-manage", "apply", "../fast_checks.yaml").returncode == 0
    agent.health_status = 500
    admin.wait_for_endpoint(agent, health="unreachable")
    agent.health_status = 200
    for relay in stack.create_relay_clients(admin.api_key):  # the front may pick either
        relay.wait_for_endpoint(agent, health="healthy")
    assert admin.reach(capability, {"query": "hello"}).assert_ok()["result"] == {"query": "hello"}

    agent.delay = 120
    abandoned = admin.abandon_call(capability, agent)
    wait_until(lambda: abandoned.cancelled)

    address = f"ws://127.0.0.1:{stack.ports['front']}/live"
    headers = {"Cookie": f"reach_session={PageClient(admin).log_in(password=password).session_id}"}
    with connect(address, origin=stack.url, additional_headers=headers, proxy=None) as console:
        assert agent.id in console.recv(30)
        running = ("front", *RELAYS, "worker", "beat")
        for name in running:
            stack.stop_service(name)
        assert [stack.processes[name].wait(30) for name in running[1:]] == [0, 0, 0, 0]
        stack.processes["front"].wait(10)  # the open console does not delay it
    assert not any(map(stack.is_healthy, running))
    assert "Traceback" not in "".join(map(stack.read_log, running))
    assert list(stack.workdir.iterdir()) == []  # in a container it is read-only


@pytest.mark.production
def test_proxy_resends_no_call_of_a_killed_relay_and_lets_a_stopping_one_finish(stack, new_agent):
    admin = stack.start_services(without=("worker", "beat"))
    blocked_agent, fast_agent = new_agent(barrier=RequestBarrier()), new_agent()
    blocked_capability, fast_capability = admin.create_capability(), admin.create_capability()
    for relay in stack.create_relay_clients(admin.api_key):  # a write makes each relay sync
        relay.register(blocked_agent, blocked_capability)
        relay.register(fast_agent, fast_capability)
    wait_until(lambda: parse_backend_states(stack) == {"first": "UP", "second": "UP"})

    with ThreadPoolExecutor() as callers:
        calls = []
        for count in (1, 2):  # the front picks the relay with fewer calls, so each gets one
            calls.append(callers.submit(admin.reach, blocked_capability))
            wait_until(lambda count=count: len(blocked_agent.calls) == count)
        stack.processes["relay-1"].kill()
        stack.processes["relay-1"].wait()
        wait_until(lambda: any(call.done() for call in calls))  # the front has seen its connections close
        assert [admin.reach(fast_capability, number).assert_ok()["result"] for number in range(4)] == [0, 1, 2, 3]

        stack.stop_service("relay-2")
        wait_until(lambda: parse_backend_states(stack) == {"first": "DOWN", "second": "DOWN"})
        rejection = admin.reach(fast_capability)
        assert rejection.problem == (503, "unavailable")
        assert rejection["delivered"] == "no"
        blocked_agent.barrier.release()
        # On a connection that it has reused, HAProxy disconnects instead of sending 502.
        assert sorted(502 if call.exception() else call.result().status for call in calls) == [200, 502]
    assert len(blocked_agent.calls) == 2
    assert stack.processes["relay-2"].wait(30) == 0


@pytest.mark.production
def test_documented_rotation_replaces_the_key_that_services_restart_with(stack, new_agent):
    admin, agent = stack.start_services(without=("beat", "worker")), new_agent()
    first_relay = stack.create_relay_clients(admin.api_key)[0]
    first_relay.register(agent, capability := first_relay.create_capability(), auth_token="agent-token")
    old_key = (stack.directory / "secrets/secret_key").read_text()
    stack.run_documented("data", r"run --rm (\S+) (agent-reach-manage rotate_secret_key)")
    assert (stack.directory / "secrets/secret_key").read_text() != old_key
    assert [stack.processes[name].wait(60) for name in RELAYS] == [1, 1]
    stack.start_service("relay-1")  # as its restart policy does
    wait_until(lambda: stack.is_healthy("relay-1"), 60)
    first_relay.reach(capability).assert_ok()
    assert agent.calls[-1].headers["Authorization"] == "Bearer agent-token"


def test_only_one_off_services_can_write_the_secrets_volume():
    writers = [
        name
        for name, service in SERVICES.items()
        if "secrets:/var/lib/agent-reach-secrets" in service.get("volumes", ())
    ]
    assert writers == ["secrets", "setup"]
