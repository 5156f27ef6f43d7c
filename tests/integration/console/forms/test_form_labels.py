"""The labels by which a user, or a screen reader, finds the fields of a form. Other tests fill fields by name."""

import pytest

from registry.models import CapabilityRequest, Endpoint, Policy
from tests.support.clients.contexts import ContextClient, generate_turns
from tests.support.environment import make_unique_name

LABELS_BY_PATH = {
    "/login/": {"username": "Username", "password": "Password"},
    "/": {"q": "Filter endpoints"},
    "/calls/": {"outcome": "Outcome", "trace": "Trace ID", "minutes": "Duration"},
    "/try/": {"capability": "Capability", "timeout_ms": "Deadline (ms)", "payload": "Payload"},
    "/keys/new/": {"name": "Name", "role": "Role", "reaches": "Reaches"},
    "/servers/new/": {
        "url": "URL",
        "protocol": "Protocol",
        "agent_id": "Name",
        "server": "Server name",
        "tool_prefix": "Tool prefix",
        "capabilities": "Capabilities",
        "auth_token": "Bearer token",
        "api_key": "Owner",
    },
    "/admin/auth/user/add/": {"username": "Username", "password1": "Password", "password2": "Password confirmation"},
    "/admin/registry/apikey/": {"action": "Action"},
    "/admin/registry/apikey/add/": {"name": "Name", "reaches": "Reaches"},
    "/admin/registry/capability/add/": {"name": "Name", "description": "Description", "aliases": "Aliases"},
    "/admin/registry/schemaversion/add/": {"version": "Version", "input_schema": "Input schema"},
    "/admin/registry/settings/1/change/": {"log_sample_rate": "log_sample_rate", "deny_networks": "deny_networks"},
}


def assert_labels(browser, path, expected_labels):
    """Assert that the page has `expected_labels`, and that none of its other fields lacks a label."""
    labels = browser.open(path).get_labels()
    assert {name: labels.get(name) for name in expected_labels} == expected_labels
    assert [name for name, label in labels.items() if not label] == []


@pytest.mark.parametrize("path", LABELS_BY_PATH)
def test_form_has_labels(browser, path):
    assert_labels(browser, path, LABELS_BY_PATH[path])


def test_review_form_has_labels(browser, unauthorized_client, new_agent):
    unauthorized_client.register(new_agent(), tag := make_unique_name("tag"))
    expected_labels = {
        "keys": unauthorized_client.name,
        "description": "Description",
        "idempotent": "Its calls are idempotent",
        "into": "Capability",
        "reason": "Reason",
    }
    path = f"/admin/registry/capabilityrequest/{CapabilityRequest.objects.get(tag=tag).pk}/change/"
    assert_labels(browser, path, expected_labels)


def test_endpoint_forms_have_labels(browser, pool):
    _, agent = pool({})
    assert_labels(browser, f"/endpoints/{agent.id}/", {"weight": "Weight"})
    path = f"/admin/registry/endpoint/{Endpoint.objects.get(agent_id=agent.id).pk}/change/"
    assert_labels(browser, path, {"drained": "Drained", "operator_weight": "Weight"})


def test_policy_form_labels_fields_with_their_setting_names(browser, capability):
    policy = Policy.objects.get(capability__name=capability)
    path = f"/admin/registry/policy/{policy.pk}/change/"
    assert_labels(browser, path, {"max_attempts": "max_attempts", "timeout.scale_by_p99": "scale_by_p99"})


def test_tool_call_form_has_labels(browser, admin, new_agent):
    path = f"/tools/{admin.create_tool(endpoint=new_agent().url)}/try/"
    assert_labels(browser, path, {"arguments": "Arguments", "timeout_ms": "Deadline (ms)"})


def test_context_form_has_label(browser, owner):
    context = ContextClient(owner)
    context.append_messages(*generate_turns(1)).assert_ok()
    assert_labels(browser, f"/contexts/{context.name}/", {"max_tokens": "Token budget"})


def test_new_api_key_in_admin_has_label(browser):
    browser.open("/admin/registry/apikey/add/").fill(name=make_unique_name("key")).click_button("Save")
    assert [field.get("aria-label") for field in browser.select("#new-key")] == ["New API key"]
