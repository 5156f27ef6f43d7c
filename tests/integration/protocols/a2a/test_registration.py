"""Registration and health checks of A2A agents."""

import asyncio
import json

import pytest

from protocols.a2a.client.discovery import A2aUpstream
from protocols.probe_writer import probe_writer
from registry.models import Endpoint
from routing.transports.http_client import HttpClient
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until
from tests.support.ports import reserve_port
from tests.support.protocols import a2a
from tests.support.protocols.a2a import CARD_PATH

INVALID_CARDS = {  # the agent's options, the field in the error, and the value that the detail names
    "not found": ({"card_path": "/elsewhere"}, "url", "404"),
    "unknown version": ({"version": "2.0"}, "url", "no JSONRPC interface"),
    "file URL": ({"supportedInterfaces": [{"url": "file:///agent", "protocolBinding": "JSONRPC"}]}, "url", "http://"),
    "wrong type": ({"skills": "many"}, "url", "skills: expected"),
    "NUL": ({"skills": [{"id": "a\0"}]}, "url", "NUL"),
    "too large": ({"description": "x" * 300_000}, "url", "256 KiB"),
    "no skills": ({"skills": []}, "capabilities", "0 skills"),
    "no tag": ({"skills": [{"id": "翻訳"}]}, "capabilities", "翻訳"),
}


def register_agent(client, agent, **fields):
    return client.post("/api/register", **{"agent_id": agent.id, "protocol": "a2a", "url": agent.url} | fields)


def get_probe_failure(agent):
    """Probe `agent` once, and return the reason for its failure."""
    endpoint = Endpoint.objects.get(agent_id=agent.id)

    async def probe_agent():
        http_client = HttpClient([])
        try:
            return await A2aUpstream(probe_writer).probe_endpoint(endpoint, http_client)
        finally:
            await http_client.close()

    return asyncio.run(probe_agent())


def run_checks_until(admin, deployment, agent, expected_health):
    wait_until(lambda: deployment.run_health_checks(agent) or admin.get_endpoint(agent)["health"] == expected_health)


def test_skills_become_capability_requests(admin, owner, caller, capability, new_a2a_agent):
    tag = make_unique_name("plan_route")
    agent = new_a2a_agent(skills=[{"id": tag.replace("plan_route_", "planRoute-")}, {"id": "1", "name": capability}])
    assert register_agent(owner, agent).assert_ok()["pending_capabilities"] == [tag]
    assert caller.reach(tag).problem == (409, "capability_pending")
    admin.post(f"/api/capabilities/{tag}/approve").assert_ok()
    assert caller.reach(tag).assert_ok()["result"] == {"text": agent.id}
    assert owner.get_endpoint(agent)["capabilities"] == [capability, tag]


def test_explicit_capabilities_replace_the_skills(admin, owner, capability, new_a2a_agent):
    agent = new_a2a_agent(skills=[{"id": capability}, {"id": admin.create_capability()}])
    register_agent(owner, agent).assert_ok()
    register_agent(owner, agent, capabilities=[capability]).assert_ok()
    assert owner.get_endpoint(agent)["capabilities"] == [capability]


@pytest.mark.parametrize(
    ("registered_path", "card_path"),
    [("/", CARD_PATH), ("/rpc", CARD_PATH), ("/shop/", f"/shop{CARD_PATH}"), ("/my.json", "/my.json")],
)
def test_card_is_found_from_the_registered_url(owner, capability, new_a2a_agent, registered_path, card_path):
    agent = new_a2a_agent(card_path=card_path)
    register_agent(owner, agent, url=agent.url + registered_path, capabilities=[capability]).assert_ok()
    endpoint = owner.get_endpoint(agent)
    assert endpoint["health_check_url"] == agent.url + card_path
    assert endpoint["url"] == f"{agent.url}/rpc"


@pytest.mark.parametrize("case", INVALID_CARDS)
def test_invalid_card_is_rejected_with_the_cause(owner, new_a2a_agent, case):
    options, expected_field, expected_text = INVALID_CARDS[case]
    agent = new_a2a_agent(**{"skills": [{"id": "filing"}]} | options)
    response = register_agent(owner, agent)
    assert response.problem == (400, "invalid_request")
    assert response["field"] == expected_field
    assert expected_text in response["detail"]
    assert owner.get(f"/api/endpoints/{agent.id}").status == 404


def test_unreachable_agent_is_rejected(owner, new_a2a_agent):
    response = register_agent(owner, new_a2a_agent(), url=f"http://127.0.0.1:{reserve_port()}")
    assert "connection refused" in response["detail"]


def test_health_check_url_is_rejected(owner, new_a2a_agent):
    agent = new_a2a_agent()
    assert register_agent(owner, agent, health_check_url=agent.url)["field"] == "health_check_url"


def test_calls_and_probes_use_the_token_and_tenant_of_the_agent(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent()
    agent.interface["tenant"] = "shop"
    register_agent(admin, agent, capabilities=[capability], auth_token="agent-token").assert_ok()
    admin.wait_for_endpoint(agent, health="healthy")
    a2a.send_rpc(caller, capability, "SendMessage", a2a.build_message_params() | {"tenant": "another"})
    assert {call.headers["Authorization"] for call in agent.server.calls} == {"Bearer agent-token"}
    bodies = [json.loads(call.body) for call in agent.server.calls if call.body]
    assert {body["method"] for body in bodies} == {"GetTask", "SendMessage"}
    assert {body["params"]["tenant"] for body in bodies} == {"shop"}


def test_health_follows_the_rpc_interface_while_the_card_is_served(admin, shared_deployment, capability, new_a2a_agent):
    agent = new_a2a_agent(capability)
    agent.probe_status = 404
    assert "404 without a JSON-RPC body" in get_probe_failure(agent)
    run_checks_until(admin, shared_deployment, agent, "unreachable")
    agent.probe_status = None
    run_checks_until(admin, shared_deployment, agent, "healthy")


def test_probe_does_not_follow_a_card_to_another_origin(admin, shared_deployment, capability, new_a2a_agent, new_agent):
    agent, other_server = new_a2a_agent(capability), new_agent()
    agent.interface["url"] = other_server.url
    assert "origin" in get_probe_failure(agent)
    run_checks_until(admin, shared_deployment, agent, "unreachable")
    assert a2a.create_task(admin, capability)["id"] in agent.tasks
    assert other_server.calls == []
