"""The Celery application's broker connection and queue."""

import socket
import ssl
import subprocess
import sys

import pytest
from celery import Celery
from redis import Redis

from tests.support.certificates import create_self_signed_certificate
from tests.support.polling import wait_until


def run_with_celery_app(environment, statement):
    command = [sys.executable, "-c", f"from reach_project.celery import app; {statement}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    return result.stdout + result.stderr


def test_broker_url_of_another_project_is_ignored(deployment):
    environment = deployment.environment | {"CELERY_BROKER_URL": "memory://another-project"}
    hostname = run_with_celery_app(environment, "print(app.connection_for_read().hostname)")
    assert hostname in ("localhost\n", "127.0.0.1\n")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_redis_certificate_is_verified(is_trusted, deployment, tmp_path, thread_pool):
    tls_context, pem_path = create_self_signed_certificate(tmp_path)

    def receive_first_byte():
        with listener:
            connection, _ = listener.accept()
        try:
            with tls_context.wrap_socket(connection, server_side=True) as tls_connection:
                return tls_connection.recv(1)
        except (ssl.SSLError, ConnectionError):
            return b""

    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(60)
    query = f"?ssl_ca_certs={pem_path}" if is_trusted else ""
    environment = deployment.environment | {
        "DATABASE_URL": f"postgres:///unused?host={tmp_path}",
        "REDIS_URL": f"rediss://127.0.0.1:{listener.getsockname()[1]}/0{query}",
        "REACH_SECRET_KEY": "a secret",
    }
    first_byte = thread_pool.submit(receive_first_byte)
    run_with_celery_app(environment, "app.connection_for_read().ensure_connection(max_retries=0)")
    assert bool(first_byte.result()) == is_trusted


@pytest.mark.production
def test_worker_leaves_the_tasks_of_another_project_in_redis(deployment):
    redis_url = deployment.environment["REDIS_URL"]
    with Celery(broker=redis_url, set_as_current=False) as other_app:
        other_app.send_task("their.task")
    deployment.start_relay(celery=True)
    wait_until(lambda: deployment.execute_sql("SELECT * FROM console_workerheartbeat"), timeout=60)
    with Redis.from_url(redis_url) as redis:
        assert redis.llen("celery") == 1


@pytest.mark.production
def test_queue_is_bounded_while_there_is_no_worker(deployment):
    with Redis.from_url(deployment.environment["REDIS_URL"]) as redis:
        redis.lpush("agent_reach", *range(1050))
        deployment.start_celery("beat")
        wait_until(lambda: redis.llen("agent_reach") == 1000, timeout=60)
        assert b"tasks." in redis.lindex("agent_reach", 0)
