import os
import re
import shlex
import signal
import subprocess

from tests.support.client_library.client_fixtures import list_agent_ids
from tests.support.client_library.python_programs import build_client_environment
from tests.support.environment import BIN_DIRECTORY, REPOSITORY_ROOT


def test_agent_chain_runs_as_its_readme_describes(admin):
    environment = build_client_environment(admin) | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    options = {"env": environment, "cwd": REPOSITORY_ROOT, "text": True}
    readme = (REPOSITORY_ROOT / "examples/README.md").read_text()
    start_commands, approve_commands, call_command, expected_output = re.findall(r"```\w+\n(.*?)```", readme, re.DOTALL)
    previous_agent_ids = list_agent_ids(admin)

    commands = map(shlex.split, start_commands.splitlines())
    agents = [subprocess.Popen(command, stderr=subprocess.PIPE, **options) for command in commands]
    try:
        for agent in agents:
            assert "is pending" in agent.stderr.readline()
        example_agent_ids = list_agent_ids(admin) - previous_agent_ids
        assert len(example_agent_ids) == 3
        subprocess.run(["sh", "-ec", approve_commands], check=True, timeout=60, **options)
        assert subprocess.check_output(["sh", "-ec", call_command], timeout=60, **options) == expected_output

        for agent in agents:
            agent.send_signal(signal.SIGINT)
        for agent in agents:
            assert agent.wait(30) == 0
            assert agent.stderr.read() == ""
        assert example_agent_ids.isdisjoint(list_agent_ids(admin))
    finally:
        for agent in agents:
            agent.kill()
            agent.communicate()
