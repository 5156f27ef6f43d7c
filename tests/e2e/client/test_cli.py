"""The `agent-reach` command as a process: pipes, terminals and signals."""

import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.support.client_library.cli_results import CommandResult, list_smoke_resources
from tests.support.client_library.python_programs import build_client_environment
from tests.support.environment import BIN_DIRECTORY
from tests.support.polling import wait_until

SMOKE_CHECKS = "call", "chain", "burst", "tool", "exchange", "messages"
CALLS_PER_SMOKE_RUN = 204


@pytest.fixture
def start_cli(admin):
    processes = []

    def start_cli(*arguments, **streams):
        environment = build_client_environment(admin) | {"TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        command = [BIN_DIRECTORY / "agent-reach", *arguments]
        processes.append(subprocess.Popen(command, env=environment, encoding="utf-8", **streams))
        return processes[-1]

    yield start_cli
    for process in processes:
        process.kill()
        process.wait()


def wait_for_result(process, exit_code=0):
    stdout, stderr = process.communicate(timeout=90)
    return CommandResult(process.returncode, stdout or "", stderr or "").assert_exit_code(exit_code)


def read_terminal(controller_fd):
    output = b""
    with suppress(OSError), os.fdopen(controller_fd, "rb", buffering=0) as reader:  # fails once the command has exited
        while chunk := reader.read(4096):
            output += chunk
    return output


def test_closed_pipe_exits_with_141_and_no_message(start_cli, pool):
    capability, _ = pool({"body": b"data: 1\n\n", "headers": {"Content-Type": "text/event-stream"}})
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    process = start_cli("call", capability, "--stream", stdout=write_fd)
    os.close(write_fd)
    wait_for_result(process, exit_code=141)


def test_concurrent_smoke_runs_pass_through_the_relay_and_clean_up(start_cli, admin, shared_deployment):
    last_entry_id = shared_deployment.wait_for_call_log_entry(admin.reach("undefined"))["id"]
    controller_fd, terminal_fd = pty.openpty()
    interactive_run, json_run = start_cli("smoke", stderr=terminal_fd), start_cli("smoke", "--json")
    os.close(terminal_fd)
    assert re.search(rb"burst.*%", read_terminal(controller_fd))
    assert [row[:2] for row in wait_for_result(interactive_run).split_rows()] == [["ok", name] for name in SMOKE_CHECKS]

    _, chain, burst, _, _, messages = wait_for_result(json_run).json()["passed"]
    assert chain["hops"] == 2
    assert burst["calls"] == 200
    assert 0 < burst["p50_ms"] <= burst["p99_ms"] <= burst["max_ms"]
    assert messages["messages"] == 200
    assert messages["backlog"] == 0
    assert list_smoke_resources(admin) == []

    def list_logged_attempts():
        sql = "SELECT attempts FROM routing_calllogentry WHERE capability LIKE ? AND id > ?"
        return [str(row) for row in shared_deployment.execute_sql(sql, "smoke%", last_entry_id)]

    wait_until(lambda: len(list_logged_attempts()) == 2 * CALLS_PER_SMOKE_RUN)
    for attempts in list_logged_attempts():
        assert "http" in attempts
        assert "in_process" not in attempts


@pytest.mark.parametrize(("signal_number", "last_check"), [(signal.SIGINT, "call"), (signal.SIGTERM, "exchange")])
def test_interrupted_smoke_run_cleans_up(start_cli, admin, signal_number, last_check):
    process = start_cli("smoke")
    assert any(line.startswith(f"ok  {last_check}") for line in process.stdout)
    process.send_signal(signal_number)
    wait_for_result(process, exit_code=130)
    assert list_smoke_resources(admin) == []
