"""Minimal MCP and A2A clients that report failures as the client library's ReachError."""

from typing import Any

import aiohttp

from agent_reach import ReachError


async def call_over_mcp(session: aiohttp.ClientSession, url: str, capability: str, payload: Any) -> Any:
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
    response = await _send_json_rpc(
        session, f"{url}/mcp", headers, "tools/call", {"name": capability, "arguments": payload}
    )
    if "result" not in response:
        raise ReachError(str(response), "internal_error", "unknown")
    if response["result"].get("isError"):
        raise _build_error(response["result"]["_meta"]["agent-reach/call"])
    return response["result"]["structuredContent"]


async def call_over_a2a(session: aiohttp.ClientSession, url: str, capability: str, payload: Any) -> Any:
    message = {"messageId": payload["id"], "role": "ROLE_USER", "parts": [{"data": payload}]}
    response = await _send_json_rpc(
        session, f"{url}/a2a/{capability}", {"A2A-Version": "1.0"}, "SendMessage", {"message": message}
    )
    if "error" in response:
        raise _build_error(response["error"]["data"][0]["metadata"])
    return response["result"]["message"]["parts"][0]["data"]


async def _send_json_rpc(
    session: aiohttp.ClientSession, url: str, headers: dict[str, str], method: str, params: Any
) -> Any:
    request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    try:
        async with session.post(url, json=request, headers=headers) as response:
            body = await response.json(content_type=None)
    except TimeoutError:
        raise ReachError("The relay did not respond.", "timeout", "unknown") from None
    except aiohttp.ClientError as error:
        raise ReachError(str(error), "unavailable", "unknown") from None
    if "jsonrpc" not in body:
        raise _build_error(body)
    return body


def _build_error(problem: dict[str, Any]) -> ReachError:
    return ReachError(str(problem), problem["code"], problem["delivered"])
