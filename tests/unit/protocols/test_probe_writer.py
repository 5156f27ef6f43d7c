import asyncio
import threading
from functools import partial

import pytest
from django.db import OperationalError

from protocols.probe_writer import ProbeWriter


def test_each_endpoint_has_at_most_one_pending_write():
    writer, is_unblocked, stored_values = ProbeWriter(), threading.Event(), []
    writer.submit_write("blocker", partial(is_unblocked.wait, 30))
    for agent_id, value in [("a", 1), ("a", 2), ("b", 3)]:
        writer.submit_write(agent_id, partial(stored_values.append, value))
    is_unblocked.set()
    asyncio.run(writer.flush())
    assert stored_values == [1, 3]


@pytest.mark.parametrize(("error", "expected_log_count"), [(OperationalError(), 0), (ValueError(), 1)])
def test_failed_write_can_be_repeated_and_is_logged_unless_it_is_an_outage(caplog, error, expected_log_count):
    def fail_write():
        raise error

    writer, stored_values = ProbeWriter(), []
    for write in (fail_write, partial(stored_values.append, 1)):
        writer.submit_write("a", write)
        asyncio.run(writer.flush())
    assert stored_values == [1]
    assert len(caplog.records) == expected_log_count
