from tests.support.environment import make_unique_name


def list_events(deployment, name):
    return [entry["event"] for entry in deployment.list_journal_entries(name)]


def test_invalid_name_is_a_field_error(browser):
    browser.open("/keys/new/").fill(name="two words").click_button("Create")
    assert "letters" in browser.get_text(".name .error")


def test_new_api_key_has_no_grants_until_edited(browser, admin, shared_deployment, pool):
    (capability, _), name = pool({}), make_unique_name("key")
    client = admin.with_api_key(browser.open("/keys/new/").fill(name=name).click_button("Create").get_text(".secret"))
    assert client.reach(capability).problem == (403, "forbidden")
    browser.open(f"/keys/?q={name}").click_link("Edit").fill(reaches=capability).click_button("Save")
    client.reach(capability).assert_ok()
    assert list_events(shared_deployment, name) == ["created", "scoped"]


def test_rotated_api_key_works_until_revoked(browser, admin, shared_deployment, caller, pool):
    capability, _ = pool({})
    new_client = admin.with_api_key(browser.open(f"/keys/?q={caller.name}").click_button("Rotate").get_text(".secret"))
    assert [client.reach(capability).status for client in (caller, new_client)] == [200, 200]
    browser.click_link("revoke it").click_button("Revoke API key")
    assert [client.reach(capability).status for client in (caller, new_client)] == [401, 200]
    assert list_events(shared_deployment, caller.name) == ["created", "created", "revoked"]
