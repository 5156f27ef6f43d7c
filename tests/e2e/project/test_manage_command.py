"""`agent-reach-manage` where there is no usable deployment."""

import pytest

from tests.support.releases.dumps import load_release


@pytest.fixture
def default_deployment(new_deployment):
    """An embedded deployment with no REACH_DATA_DIR, whose default directory does not exist."""
    deployment = new_deployment()
    del deployment.environment["REACH_DATA_DIR"]
    deployment.environment["XDG_DATA_HOME"] = str(deployment.directory / "share")
    return deployment


@pytest.mark.parametrize(
    "command", ["reset_admin", "apply relay.yaml", "tools export", "brief", "backup out", "move_from old", "shell"]
)
def test_command_without_data_names_the_directory_and_creates_nothing(default_deployment, command):
    result = default_deployment.run_manage(*command.split())
    assert result.returncode == 1
    assert result.stderr.startswith(f"Found no relay data in {default_deployment.directory}/share/agent-reach/relay.")
    assert "REACH_DATA_DIR" in result.stderr
    assert list(default_deployment.directory.iterdir()) == []


def test_help_needs_no_data_and_creates_none(default_deployment):
    assert "new password" in default_deployment.run_manage("reset_admin", "--help", fork=False).stdout
    assert list(default_deployment.directory.iterdir()) == []


def test_command_on_a_database_without_tables_reports_no_data(empty_deployment):
    empty_deployment.data_directory.mkdir()
    (empty_deployment.data_directory / "relay.sqlite3").touch()
    result = empty_deployment.run_manage("reset_admin")
    assert result.returncode == 1
    assert "no relay data" in result.stderr


def test_command_on_unmigrated_data_reports_an_earlier_release(new_deployment):
    load_release(deployment := new_deployment())
    assert deployment.run_manage("reset_admin").stderr.startswith("The data is from an earlier release")
