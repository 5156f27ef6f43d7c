"""Starting with the wrong secret key, and the commands that rotate and reset it."""

import shutil

import pytest

from tests.support.clients.page_client import PageClient
from tests.support.docs import read_code_blocks, run_shell_script
from tests.support.polling import wait_until
from tests.support.ports import is_listening
from tests.support.releases.dumps import load_release
from tests.support.releases.verify import verify_deployment
from tests.support.stubs.stub_agent import RequestBarrier

MISMATCH_MESSAGE = "is not the key that"
CELERY_COMMAND = ("celery", "-A", "reach_project.celery")
RELAY_COMMAND = ("agent-reach-relay", "--port", "0", "--no-background")
NEW_SECRET_KEY = "the new key"


def assert_refused(result, message=MISMATCH_MESSAGE):
    assert result.returncode == 1, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def rotate_secret_key(deployment):
    """Rotate the secret key in the variable or in the key file, and update the deployment's environment."""
    variables = {"REACH_NEW_SECRET_KEY": NEW_SECRET_KEY} if deployment.is_production else {}
    result = deployment.run_manage("rotate_secret_key", **variables)
    assert result.returncode == 0, result.stderr
    if deployment.is_production:
        deployment.environment["REACH_SECRET_KEY"] = NEW_SECRET_KEY


def rotate_as_documented(deployment):
    file_script, variable_script, *_ = read_code_blocks("docs/data.md", "sh", "Rotating the secret key")
    script = variable_script if deployment.is_production else file_script
    result = run_shell_script(deployment, script, NEW_KEY=NEW_SECRET_KEY)
    assert result.returncode == 0, result.stderr
    if deployment.is_production:
        deployment.environment["REACH_SECRET_KEY"] = NEW_SECRET_KEY


def register_with_token(relay, agent):
    capability = relay.create_capability()
    relay.register(agent, capability, auth_token="agent-token")
    return capability


@pytest.mark.parametrize(
    "command",
    [RELAY_COMMAND, (*CELERY_COMMAND, "worker"), (*CELERY_COMMAND, "beat"), ("agent-reach-manage", "reset_admin")],
    ids=["relay", "worker", "beat", "manage"],
)
def test_process_with_another_secret_key_refuses_to_start(module_deployment, command):
    result = module_deployment.run_command(*command, REACH_SECRET_KEY="another key")
    assert_refused(result, f"REACH_SECRET_KEY {MISMATCH_MESSAGE}")
    assert "another key" not in result.stdout + result.stderr


@pytest.mark.parametrize("evidence", ["encrypted values", "sessions", "key file"])
def test_wrong_secret_key_on_release_data_is_not_recorded(new_deployment, evidence):
    notes = load_release(deployment := new_deployment())
    if evidence != "encrypted values":
        deployment.execute_sql("UPDATE registry_endpoint SET sealed_token = ''")
        deployment.execute_sql("UPDATE toolbox_credential SET sealed_secret = ''")
    if evidence != "sessions":
        deployment.execute_sql("DELETE FROM django_session")
    if evidence != "key file":
        (deployment.data_directory / "secret_key").unlink()
    migrations = deployment.execute_sql("SELECT * FROM django_migrations")
    assert_refused(deployment.run_command(*RELAY_COMMAND, REACH_SECRET_KEY="another key"))
    assert deployment.execute_sql("SELECT * FROM django_migrations") == migrations
    assert deployment.run_manage("prepare", REACH_SECRET_KEY=notes["secret_key"]).stderr == ""


@pytest.mark.production
def test_wrong_secret_key_after_a_move_of_release_data_is_not_recorded(empty_deployment):
    load_release(empty_deployment)
    assert_refused(empty_deployment.run_command(*RELAY_COMMAND, REACH_SECRET_KEY="another key"))
    assert empty_deployment.run_manage("prepare").stderr == ""


def test_documented_rotation_keeps_tokens_and_credentials_and_ends_sessions(deployment, new_agent):
    relay, agent, service = deployment.start_relay(), new_agent(), new_agent()
    capability = register_with_token(relay, agent)
    credential = relay.create_credential(type="bearer", secret="service-token")
    tool = relay.create_tool(protocol="http", endpoint=service.url, auth=credential)
    session_id = PageClient(relay).log_in().session_id
    relay.stop()
    old_key = deployment.environment.get("REACH_SECRET_KEY") or (deployment.data_directory / "secret_key").read_text()
    rotate_as_documented(deployment)

    assert_refused(deployment.run_command(*RELAY_COMMAND, REACH_SECRET_KEY=old_key))
    relay = deployment.start_relay()
    relay.reach(capability).assert_ok()
    relay.call_tool(tool).assert_ok()
    assert agent.calls[-1].headers["Authorization"] == "Bearer agent-token"
    assert service.calls[-1].headers["Authorization"] == "Bearer service-token"
    assert PageClient(relay, session_id).get("/").status == 302
    assert [entry["event"] for entry in deployment.list_journal_entries("secret_key")] == ["rotated"]


def test_running_relay_finishes_its_calls_and_exits_after_a_rotation(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier())
    with relay.start_call(register_with_token(relay, agent), "in flight") as call:
        wait_until(lambda: agent.calls)
        rotate_secret_key(deployment)
        wait_until(lambda: "secret key has changed" in relay.output)
        agent.barrier.release()
        assert call.read_response().assert_ok()["result"] == "in flight"
    assert relay.process.wait(60) == 1
    assert "Restart it with the new REACH_SECRET_KEY" in relay.output


def test_forced_exit_after_a_rotation_has_status_1(deployment, new_agent):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier())
    with relay.start_call(register_with_token(relay, agent)):
        wait_until(lambda: agent.calls)
        rotate_secret_key(deployment)
        wait_until(lambda: not is_listening(relay.port))
        assert relay.stop() == 1


def test_running_worker_exits_after_a_rotation(deployment):
    if deployment.is_production:
        deployment.start_celery("beat")
    worker = deployment.start_celery("worker") if deployment.is_production else deployment.start_celery()
    wait_until(lambda: deployment.execute_sql("SELECT * FROM console_workerheartbeat"), timeout=60)
    rotate_secret_key(deployment)
    assert worker.wait(60) == 1


def test_release_data_is_decryptable_after_a_rotation_and_a_restore(new_deployment):
    original, restored = new_deployment(), new_deployment()
    notes = load_release(original)
    rotate_secret_key(original)
    assert (original.data_directory / "secret_key").read_text() != notes["secret_key"]
    assert original.run_manage("backup", "backup").stderr == ""
    backup = original.directory / "backup"
    result = restored.run_manage("restore", backup, REACH_SECRET_KEY=notes["secret_key"])
    assert_refused(result, "encrypted with another secret key")
    assert restored.run_manage("restore", backup).stderr == ""
    assert restored.run_manage("prepare").stderr == ""
    assert restored.run_manage("reset_secret_key").stdout == "The deployment now uses this secret key.\n"


def test_rotation_that_fails_before_its_commit_keeps_the_old_secret_key(new_deployment, fixture_agents):
    notes = load_release(deployment := new_deployment(), addresses=fixture_agents.addresses)
    assert deployment.run_manage("migrate").stderr == ""
    abort_sql = "BEGIN SELECT RAISE(ABORT, 'injected failure'); END"
    deployment.execute_sql(f"CREATE TRIGGER fail BEFORE INSERT ON registry_journalentry {abort_sql}")
    assert "injected failure" in deployment.run_manage("rotate_secret_key").stderr
    deployment.execute_sql("DROP TRIGGER fail")
    assert (deployment.data_directory / "secret_key").read_text() == notes["secret_key"]
    verify_deployment(deployment, fixture_agents, notes)


def test_rotation_interrupted_after_its_commit_is_completed_by_a_rerun(deployment, new_deployment):
    if deployment.is_production:  # this test needs a key file
        deployment = new_deployment()
        assert deployment.run_manage("prepare").stderr == ""
    key_file = deployment.data_directory / "secret_key"
    old_key = key_file.read_text()
    rotate_secret_key(deployment)
    new_key = key_file.read_text()
    shutil.copy(key_file, f"{key_file}.new")
    key_file.write_text(old_key)
    assert_refused(deployment.run_command(*RELAY_COMMAND), "A rotation was interrupted")
    rotate_secret_key(deployment)
    assert key_file.read_text() == new_key
    assert key_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"REACH_SECRET_KEY": "a key"}, "Set REACH_NEW_SECRET_KEY"),
        ({"REACH_SECRET_KEY": "a key", "REACH_NEW_SECRET_KEY": "a key"}, "equals the current secret key"),
        ({"REACH_SECRET_KEY": "another key", "REACH_NEW_SECRET_KEY": NEW_SECRET_KEY}, MISMATCH_MESSAGE),
    ],
)
def test_rotation_refuses_invalid_secret_keys(module_deployment, variables, message):
    assert_refused(module_deployment.run_manage("rotate_secret_key", **variables), message)
    assert module_deployment.list_journal_entries("secret_key") == []


def test_reset_of_a_lost_secret_key_excludes_only_endpoints_with_tokens(deployment, new_agent):
    relay, agent, tokenless_agent = deployment.start_relay(), new_agent(), new_agent()
    capability = register_with_token(relay, agent)
    relay.register(tokenless_agent, other_capability := relay.create_capability())
    credential = relay.create_credential(type="bearer", secret="service-token")
    relay.stop()
    deployment.environment["REACH_SECRET_KEY"] = NEW_SECRET_KEY
    listed_rows = [line.strip() for line in deployment.run_manage("reset_secret_key").stdout.splitlines()[2:]]
    assert sorted(listed_rows) == [f"credential {credential}", f"endpoint {agent.id}"]

    relay = deployment.start_relay()
    relay.reach(other_capability).assert_ok()
    assert "REACH_SECRET_KEY" in relay.reach(capability)["passed_over"][agent.id]
    relay.register(agent, capability, auth_token="agent-token")
    relay.reach(capability).assert_ok()


def test_reset_with_the_recovered_secret_key_undoes_a_reset(new_deployment):
    notes = load_release(deployment := new_deployment())
    (key_file := deployment.data_directory / "secret_key").unlink()
    assert_refused(deployment.run_command(*RELAY_COMMAND), f"The secret key in {key_file} {MISMATCH_MESSAGE}")
    assert "cannot be decrypted" in deployment.run_manage("reset_secret_key").stdout
    key_file.write_text(notes["secret_key"])
    assert deployment.run_manage("reset_secret_key").stdout == "The deployment now uses this secret key.\n"
