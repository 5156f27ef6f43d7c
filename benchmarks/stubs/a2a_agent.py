"""`python -m benchmarks.stubs.a2a_agent PORT`: an A2A 1.0 agent that returns a new completed task for each message."""

import json
import sys
from random import getrandbits

import msgspec
import uvloop

from benchmarks.stubs.http_agent import StubJsonServer, build_json_response, run_server

TASK_STATUS = {"state": "TASK_STATE_COMPLETED", "timestamp": "2027-01-01T00:00:00Z"}
ARTIFACTS = [{"artifactId": "answer", "parts": [{"text": "answer " * 120}]}]


def build_agent_card(port: int) -> dict[str, object]:
    interface = {"url": f"http://127.0.0.1:{port}/", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return {
        "name": "benchmark",
        "description": "Answers at once",
        "version": "1",
        "supportedInterfaces": [interface],
        "capabilities": {},
        "defaultInputModes": ["text/plain"],
        "defaultOutputModes": ["text/plain"],
        "skills": [{"id": "benchmark", "name": "benchmark", "description": "Answers", "tags": ["benchmark"]}],
    }


class StubA2aAgent(StubJsonServer):
    def build_response(self, request_body: bytes) -> bytes:
        if request_body:
            request = msgspec.json.decode(request_body)
            context_id = request["params"].get("message", {}).get("contextId") or f"{getrandbits(144):036x}"
            task = {
                "id": f"{getrandbits(144):036x}",
                "contextId": context_id,
                "status": TASK_STATUS,
                "artifacts": ARTIFACTS,
            }
            body = msgspec.json.encode({"jsonrpc": "2.0", "id": request["id"], "result": {"task": task}})
        else:
            body = json.dumps(build_agent_card(self._transport.get_extra_info("sockname")[1])).encode()
        return build_json_response(body)


if __name__ == "__main__":
    uvloop.run(run_server(StubA2aAgent, int(sys.argv[1])))
