"""The first agent of the chain: a generator handler, so that callers can stream its result."""

from collections.abc import Iterator

from agent_reach import AgentEndpoint, Reject, reach, register


def explain(payload: object) -> Iterator[str]:
    if not isinstance(payload, dict) or not isinstance(payload.get("topic"), str):
        raise Reject('Name a topic, as {"topic": "breaker"}.')
    yield f"Looking up {payload['topic']}."
    yield from reach("condense", {"topic": payload["topic"]})


register(AgentEndpoint(capabilities=["explain"]), handler=explain).serve_forever()
