"""Runs programs that use the client library, as child processes."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.environment import get_clean_environment

PREAMBLE = "import asyncio, os, sys, time\nfrom agent_reach import *\n"


def build_client_environment(api):
    """Return an environment with the URL and API key of the ApiClient `api`."""
    return get_clean_environment() | {"AGENT_REACH_URL": api.url, "AGENT_REACH_KEY": api.api_key}


@pytest.fixture
def start_program():
    """A function that runs `code` after `PREAMBLE`, with pipes for its streams. It is killed after the test."""
    processes = []

    def start_program(api, code, **environment):
        command = [sys.executable, "-u", "-c", PREAMBLE + textwrap.dedent(code)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, env=build_client_environment(api) | environment, text=True, **pipes))
        return processes[-1]

    yield start_program
    for process in processes:
        process.kill()
        process.wait()
