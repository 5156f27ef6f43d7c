def test_relay_with_an_outdated_secret_key_stores_no_secret(deployment):
    relay = deployment.start_relay()
    # Without a journal entry the relay does not notice, as in the moment after a rotation commits.
    deployment.execute_sql("UPDATE reach_project_secretkeyfingerprint SET fingerprint = 'another'")
    response = relay.request("PUT", "/api/credentials/orders", {"type": "bearer", "secret": "service-token"})
    assert response.problem == (503, "unavailable")
    assert deployment.execute_sql("SELECT * FROM toolbox_credential") == []
