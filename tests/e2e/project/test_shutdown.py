"""SIGTERM ends a relay within its grace period, whatever its callers and its stores do."""

import json
import os
import signal
from contextlib import ExitStack, closing

import psycopg
import pytest

from tests.support.clients.page_client import PageClient
from tests.support.clients.sockets import format_head, format_post, open_socket, read_response
from tests.support.deployments.processes import is_running
from tests.support.deployments.relay_process import ProcessDeployment
from tests.support.polling import wait_until
from tests.support.ports import is_listening
from tests.support.stubs.stub_agent import RequestBarrier

MIB = 2**20
GRACE_SECONDS = 10


def register_agent(relay, agent):
    capability = relay.create_capability()
    relay.register(agent, capability)
    return capability


def start_call(relay, agent):
    fields = {"capability": register_agent(relay, agent), "payload": 1}
    client = open_socket(relay, format_post(relay, "/api/reach", fields))
    wait_until(lambda: agent.calls)
    return client


@pytest.fixture
def suspendable_deployment(private_servers, tmp_path):
    with closing(ProcessDeployment(tmp_path, private_servers, fork=True)) as deployment:
        assert deployment.run_manage("prepare").stderr == ""
        yield deployment


def test_sigterm_closes_the_port_and_lets_a_call_finish(deployment, new_agent):
    relay, agent = deployment.start_relay(fork=False), new_agent(barrier=RequestBarrier())
    with relay.start_call(register_agent(relay, agent), "finished") as call:
        wait_until(lambda: agent.calls)
        relay.process.terminate()
        wait_until(lambda: not is_listening(relay.port))
        agent.barrier.release()
        assert call.read_response().assert_ok()["result"] == "finished"
    assert relay.process.wait(30) == 0


def test_stalled_callers_do_not_delay_shutdown_while_a_call_finishes(deployment, new_agent):
    deployment.environment |= {"REACH_READ_TIMEOUT_SECONDS": "600", "REACH_WRITE_TIMEOUT_SECONDS": "600"}
    relay = deployment.start_relay(constants={"reach_common.http.timeouts.SHUTDOWN_STALL_SECONDS": 2})
    blocked_agent = new_agent(barrier=RequestBarrier())
    with (
        open_socket(relay, b"GET /hea"),
        open_socket(relay, format_head("POST", "/login/", {"Content-Length": 1000})) as upload,
        start_call(relay, new_agent(body=json.dumps("a" * 8 * MIB).encode())),
        start_call(relay, blocked_agent) as call,
    ):
        relay.process.send_signal(signal.SIGTERM)
        assert read_response(upload)[0] == 408
        blocked_agent.barrier.release()
        assert read_response(call)[0] == 200
        assert relay.process.wait(30) == 0


def test_calls_that_outlast_the_grace_period_are_interrupted_and_counted(deployment, new_agent):
    deployment.environment["REACH_SHUTDOWN_GRACE_SECONDS"] = str(GRACE_SECONDS + 4)
    relay, agent, detached_agent = deployment.start_relay(), new_agent(delay=600), new_agent(delay=600)
    relay.abandon_call(register_agent(relay, detached_agent), detached_agent, headers={"Idempotency-Key": "detached"})
    with start_call(relay, agent) as call:
        assert relay.stop() == 0
        status, body = read_response(call)
    assert status == 503
    assert json.loads(body)["delivered"] == "unknown"
    assert "REACH_SHUTDOWN_GRACE_SECONDS=14" in json.loads(body)["detail"]
    assert deployment.execute_sql("SELECT sum(count) AS n FROM routing_statistic WHERE kind = 'call'") == [{"n": 2}]


def test_second_signal_ends_the_relay_immediately(deployment, new_agent):
    relay = deployment.start_relay()
    with start_call(relay, new_agent(delay=600)):
        relay.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(relay.port))
        assert relay.stop() == 0


def test_suspended_celery_child_does_not_block_shutdown(deployment):
    relay = deployment.start_relay(celery=True)
    (child_pid,) = wait_until(relay.list_child_pids)
    with ExitStack() as cleanup:
        os.kill(child_pid, signal.SIGSTOP)
        cleanup.callback(os.kill, child_pid, signal.SIGCONT)
        assert relay.stop() == 0
    wait_until(lambda: not is_running(child_pid))


@pytest.mark.production
@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_suspended_store_does_not_block_shutdown(suspendable_deployment, private_servers, new_agent, store):
    relay, agent = suspendable_deployment.start_relay(celery=True), new_agent(barrier=RequestBarrier())
    (child_pid,) = wait_until(relay.list_child_pids)
    with start_call(relay, agent) as call, private_servers.suspend_server(getattr(private_servers, store)):
        relay.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(relay.port))
        agent.barrier.release()
        assert read_response(call)[0] == 200
        assert relay.process.wait(45) == 0
        wait_until(lambda: not is_running(child_pid))


@pytest.mark.production
def test_page_blocked_on_suspended_postgres_does_not_outlast_the_grace_period(suspendable_deployment, private_servers):
    suspendable_deployment.environment["REACH_SHUTDOWN_GRACE_SECONDS"] = str(GRACE_SECONDS)
    relay = suspendable_deployment.start_relay()
    with (
        private_servers.suspend_server(private_servers.postgres),
        open_socket(relay, format_head("GET", "/admin/")) as page,
    ):
        assert relay.stop() == 0
        assert read_response(page)[0] == 503


@pytest.mark.production
def test_page_blocked_on_postgres_ends_at_the_database_timeout(suspendable_deployment):
    suspendable_deployment.environment["REACH_DATABASE_TIMEOUT_SECONDS"] = "2"
    pages = PageClient(suspendable_deployment.start_relay()).log_in()
    with psycopg.connect(suspendable_deployment.environment["DATABASE_URL"]) as blocker:
        blocker.execute("LOCK TABLE django_session")
        assert pages.get("/keys/").status == 503
    assert pages.get("/keys/").status == 200


@pytest.mark.production
def test_worker_exits_while_a_task_is_blocked_on_suspended_stores(suspendable_deployment, private_servers):
    worker = suspendable_deployment.start_celery("worker")
    suspendable_deployment.start_celery("beat")
    with psycopg.connect(suspendable_deployment.environment["DATABASE_URL"]) as blocker:
        blocker.execute("LOCK TABLE registry_endpoint")
        wait_until(lambda: suspendable_deployment.execute_sql("SELECT pid FROM pg_locks WHERE NOT granted"), 60)
        with (
            private_servers.suspend_server(private_servers.postgres),
            private_servers.suspend_server(private_servers.redis),
        ):
            worker.send_signal(signal.SIGTERM)
            assert worker.wait(45) == 0
