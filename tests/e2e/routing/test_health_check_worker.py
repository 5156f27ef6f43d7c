import signal
import time

from tests.support.polling import wait_until

INTERVAL_SECONDS = 0.5


def test_suspended_worker_makes_health_stale_and_resumes_without_probe_burst(deployment, new_agent):
    relay = deployment.start_relay(config=f"health_check: {{interval_seconds: {INTERVAL_SECONDS}}}")
    capability, agent = relay.create_capability(), new_agent()
    if deployment.is_production:  # the beat keeps filling the queue while the worker is suspended
        worker = deployment.start_celery("--quiet", "worker")
        deployment.start_celery("--quiet", "beat")
        second_beat_arguments = ["--quiet", "beat"]
    else:
        worker, second_beat_arguments = deployment.start_celery(), []
    relay.register(agent, capability, health_check=True)
    wait_until(lambda: len(agent.probes) > 2, 60)

    worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: relay.get_endpoint(agent)["health_stale"])
    time.sleep(4 * INTERVAL_SECONDS)  # more missed checks, which a burst would make up for
    assert relay.get_endpoint(agent)["health"] == "healthy"
    relay.reach(capability).assert_ok()

    earlier_probe_count, resumed_at = len(agent.probes), time.monotonic()
    worker.send_signal(signal.SIGCONT)
    deployment.start_celery(*second_beat_arguments)
    wait_until(lambda: len(agent.probes) - earlier_probe_count >= 6)
    assert len(agent.probes) - earlier_probe_count <= (time.monotonic() - resumed_at) / INTERVAL_SECONDS + 2
    wait_until(lambda: not relay.get_endpoint(agent)["health_stale"])
