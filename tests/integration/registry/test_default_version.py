"""The default schema version of a capability."""

import pytest

from registry.models import Capability, SchemaVersion
from tests.support.clients.page_client import read_text
from tests.support.environment import make_unique_name

SCHEMA = {"type": "object", "required": ["query"]}


def publish_schema(admin, capability, version):
    admin.post(f"/api/capabilities/{capability}/schemas", version=version, input_schema=SCHEMA).assert_ok()


def get_default_version(admin, capability):
    return admin.get(f"/api/capabilities/{capability}").assert_ok()["default_version"]


def test_first_schema_becomes_the_default_when_no_provider_lists_a_version(admin, caller, pool):
    capability, _ = pool({})
    publish_schema(admin, capability, "1")
    publish_schema(admin, capability, "2")
    assert get_default_version(admin, capability) == "1"
    assert caller.reach(capability, {}).problem == (422, "invalid_payload")
    assert caller.reach(capability, {"query": "x"}).status == 200


@pytest.mark.parametrize("listed_versions", [[], ["1"]])
def test_schema_published_before_its_provider_is_enforced(admin, caller, capability, new_agent, listed_versions):
    publish_schema(admin, capability, "1")
    admin.register(new_agent(), capability, schema_versions=listed_versions)
    admin.register(new_agent(), capability, schema_versions=["2"])
    assert caller.reach(capability, {}).problem == (422, "invalid_payload")


@pytest.mark.parametrize("is_schema_first", [True, False])
def test_first_schema_does_not_break_a_provider_of_another_version(
    admin, caller, capability, new_agent, is_schema_first
):
    steps = [
        lambda: admin.register(new_agent(), capability, schema_versions=["2"]),
        lambda: publish_schema(admin, capability, "1"),
    ]
    for step in reversed(steps) if is_schema_first else steps:
        step()
    assert get_default_version(admin, capability) is None
    assert caller.reach(capability, {}).status == 200


def test_unapproved_endpoint_has_no_effect_on_the_default(admin, unauthorized_client, capability, new_agent):
    unauthorized_client.register(new_agent(), capability, schema_versions=["7"])
    publish_schema(admin, capability, "1")
    unauthorized_client.register(new_agent(), capability, schema_versions=["7"])
    assert get_default_version(admin, capability) == "1"
    assert admin.post("/api/capabilities", name=capability, default_version="7").status == 400


def test_api_refuses_an_unknown_default_and_lists_the_known_versions(admin, capability, new_agent):
    publish_schema(admin, capability, "1")
    admin.register(new_agent(), capability)
    admin.register(new_agent(), capability, schema_versions=["2"])
    response = admin.post("/api/capabilities", name=capability, default_version="v2", description="Changed")
    assert response["field"] == "default_version"
    assert "1, 2" in response["detail"]
    assert admin.get(f"/api/capabilities/{capability}")["description"] == ""
    assert admin.post("/api/capabilities", name=capability, default_version="2").assert_ok()["default_version"] == "2"


def test_admin_refuses_an_unknown_default(admin, operator, capability):
    publish_schema(admin, capability, "1")
    row = Capability.objects.get(name=capability)
    response = operator.open_form(f"/admin/registry/capability/{row.pk}/change/").submit(default_version="l")
    assert "Version l has no schema" in read_text(response)
    assert get_default_version(admin, capability) == "1"


@pytest.mark.parametrize("is_bulk", [False, True], ids=["single", "bulk"])
def test_admin_refuses_to_delete_the_default_version(admin, operator, capability, is_bulk):
    versions = [make_unique_name("v"), make_unique_name("v")]
    for version in versions:
        publish_schema(admin, capability, version)
    default_id, other_id = (SchemaVersion.objects.get(version=version).pk for version in versions)
    path = "/admin/registry/schemaversion/"
    if is_bulk:
        operator.submit_form(path, action="delete_selected", post="yes", _selected_action=[other_id, default_id])
    else:
        operator.submit_form(f"{path}{default_id}/delete/", post="yes")
    assert f"Version {versions[0]} is the default of {capability}" in read_text(operator.get(path))
    assert admin.get(f"/api/capabilities/{capability}")["versions"] == versions
    operator.submit_form(f"{path}{other_id}/delete/", post="yes")
    assert admin.get(f"/api/capabilities/{capability}")["versions"] == versions[:1]
