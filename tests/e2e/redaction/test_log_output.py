"""Secrets from the environment stay out of a process's log."""


def test_log_has_no_secret_of_store_or_alert_url(deployment):
    deployment.environment["REACH_ALERT_URLS"] = "json://127.0.0.1:1/hooks/alerttoken0123456789"
    script = """
import logging
try:
    raise OSError("postgres://reach:dbpassword@db/reach?sslpassword=keypassword, redis://:redispassword@cache")
except OSError:
    logging.getLogger("urllib3").exception("Retrying %s", "/hooks/alerttoken0123456789")
"""
    log = deployment.run_manage("shell", "-c", script).stderr
    assert "Retrying /hooks/(hidden)" in log
    assert "OSError: postgres://(hidden)@db/reach?sslpassword=(hidden), redis://(hidden)@cache" in log
