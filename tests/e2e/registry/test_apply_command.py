"""The `apply` management command."""

from tests.support.polling import wait_until

CONFIG = """
capabilities: [{name: ordering, idempotent: true}]
agents: [{name: worker, provides: [ordering], reaches: [ordering]}]
"""


def test_running_relay_loads_the_file_but_not_a_dry_run(deployment, new_agent):
    worker = deployment.start_relay().create_api_key("worker")
    worker.register(new_agent(), "ordering")
    path = deployment.write_config(CONFIG)
    assert "idempotent: false -> true" in deployment.run_manage("apply", path, "--dry-run").stdout
    assert worker.reach("ordering").problem == (409, "capability_pending")
    assert deployment.run_manage("apply", path).stdout.endswith("Applied.\n")
    wait_until(lambda: worker.reach("ordering").status == 200)


def test_invalid_file_exits_with_status_1(deployment):
    result = deployment.run_manage("apply", deployment.write_config("agent: []"))
    assert result.returncode == 1
    assert "Did you mean agents?" in result.stderr
