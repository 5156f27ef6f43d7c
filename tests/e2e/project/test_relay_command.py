"""The start-up of `agent-reach-relay`, and the first login and admin API key."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.clients.page_client import PageClient
from tests.support.deployments.processes import is_running
from tests.support.environment import ADMIN_PASSWORD
from tests.support.polling import wait_until
from tests.support.ports import is_listening


def parse_admin_api_key(output):
    return re.search(r"Admin key +(\S+)", output)[1]


def unset_admin_secrets(deployment):
    del deployment.environment["REACH_ADMIN_KEY"]
    deployment.environment.pop("REACH_ADMIN_PASSWORD", None)


@pytest.fixture
def deployment_without_admin(deployment):
    """A migrated database on which a relay must generate the login and the admin API key."""
    unset_admin_secrets(deployment)
    deployment.execute_sql("DELETE FROM auth_user")
    deployment.execute_sql("DELETE FROM registry_apikey")
    return deployment


def test_demo_prints_a_login_and_a_working_curl_command_at_every_start(new_deployment):
    deployment = new_deployment()
    unset_admin_secrets(deployment)
    del deployment.environment["REACH_DATA_DIR"]
    deployment.environment["XDG_DATA_HOME"] = str(deployment.directory)
    for _ in range(2):
        relay = deployment.start_relay("--demo", celery=True, fork=False)
        curl_command = re.search("curl .*", relay.output)[0]
        response = json.loads(subprocess.run(curl_command, shell=True, capture_output=True, check=True).stdout)
        assert "result" in response, response
        assert "five failures in a row" in response["result"]["passages"][0]
        assert re.search(rf"Console +{relay.url}/\n +Login +admin / \S{{20}}", relay.output)
        admin = relay.with_api_key(parse_admin_api_key(relay.output))
        wait_until(lambda admin=admin: admin.get("/api/capability-requests")["count"] == 2)
        assert relay.stop(signal.SIGINT) == 0
    assert [path.name for path in (deployment.directory / "agent-reach").iterdir()] == ["demo"]
    assert [path.name for path in deployment.directory.iterdir() if path.suffix != ".log"] == ["agent-reach"]
    assert "WARNING" not in relay.output


def test_generated_api_key_is_printed_only_at_the_first_start(deployment_without_admin):
    first_relay = deployment_without_admin.start_relay()
    first_relay.stop()
    second_relay = deployment_without_admin.start_relay()
    assert "Admin key" not in second_relay.output
    second_relay.with_api_key(parse_admin_api_key(first_relay.output)).get("/api/keys").assert_ok()


def test_reset_admin_replaces_the_api_key_of_a_running_relay(deployment):
    relay = deployment.start_relay()
    new_api_key = parse_admin_api_key(deployment.run_manage("reset_admin").stdout)
    wait_until(lambda: relay.get("/api/keys").status == 401)
    relay.with_api_key(new_api_key).get("/api/keys").assert_ok()


def test_first_login_is_written_to_the_login_file_once_that_is_writable(deployment_without_admin):
    login_path = deployment_without_admin.directory / "private/login"
    deployment_without_admin.environment["REACH_LOGIN_PATH"] = str(login_path)
    assert f"Cannot write REACH_LOGIN_PATH={login_path}" in deployment_without_admin.run_manage("prepare").stderr
    login_path.parent.mkdir()
    relay = deployment_without_admin.start_relay()
    password, api_key = re.search(r"admin / (\S+)\s+Admin key +(\S+)", login_path.read_text()).groups()
    PageClient(relay).log_in(password=password)
    relay.with_api_key(api_key).get("/api/keys").assert_ok()
    assert password not in relay.output
    assert api_key not in relay.output


def test_first_start_discloses_no_configured_secret(empty_deployment):
    relay = empty_deployment.start_relay()
    assert relay.api_key not in relay.output
    assert ADMIN_PASSWORD not in relay.output
    assert [path for path in empty_deployment.data_directory.glob("*") if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_health_paths_need_no_api_key(admin, path):
    admin.with_api_key(None).get(path).assert_ok()


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--data-dir", "/dev/null/data"], {}, "Cannot use the data directory"),
        ([], {"DATABASE_URL": "postgres://127.0.0.1:1/x"}, "Set both DATABASE_URL and REDIS_URL"),
        ([], {"DATABASE_URL": "postgres://127.0.0.1:1/x", "REDIS_URL": "redis://127.0.0.1:1"}, "Set REACH_SECRET_KEY"),
        ([], {"REACH_SECRET_KEY_FILE": "/absent/key"}, "Cannot read REACH_SECRET_KEY_FILE=/absent/key"),
        ([], {"REACH_PUBLIC_URL": "reach.example.com"}, "REACH_PUBLIC_URL must be"),
    ],
)
def test_invalid_settings_stop_the_start_with_a_message(new_deployment, arguments, variables, message):
    result = new_deployment().run_command("agent-reach-relay", "--port", 0, *arguments, fork=False, **variables)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--config", "absent.yaml"], {}, "Cannot read absent.yaml"),
        ([], {"REACH_ADMIN_KEY": "two words"}, "REACH_ADMIN_KEY: must be"),
        *(
            (
                [],
                {"REACH_READ_TIMEOUT_SECONDS": value},
                f"REACH_READ_TIMEOUT_SECONDS must be a number of seconds from 1 to 86400, not '{value}'",
            )
            for value in ("soon", "0", "nan")
        ),
    ],
)
def test_invalid_options_stop_the_start_with_a_message(deployment, arguments, variables, message):
    result = deployment.run_command("agent-reach-relay", "--port", 0, *arguments, **variables)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_port_in_use_fails_before_secrets_are_generated(deployment_without_admin):
    with socket.create_server(("127.0.0.1", 0)) as other_server:
        relay = deployment_without_admin.start_relay(port=other_server.getsockname()[1], wait=False)
        assert relay.process.wait(30) == 1
    assert "Choose another --host or --port" in relay.output
    assert "Admin key" in deployment_without_admin.start_relay().output


def test_relay_that_loses_its_port_during_start_up_prints_its_secrets(deployment_without_admin):
    os.mkfifo(config_path := deployment_without_admin.directory / "relay.yaml")
    relay = deployment_without_admin.start_relay("--config", config_path, wait=False)
    with config_path.open("w") as config_file:  # returns when the relay opens the FIFO
        assert not is_listening(relay.port)
        other_server = socket.create_server(("127.0.0.1", relay.port))
        config_file.write("log_sample_rate: 1")
    with other_server:
        assert relay.process.wait(30) == 1
    assert "Choose another --host or --port" in relay.output
    deployment_without_admin.start_relay().with_api_key(parse_admin_api_key(relay.output)).get("/api/keys").assert_ok()


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads the child's state from /proc")
def test_celery_child_is_restarted_and_exits_with_the_relay(deployment):
    relay = deployment.start_relay(celery=True, constants={"reach_project.server.process.RESTART_DELAY_SECONDS": 0.1})
    (first_pid,) = wait_until(relay.list_child_pids)
    os.kill(first_pid, signal.SIGKILL)
    (second_pid,) = wait_until(lambda: [pid for pid in relay.list_child_pids() if pid != first_pid])
    relay.kill()
    wait_until(lambda: not is_running(second_pid), timeout=60)  # it finishes its imports first


@pytest.mark.production
def test_relays_that_start_together_generate_one_api_key(empty_deployment):
    unset_admin_secrets(empty_deployment)
    relays = [empty_deployment.start_relay(wait=False) for _ in range(2)]
    assert sum("Admin key" in relay.wait_until_ready().output for relay in relays) == 1
