"""The timeouts of a connection to a handler's HTTP server. One check stands for one second."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from agent_reach.provider.http_timeouts import MonitoredConnection


@pytest.fixture
def connection():
    return MonitoredConnection(Mock(get_write_buffer_size=lambda: 0))


def start_call(connection, *, is_body_complete):
    request_body = SimpleNamespace(total_bytes=1, is_eof=lambda: is_body_complete)
    connection.mark_call_started(request_body)
    connection.check_timeout()


def measure_seconds_until_abort(connection):
    """Return None if the connection is still open after 1000 s."""
    for elapsed_seconds in range(1000):
        connection.check_timeout()
        if connection.transport.abort.called:
            return elapsed_seconds
    return None


def test_new_connection_times_out_after_10_seconds(connection):
    assert measure_seconds_until_abort(connection) == 10


def test_idle_connection_times_out_after_75_seconds(connection):
    start_call(connection, is_body_complete=True)
    connection.mark_call_finished()
    assert measure_seconds_until_abort(connection) == 75


def test_stalled_upload_times_out_after_60_seconds(connection):
    start_call(connection, is_body_complete=False)
    assert measure_seconds_until_abort(connection) == 60


def test_running_handler_never_times_out(connection):
    start_call(connection, is_body_complete=True)
    assert measure_seconds_until_abort(connection) is None
