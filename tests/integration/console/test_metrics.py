import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clients.messaging import SubscriptionClient, publish_message
from tests.support.environment import make_unique_name
from tests.support.polling import wait_until


@pytest.fixture(autouse=True)
def _raise_database_timeout(monkeypatch):
    """Otherwise a scrape on a loaded machine omits the gauges that it reads from the database."""
    monkeypatch.setattr("console.metrics.exporter.DATABASE_TIMEOUT_SECONDS", 30)


def scrape_samples(api):
    """Return a function that looks up the value of one sample of this scrape, by its name and some of its labels."""
    families = text_string_to_metric_families(api.get("/metrics").assert_ok().text)
    samples = [sample for family in families for sample in family.samples]

    def get_value(name, **labels):
        (sample,) = [sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]
        return sample.value

    return get_value


def test_metrics_require_viewer_or_admin_api_key(admin, caller):
    assert admin.with_api_key(None).get("/metrics").status == 401
    assert caller.get("/metrics").status == 403
    assert admin.get("/metrics").status == 200


def test_viewer_api_key_reads_metrics_and_statistics_but_not_api_keys(admin):
    viewer = admin.create_api_key(role="viewer")
    assert [viewer.get(path).status for path in ("/metrics/", "/api/statistics", "/api/keys")] == [200, 200, 403]


def test_scrape_counts_every_finished_call_and_attempt(admin, caller, pool):
    capability, failing_agent, _ = pool({"status": 500}, {}, idempotent=True)
    for _ in range(3):
        caller.reach(capability).assert_ok()
    get_value = scrape_samples(admin)
    assert failing_agent.calls
    assert get_value("reach_calls_total", capability=capability, caller=caller.name, outcome="ok") == 3
    assert get_value("reach_attempts_total", agent_id=failing_agent.id, outcome="error") == len(failing_agent.calls)
    assert get_value("reach_calls_rescued_total", capability=capability) == len(failing_agent.calls)


def test_histograms_record_latency(admin, caller, pool):
    capability, agent = pool({"delay": 0.06})
    for _ in range(3):
        caller.reach(capability).assert_ok()
    get_value = scrape_samples(admin)
    assert get_value("reach_attempt_seconds_bucket", agent_id=agent.id, le="0.05") == 0
    assert get_value("reach_attempt_seconds_bucket", agent_id=agent.id, le="+Inf") == 3
    assert get_value("reach_call_seconds_sum", capability=capability) >= 0.17


def test_endpoint_gauges_follow_breaker(admin, caller, pool):
    capability, agent = pool({"status": 500})
    assert scrape_samples(admin)("reach_endpoint_up", agent_id=agent.id) == 1
    for _ in range(5):
        caller.reach(capability)
    admin.wait_for_endpoint(agent, breaker="open")
    get_value = scrape_samples(admin)
    assert get_value("reach_endpoint_up", agent_id=agent.id) == 0
    assert get_value("reach_endpoint_breaker", agent_id=agent.id, channel="http", state="open") == 1


def test_table_age_is_time_since_last_sync(admin):
    wait_until(lambda: 0 <= scrape_samples(admin)("reach_table_age_seconds") < 5)


def test_unknown_capability_names_add_no_series(admin, caller):
    for index in range(30):
        caller.reach(f"invented_{index}")
    assert scrape_samples(admin)("reach_calls_total", caller=caller.name, capability="") == 30
    assert "invented" not in admin.get("/metrics").text


def test_subscription_gauges_report_backlog_and_dead_letters(admin):
    client, topic = admin.create_api_key(produces=["*"], subscribes=["*"]), make_unique_name("topic")
    subscription = SubscriptionClient(client, topic, name="inbox", max_attempts=1)
    for _ in range(2):
        publish_message(client, topic).assert_ok()
    subscription.send_receipts("nack", subscription.wait_for_message()).assert_ok()
    get_value = scrape_samples(admin)
    assert get_value("reach_subscription_dead_letters", owner=client.name, subscription="inbox") == 1
    assert get_value("reach_subscription_backlog", owner=client.name) == 1
    assert get_value("reach_subscription_oldest_seconds", owner=client.name) > 0
