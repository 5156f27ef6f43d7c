"""Data migrations of the registry."""

from django.utils import timezone

from registry.models import Incident
from tests.support.clients.capability_requests import get_served_tags, list_pending_tags, post_decision, register_tags


def test_upgrade_keeps_routing_except_where_a_decision_affected_another_tag(deployment):
    """In 0.1.0 a decision applied to every name of a capability. These are the states that it could leave."""
    relay = deployment.start_relay(config="agents: [{name: production, provides: [ocr]}]\nquotas: {endpoints: 3}")
    relay.post("/api/capabilities", name="ocr", aliases=["read", "scan", "extract"]).assert_ok()
    production, lab, revoked = map(relay.create_api_key, ("production", "lab", "revoked"))
    tags_by_agent_id = {
        "blocked": (production, "ocr"),
        "unselected": (production, "digitize"),
        "merged": (lab, "digitize"),
        "inherited": (lab, "read"),
        "rejected": (lab, "scan"),
        "pending": (revoked, "extract"),
    }
    for agent_id, (api_key, tag) in tags_by_agent_id.items():
        register_tags(api_key, tag, agent_id=agent_id)
    post_decision(relay, "merge", "digitize", lab, into="ocr").assert_ok()
    post_decision(relay, "reject", "scan", lab, reason="Refused").assert_ok()
    relay.stop()

    assert deployment.run_manage("migrate", "registry", "0003").returncode == 0
    for statement in (
        "UPDATE registry_offer SET capability_id = NULL WHERE tag = 'ocr'",
        "UPDATE registry_capabilityrequest SET tag = 'ocr', owner = 'production' WHERE tag = 'read'",
        "UPDATE registry_offer SET capability_id = (SELECT id FROM registry_capability) WHERE tag IN ('read', 'scan')",
        "UPDATE registry_apikey SET revoked_at = created_at WHERE name = 'revoked'",
        "DELETE FROM registry_registryusage",
    ):
        deployment.execute_sql(statement)
    relay = deployment.start_relay()  # with no relay.yaml, which would re-evaluate every advertised tag
    production, lab = production.with_relay(relay), lab.with_relay(relay)

    assert {agent_id for agent_id in tags_by_agent_id if get_served_tags(relay, agent_id)} == {
        "blocked",
        "merged",
        "inherited",
    }
    assert list_pending_tags(relay, "production") == ["digitize"]
    assert list_pending_tags(relay, "revoked") == []
    post_decision(relay, "reject", "digitize", lab, reason="Refused").assert_ok()
    assert get_served_tags(relay, register_tags(lab, "read", agent_id="inherited")) == ["read"]
    response = lab.post("/api/register", agent_id="fourth", capabilities=["read"], url="http://127.0.0.1:1/")
    assert response.problem == (429, "quota_exceeded")


def test_upgrade_derives_the_resolution_of_an_incident_from_its_ending(deployment):
    expected_resolutions = {
        "": "",
        "its health check passed": "recovered",
        "it never came back, and was retired": "retired",
        "an operator drained it": "withdrawn",
        "it deregistered": "withdrawn",
    }
    deployment.activate()
    now = timezone.now()
    for ending in expected_resolutions:
        Incident.objects.create(began_at=now, down_since=now, ended_at=now if ending else None, ending=ending)
    assert deployment.run_manage("migrate", "registry", "0005").returncode == 0
    assert deployment.run_manage("migrate").returncode == 0
    assert dict(Incident.objects.values_list("ending", "resolution")) == expected_resolutions
