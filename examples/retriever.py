"""The last agent of the chain: a sync handler that searches passages by topic."""

from agent_reach import AgentEndpoint, register

PASSAGES = [
    "A breaker opens when an endpoint keeps failing. Calls then go to the others.",
    "A breaker closes when trial calls succeed. Until then the endpoint rests.",
    "A deadline covers a whole chain of calls. Each agent passes on what is left.",
]


def retrieve(payload: dict[str, str]) -> list[str]:
    return [passage for passage in PASSAGES if payload["topic"].lower() in passage.lower()]


register(AgentEndpoint(capabilities=["retrieve"]), handler=retrieve).serve_forever()
