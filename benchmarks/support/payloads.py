"""The payloads and tool schemas that several benchmarks send."""

from typing import Any

TOOL_SCHEMAS = {
    "input_schema": {"user_id": "string", "limit": "integer", "messages": [{"role": "string", "content": "string"}]},
    "output_schema": {"passages": [{"id": "integer", "text": "string"}]},
}


def build_payload(size_bytes: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": "a question " * 6} for _ in range(max(1, size_bytes // 99))]
    return {"messages": messages}
