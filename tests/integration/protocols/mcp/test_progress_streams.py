"""How a progress stream from /mcp ends before its call does."""

import asyncio
from contextlib import contextmanager

import pytest
from mcp.server.mcpserver import Context

from tests.support.clients.api_client import ApiClient
from tests.support.environment import make_unique_name
from tests.support.protocols import mcp
from tests.support.protocols.a2a import iter_events

IDEMPOTENCY_HEADERS = {"Idempotency-Key": "once"}
MAX_EVENT_COUNT = 250  # at least 5 s of progress


class ProgressTool:
    """A tool that reports progress until the test sets `result`."""

    def __init__(self):
        self.name, self.result, self.run_count = make_unique_name("tool"), None, 0

    async def report_until_done(self, context: Context) -> str:
        self.run_count += 1
        while self.result is None:
            await context.report_progress(1)
            await asyncio.sleep(0.02)
        return self.result


@pytest.fixture
def tool(admin, new_sdk_mcp_server):
    tool = ProgressTool()
    mcp.register_server(admin, new_sdk_mcp_server().add_tool(tool.name, tool.report_until_done)).assert_ok()
    yield tool
    tool.result = ""


@pytest.fixture
def caller(admin):
    return admin.create_api_key(tools=["*"])


@contextmanager
def open_progress_events(client, tool, headers=None):
    """Yield an iterator over the events after the first progress notification."""
    with mcp.open_progress_stream(client, tool.name, headers) as stream:
        events = iter_events(stream.lines)
        assert next(events)["method"] == "notifications/progress"
        yield events


def read_final_result(events):
    for index, event in enumerate(events):
        assert index < MAX_EVENT_COUNT
        if "result" in event:
            assert list(events) == []
            return event["result"]
    pytest.fail("The stream ended with no result.")


def rotate_api_key(admin, client):
    replacement = admin.create_api_key(client.name, tools=["*"])
    admin.delete(f"/api/keys/{client.key_id}").assert_ok()
    return replacement


def test_stream_ends_when_its_api_key_is_rotated(admin, caller, tool):
    with open_progress_events(caller, tool) as events:
        rotate_api_key(admin, caller)
        assert mcp.get_call_metadata(read_final_result(events))["code"] == "unauthenticated"


def test_stream_ends_when_the_last_api_key_is_revoked(admin, caller, tool):
    with open_progress_events(caller, tool) as events:
        admin.delete(f"/api/keys/{caller.key_id}").assert_ok()
        assert mcp.get_call_metadata(read_final_result(events))["code"] == "unauthenticated"


def test_call_with_an_idempotency_key_survives_api_key_rotation(admin, caller, tool):
    with open_progress_events(caller, tool, IDEMPOTENCY_HEADERS) as events:
        replacement = rotate_api_key(admin, caller)
        assert read_final_result(events)["isError"]
    tool.result = "stored result"
    assert mcp.wait_for_replay(replacement, tool.name, {}, IDEMPOTENCY_HEADERS)["content"][0]["text"] == "stored result"


def test_call_with_an_idempotency_key_survives_a_disconnect(caller, tool):
    with open_progress_events(ApiClient(caller.url, caller.api_key), tool, IDEMPOTENCY_HEADERS):
        pass
    assert mcp.get_call_metadata(mcp.call_tool(caller, tool.name, {}, IDEMPOTENCY_HEADERS))["code"] == "in_progress"
    tool.result = "exported"
    assert not mcp.wait_for_replay(caller, tool.name, {}, IDEMPOTENCY_HEADERS)["isError"]
    assert tool.run_count == 1
