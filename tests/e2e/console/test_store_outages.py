import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.production


def test_console_stays_live_without_redis_and_goes_offline_without_postgres(
    private_servers, new_deployment, open_page, new_agent
):
    deployment = new_deployment(private_servers)
    watched_relay, other_relay = deployment.start_relay(), deployment.start_relay()
    page = open_page(watched_relay)
    page.goto("/")
    components, offline_banner = page.locator(".component-health"), page.locator("#offline-banner")
    expect(components).to_contain_text("2 relays")

    def expect_incident_from_other_relay():
        other_relay.register(agent := new_agent(status=500), capability := other_relay.create_capability())
        for _ in range(5):
            other_relay.reach(capability)
        expect(page.locator(f'[data-incident="{agent.id}"]')).to_contain_text("is down")

    with private_servers.suspend_server(private_servers.redis):
        expect(components).to_contain_text("Redis unavailable")
        expect_incident_from_other_relay()
    private_servers.restart_redis()  # Redis loses the console's group membership
    expect(components).not_to_contain_text("Redis unavailable")
    expect_incident_from_other_relay()

    with private_servers.suspend_server(private_servers.postgres):
        expect(offline_banner).to_be_visible()
    expect(offline_banner).to_be_hidden()
    expect_incident_from_other_relay()
