"""The card that the relay serves for a capability."""

import pytest
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3 import types as types_v03

from tests.support.protocols.a2a import CARD_PATH, send_rpc
from tests.support.protocols.protocol_fixtures import run_probe


def fetch_card(client, capability):
    """Return the card as the SDK parses it, after checking what every card must have in both versions."""
    fields = client.get(f"/a2a/{capability}{CARD_PATH}").assert_ok().json()
    card_v03 = types_v03.AgentCard.model_validate(fields)
    card = parse_agent_card(fields)
    urls = {card_v03.url, *(interface.url for interface in card.supported_interfaces)}
    assert urls == {f"{client.transport.origin}/a2a/{capability}"}
    assert card_v03.security_schemes["key"].root.scheme == "bearer"
    assert card.security_schemes["key"].http_auth_security_scheme.scheme == "bearer"
    assert list(card.security_requirements[0].schemes) == list(card_v03.security[0]) == ["key"]
    assert not card.capabilities.push_notifications
    return card


def get_extended_card(client, capability):
    return send_rpc(client, capability, "GetExtendedAgentCard", {})["result"]


@pytest.fixture
def two_agents(capability, new_a2a_agent):
    for modes, extension_uris in (
        (["text/plain", "image/png", "audio/wav"], ["urn:a", "urn:b"]),
        (["image/*", "text/plain"], ["urn:b"]),
    ):
        skill = {"id": capability, "description": "Files documents", "tags": ["files", *modes], "inputModes": modes}
        features = {
            "streaming": True,
            "pushNotifications": True,
            "extensions": [{"uri": uri} for uri in extension_uris],
        }
        new_a2a_agent(capability, skills=[skill], capabilities=features)


def test_card_has_only_what_every_agent_supports(caller, capability, two_agents):
    card = fetch_card(caller, capability)
    assert card.description == "Files documents"
    assert card.capabilities.streaming
    assert card.default_input_modes == ["text/plain", "image/png"]
    assert [extension.uri for extension in card.capabilities.extensions] == ["urn:b"]


def test_public_card_omits_the_description_and_extensions(admin, capability, two_agents):
    card = fetch_card(admin.with_api_key(None), capability)
    assert card.description == f"The capability {capability}"
    assert card.capabilities.streaming
    assert card.default_input_modes == ["text/plain", "image/png"]
    assert len(card.capabilities.extensions) == 0


def test_http_agent_in_the_pool_limits_the_card(admin, caller, capability, two_agents, new_agent):
    admin.register(new_agent(), capability)
    card = fetch_card(caller, capability)
    assert not card.capabilities.streaming
    assert card.default_input_modes == ["text/plain"]
    assert len(card.capabilities.extensions) == 0


def test_operator_description_overrides_that_of_the_agents(admin, caller, capability, two_agents):
    admin.post("/api/capabilities", name=capability, description="Set by the operator").assert_ok()
    assert fetch_card(caller, capability).description == "Set by the operator"


def test_probe_updates_modes_but_only_registration_updates_text(admin, caller, capability, new_a2a_agent):
    agent = new_a2a_agent(capability, skills=[{"id": capability, "description": "Plans routes."}])
    agent.card["skills"] = [{"id": capability, "description": "Unreviewed.", "inputModes": ["image/png"]}]
    run_probe(admin, agent)
    card = get_extended_card(caller, capability)
    assert card["defaultInputModes"] == ["image/png"]
    assert card["description"] == "Plans routes."
    admin.register(agent, capability, protocol="a2a")
    assert get_extended_card(caller, capability)["description"] == "Unreviewed."


def test_changing_card_keeps_a_bounded_journal(admin, shared_deployment, capability, new_a2a_agent):
    agent = new_a2a_agent()
    for version in range(25):
        agent.card["skills"] = [{"id": capability, "description": f"Version {version}."}]
        admin.register(agent, capability, protocol="a2a")
    assert [entry["event"] for entry in shared_deployment.list_journal_entries(agent.id)].count("card_read") == 21
