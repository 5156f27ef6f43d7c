"""Secrets in URLs stay out of exported traces and alerts."""

SECRET = "queryvalue9"


def test_exported_trace_has_no_secret_of_url(deployment, new_agent):
    collector = new_agent(body=b"")
    deployment.environment["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = collector.url
    wsdl_import = f'<import namespace="a" location="http://127.0.0.1:1/types.xsd?code={SECRET}"/>'
    service = new_agent(
        body=f'<definitions xmlns="http://schemas.xmlsoap.org/wsdl/">{wsdl_import}</definitions>'.encode()
    )
    relay = deployment.start_relay()
    relay.call_tool(relay.create_tool(protocol="soap", endpoint=service.url, operation="Get"))
    relay.stop()  # flushes the exporter
    exported = b"".join(call.body for call in collector.calls)
    assert b"code=(hidden)" in exported
    assert SECRET.encode() not in exported


def test_health_reason_and_alert_have_no_secret_of_url(deployment, new_agent):
    webhook, agent = new_agent(), new_agent()
    deployment.environment["REACH_ALERT_URLS"] = webhook.url.replace("http://", "json://")
    relay = deployment.start_relay(config="health_check: {unhealthy_after: 1}")
    urls = {"url": f"{agent.url}?code={SECRET}", "health_check_url": f"{agent.health_url}?code={SECRET}"}
    relay.post("/api/register", agent_id=agent.id, capabilities=[relay.create_capability()], **urls).assert_ok()
    relay.wait_for_endpoint(agent, health="healthy")
    agent.stop()
    deployment.run_health_checks(agent)
    deployment.run_task("console.tasks.send_alerts")
    alert = webhook.calls[0].body.decode()
    assert f"{agent.id} is down" in alert
    assert SECRET not in alert
    assert SECRET not in repr(deployment.list_journal_entries(agent.id))
