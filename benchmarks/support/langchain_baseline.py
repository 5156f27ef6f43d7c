"""Times LangChain's `trim_messages` with the relay's tokenizer and counting rules.

It runs in the `.peers` virtualenv. The first line of stdin is a history. Each later line is a token budget, for which
it prints the duration of one trim in seconds.
"""

import json
import sys
import time
from typing import Any

from langchain_core.messages import convert_to_messages, trim_messages  # type: ignore[import-not-found]
from splintr import Tokenizer

encode = Tokenizer.from_pretrained("o200k_base").encode_ordinary


def count_tokens(messages: list[Any]) -> int:
    total = 3
    for message in messages:
        total += 4 + len(encode(message.content)) + len(encode(getattr(message, "tool_call_id", "")))
        for call in getattr(message, "tool_calls", ()):
            total += 8 + sum(len(encode(text)) for text in (call["id"], call["name"], json.dumps(call["args"])))
    return total


if __name__ == "__main__":
    history = convert_to_messages(json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        started_at = time.perf_counter()
        trim_messages(history, max_tokens=int(line), token_counter=count_tokens, include_system=True, start_on="human")
        print(time.perf_counter() - started_at, flush=True)
