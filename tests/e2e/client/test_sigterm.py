"""SIGTERM lets a call in flight finish and deregisters the endpoint, however the program is run."""

import os
import signal
import subprocess
import sys
from concurrent.futures import wait
from contextlib import suppress

import pytest
import urllib3

from tests.support.client_library.client_fixtures import is_registered
from tests.support.client_library.python_programs import build_client_environment
from tests.support.polling import wait_until
from tests.support.ports import is_listening, reserve_port

AGENT = """
import asyncio, multiprocessing, os, pathlib, signal, sys, time
from agent_reach import AgentEndpoint, areach, register
from agent_reach.provider import channels

channels.QUIET_PERIOD_SECONDS = 0
CAPABILITY = os.environ["CAPABILITY"]

def handle_sync(payload):
    pathlib.Path("started").touch()
    while payload == "block" and not pathlib.Path("released").exists():
        time.sleep(0.02)
    return "finished"

async def handle_async(payload):
    await asyncio.to_thread(handle_sync, payload)
    return await asyncio.to_thread(str, "finished")  # needs the thread pool after the signal

def register_agent():
    handle = register(AgentEndpoint(capabilities=[CAPABILITY]), handler=globals()[os.environ["HANDLER"]])
    pathlib.Path(handle.wait_ready().agent_id + ".registered").touch()
    return handle

async def app(scope, receive, send):
    result = await areach(CAPABILITY, None)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": result.encode()})
"""
MULTIPROCESSING_MAIN = """
def serve_agent():
    register_agent().serve_forever()

if __name__ == "__main__":
    (child := multiprocessing.get_context(sys.argv[1]).Process(target=serve_agent)).start()
    signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    child.join()
"""
UVICORN = ["-m", "uvicorn", "agent:app", "--lifespan", "off", "--timeout-worker-healthcheck", "60"]
on_both_handlers = pytest.mark.parametrize("handler", ["handle_sync", "handle_async"])


class AgentProgram:
    def __init__(self, admin, directory, thread_pool):
        self.admin, self.directory, self.thread_pool = admin, directory, thread_pool
        self.capability, self.port, self.process = admin.create_capability(), reserve_port(), None

    def start(self, source, arguments, handler="handle_sync", endpoint_count=1):
        (self.directory / "agent.py").write_text(AGENT + source)
        environment = build_client_environment(self.admin)
        environment |= {"CAPABILITY": self.capability, "HANDLER": handler, "UVICORN_PORT": str(self.port)}
        command = [sys.executable, *arguments]
        self.process = subprocess.Popen(command, env=environment, cwd=self.directory, start_new_session=True)
        wait_until(lambda: len(self.get_agent_ids()) == endpoint_count, 60)
        if "uvicorn" in arguments:
            wait_until(lambda: is_listening(self.port))

    def get_agent_ids(self):
        return [path.stem for path in self.directory.glob("*.registered")]

    def start_call(self):
        call = self.thread_pool.submit(self.admin.reach, self.capability, "block", timeout_ms=50_000)
        wait_until((self.directory / "started").exists)
        return call

    def is_draining(self):
        return self.admin.reach(self.capability).status == 503

    def assert_call_finishes(self, call):
        """Wait until every endpoint is draining, check that `call` is still in flight, and let it finish."""
        wait_until(self.is_draining)
        assert not wait([call], 0.3).done
        (self.directory / "released").touch()
        assert call.result().assert_ok()["result"] == "finished"

    def assert_exits_deregistered(self):
        self.process.wait(30)
        for agent_id in self.get_agent_ids():
            assert not is_registered(self.admin, agent_id)

    def assert_terminates_gracefully(self):
        call = self.start_call()
        self.process.terminate()
        self.assert_call_finishes(call)
        self.assert_exits_deregistered()


@pytest.fixture
def agent(admin, tmp_path, thread_pool):
    agent = AgentProgram(admin, tmp_path, thread_pool)
    yield agent
    if agent.process and agent.process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(agent.process.pid, signal.SIGKILL)
        agent.process.wait()


def get_with_retries(url):
    """Retry, because an idle worker may be closing the socket that accepted the connection."""
    return urllib3.request("GET", url, retries=3, timeout=30).data


@on_both_handlers
@pytest.mark.parametrize("worker_count", [1, 2])
def test_uvicorn_finishes_the_call(agent, handler, worker_count):
    agent.start("register_agent()", [*UVICORN, "--workers", str(worker_count)], handler, worker_count)
    agent.assert_terminates_gracefully()


def test_uvicorn_finishes_the_call_when_its_process_group_is_signalled(agent):
    agent.start("register_agent()", [*UVICORN, "--workers", "2"], endpoint_count=2)
    call = agent.start_call()
    os.killpg(agent.process.pid, signal.SIGTERM)
    agent.assert_call_finishes(call)
    agent.assert_exits_deregistered()


def test_uvicorn_requests_keep_their_in_process_calls_during_shutdown(agent):
    agent.start("register_agent()", [*UVICORN, "--workers", "2"], endpoint_count=2)
    call = agent.start_call()
    os.killpg(agent.process.pid, signal.SIGTERM)
    wait_until(agent.is_draining)
    wait_until(lambda: not all(is_registered(agent.admin, agent_id) for agent_id in agent.get_agent_ids()))
    assert get_with_retries(f"http://127.0.0.1:{agent.port}/") == b"finished"
    agent.assert_call_finishes(call)


def test_uvicorn_lifespan_closes_its_own_handle(agent):
    source = """
async def app(scope, receive, send):
    await receive()
    async with register_agent():
        await send({"type": "lifespan.startup.complete"})
        await receive()
        pathlib.Path("lifespan_shutdown").touch()
    await send({"type": "lifespan.shutdown.complete"})
"""
    agent.start(source, [*UVICORN, "--lifespan", "on"], "handle_async")
    call = agent.start_call()
    agent.process.terminate()
    wait_until((agent.directory / "lifespan_shutdown").exists)
    agent.assert_call_finishes(call)
    agent.assert_exits_deregistered()


@on_both_handlers
def test_script_finishes_the_call(agent, handler):
    agent.start("register_agent().serve_forever()", ["agent.py"], handler)
    agent.assert_terminates_gracefully()
    assert agent.process.returncode == -signal.SIGTERM


def test_script_with_its_own_signal_handler_finishes_the_call(agent):
    agent.start("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))\nregister_agent().serve_forever()", ["agent.py"])
    agent.assert_terminates_gracefully()
    assert agent.process.returncode == 7


def test_event_loop_signal_handler_runs_once(agent):
    source = """
async def main():
    signals = asyncio.Queue()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signals.put_nowait, None)
    handle = register_agent()
    await signals.get()
    await handle.aclose()
    await asyncio.sleep(0.2)
    sys.exit(signals.qsize())

asyncio.run(main())
"""
    agent.start(source, ["agent.py"], "handle_async")
    agent.assert_terminates_gracefully()
    assert agent.process.returncode == 0


@pytest.mark.parametrize(("start_method", "handler"), [("fork", "handle_async"), ("spawn", "handle_sync")])
def test_multiprocessing_child_finishes_the_call(agent, start_method, handler):
    agent.start(MULTIPROCESSING_MAIN, ["agent.py", start_method], handler)
    agent.assert_terminates_gracefully()


def test_forkserver_child_deregisters_a_module_level_endpoint_at_exit(agent):
    source = """
if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([])
    multiprocessing.get_context("forkserver").Process(target=str).start()
else:
    register_agent()
"""
    agent.start(source, ["agent.py"])
    agent.assert_exits_deregistered()
