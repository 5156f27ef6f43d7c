"""The middle agent of the chain: an async handler that calls another agent by capability."""

from agent_reach import AgentEndpoint, areach, register


async def condense(payload: dict[str, str]) -> list[str]:
    passages = await areach("retrieve", {"topic": payload["topic"]})
    return [passage.partition(".")[0] + "." for passage in passages]  # a real agent would call a model


register(AgentEndpoint(capabilities=["condense"]), handler=condense).serve_forever()
