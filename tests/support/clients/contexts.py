"""Chat messages, a client of the context API, and the constraints of OpenAI's and Anthropic's APIs."""

import json
import re
from itertools import pairwise

from tests.support.environment import make_unique_name

ROLES_BY_PARITY = ("user", "assistant")


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_tool_call(*call_ids, arguments='{"order": 7}', **fields):
    """Return an assistant message with one call of the function `look_up` for each of `call_ids`."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "look_up", "arguments": arguments}}
        for call_id in call_ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def build_tool_result(call_id, content, **fields):
    return {"role": "tool", "content": content, "tool_call_id": call_id, **fields}


def generate_text(word_count, first_word="so"):
    return " ".join([first_word, *["word"] * (word_count - 1)])


def generate_turns(count, start=0, word_count=20):
    """Return alternating user and assistant messages. Each starts with `turn-N`, where N counts from `start`."""
    return [
        build_message(ROLES_BY_PARITY[index % 2], generate_text(word_count, f"turn-{index}"))
        for index in range(start, start + count)
    ]


class ContextClient:
    """Uses one context with the API key of `api`."""

    def __init__(self, api, name=None):
        self.api = api
        self.name = name or make_unique_name("context")
        self.path = f"/api/contexts/{self.name}"

    def with_api(self, api):
        return ContextClient(api, self.name)

    def append_messages(self, *messages, headers=None):
        return self.api.request("POST", f"{self.path}/messages", {"messages": messages}, headers)

    def put(self, subpath, **fields):
        return self.api.request("PUT", f"{self.path}/{subpath}", fields)

    def get_window(self, max_tokens, headers=None, **options):
        return self.api.request("POST", f"{self.path}/window", {"max_tokens": max_tokens, **options}, headers)

    def get_history(self):
        entries = self.api.get(f"{self.path}/messages?limit=1000").assert_ok()["results"]
        return [entry["message"] for entry in entries]


def assert_valid_for_openai(messages):
    unanswered_call_ids = set()
    for message in messages:
        assert message.keys() <= {"role", "content", "name", "tool_calls", "tool_call_id"}
        if message["role"] == "tool":
            assert message["tool_call_id"] in unanswered_call_ids
            assert message["content"] is not None
            unanswered_call_ids.remove(message["tool_call_id"])
        else:
            assert not unanswered_call_ids
            assert message["content"] or message["tool_calls"]
            assert message.get("tool_calls") != []
            unanswered_call_ids = {call["id"] for call in message.get("tool_calls", ())}
        for call in message.get("tool_calls", ()):
            assert len(call["id"]) <= 40
            assert re.fullmatch("[A-Za-z0-9_-]{1,64}", call["function"]["name"])
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
    assert not unanswered_call_ids


def assert_valid_for_anthropic(messages):
    assert messages
    assert [message["role"] for message in messages] == [ROLES_BY_PARITY[index % 2] for index in range(len(messages))]
    tool_uses = [block for message in messages for block in message["content"] if block["type"] == "tool_use"]
    assert len({block["id"] for block in tool_uses}) == len(tool_uses)
    for block in tool_uses:
        assert re.fullmatch("[A-Za-z0-9_-]+", block["id"])
        assert isinstance(block["input"], dict)
    for previous_blocks, blocks in pairwise([[], *(message["content"] for message in messages), []]):
        # The results of a message's tool calls come first in the next message, and nowhere else.
        call_ids = sorted(block["id"] for block in previous_blocks if block["type"] == "tool_use")
        assert sorted(block.get("tool_use_id", "") for block in blocks[: len(call_ids)]) == call_ids
        assert all(block["type"] != "tool_result" for block in blocks[len(call_ids) :])
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
    if messages[-1]["role"] == "assistant":
        assert not messages[-1]["content"][-1]["text"][-1].isspace()
