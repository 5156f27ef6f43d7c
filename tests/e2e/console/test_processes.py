"""The console's work in Celery, in a management command, and across the crash of a relay."""

import json

from tests.support.clients.page_client import PageClient, read_text
from tests.support.polling import wait_until
from tests.support.stubs.stub_agent import RequestBarrier


def test_celery_sends_alert_with_link_to_console(deployment, new_agent):
    webhook, agent = new_agent(), new_agent(status=500)
    deployment.environment["REACH_ALERT_URLS"] = webhook.url.replace("http://", "json://")
    deployment.environment["REACH_PUBLIC_URL"] = "http://127.0.0.1:1"
    relay = deployment.start_relay(celery=True)
    relay.register(agent, capability := relay.create_capability())
    for _ in range(5):
        relay.reach(capability)
    alert = json.loads(wait_until(lambda: webhook.calls, timeout=60)[0].body)
    assert alert["title"] == f"{agent.id} is down"
    assert alert["message"].endswith(f"capabilities: {capability}.\nhttp://127.0.0.1:1/endpoints/{agent.id}/")
    wait_until(lambda: deployment.execute_sql("SELECT id FROM console_finding WHERE kind = 'no_provider'"))


def test_brief_command_fails_on_invalid_url_without_logging_its_secret(deployment):
    deployment.environment["REACH_ALERT_URLS"] = "nosuchservice://a-secret"
    result = deployment.run_manage("brief", "--send")
    assert result.returncode == 1
    assert "URL number 1" in result.stderr
    assert "a-secret" not in result.stderr


def test_duplicate_of_submission_whose_relay_was_killed_is_not_run(deployment, new_agent, thread_pool):
    relay, agent = deployment.start_relay(), new_agent(barrier=RequestBarrier())
    relay.register(agent, capability := relay.create_capability())
    form = PageClient(relay).log_in().open_form("/try/")
    thread_pool.submit(form.submit, capability=capability)
    wait_until(lambda: agent.calls)
    relay.kill()
    deployment.execute_sql("UPDATE console_formsubmission SET leased_until = '2020-01-01 00:00:00'")
    deployment.start_relay(port=relay.port)
    assert "outcome is unknown" in read_text(form.submit(capability=capability))
    assert len(agent.calls) == 1
