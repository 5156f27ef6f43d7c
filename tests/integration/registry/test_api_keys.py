"""Creation, rotation and revocation of API keys."""

from registry.models import ApiKey


def find_listed_api_key(admin, key_id):
    offsets = range(0, admin.get("/api/keys")["count"], 100)
    pages = (admin.get(f"/api/keys?offset={offset}") for offset in offsets)
    return next(row for page in pages for row in page["results"] if row["id"] == key_id)


def test_listing_has_grants_and_limits_but_no_secret(admin):
    client = admin.create_api_key(reaches=["a*"], max_concurrency=3)
    listed = find_listed_api_key(admin, client.key_id)
    assert listed["reaches"] == ["a*"]
    assert listed["provides"] == []
    assert listed["max_concurrency"] == 3
    assert "key" not in listed


def test_secret_is_not_stored(shared_deployment, admin):
    client = admin.create_api_key()
    assert client.api_key not in str(ApiKey.objects.values().get(pk=client.key_id))
    assert client.api_key not in str(shared_deployment.list_journal_entries(client.name))


def test_both_api_keys_of_a_rotation_own_the_endpoints(admin, capability, new_agent):
    old_client = admin.create_api_key(provides=[capability])
    old_client.register(agent := new_agent(), capability)
    new_client = admin.create_api_key(old_client.name, provides=[capability])
    assert old_client.get_endpoint(agent) == new_client.get_endpoint(agent)


def test_revoking_the_old_api_key_of_a_rotation_keeps_its_endpoints(admin, caller, capability, new_agent):
    old_client = admin.create_api_key(provides=[capability])
    old_client.register(agent := new_agent(), capability)
    new_client = admin.create_api_key(old_client.name, provides=[capability])
    admin.delete(f"/api/keys/{old_client.key_id}").assert_ok()
    assert old_client.get("/api/endpoints").problem == (401, "unauthenticated")
    new_client.register(agent, capability)
    assert caller.reach(capability).status == 200


def test_revoking_the_last_api_key_stops_calls_to_its_endpoints(admin, owner, caller, capability, new_agent):
    owner.register(new_agent(), capability)
    admin.delete(f"/api/keys/{owner.key_id}").assert_ok()
    assert caller.reach(capability).problem == (503, "no_endpoint")


def test_revoked_api_key_is_not_found(admin, owner):
    admin.delete(f"/api/keys/{owner.key_id}").assert_ok()
    assert admin.delete(f"/api/keys/{owner.key_id}").problem == (404, "not_found")


def test_only_granted_capabilities_are_visible(admin, capability):
    hidden_capability = admin.create_capability()
    client = admin.create_api_key(reaches=[capability])
    assert [row["name"] for row in client.get("/api/capabilities")["results"]] == [capability]
    assert client.get(f"/api/capabilities/{hidden_capability}").problem == (403, "forbidden")


def test_suggestions_reveal_no_capability_without_a_grant(unauthorized_client, capability):
    misspelled_name = f"{capability}x"
    response = unauthorized_client.get(f"/api/capabilities/{misspelled_name}")
    assert response.problem == (404, "unknown_capability")
    assert capability not in response.text.replace(misspelled_name, "")


def test_admin_role_has_every_grant(admin, pool):
    capability, _ = pool({})
    assert admin.create_api_key(role="admin").reach(capability).status == 200


def test_journal_names_the_admin_api_key_that_made_a_change(shared_deployment, admin):
    second_admin = admin.create_api_key(role="admin")
    (entry,) = shared_deployment.list_journal_entries(second_admin.create_api_key().name)
    assert entry["event"] == "created"
    assert entry["actor"] == f"key {second_admin.name}"
