"""Contexts that release 0.1.0 stored."""

import json

from tests.support.clients.contexts import ContextClient, build_message
from tests.support.releases.dumps import load_release


def test_upgrade_keeps_shares_and_counts_usage(empty_deployment):
    api_keys = load_release(empty_deployment)["keys"]
    empty_deployment.execute_sql("UPDATE context_context SET shared_with = ?", json.dumps(["admin", "provider"]))
    relay = empty_deployment.start_relay(config="quotas: {contexts: 1}")
    owner, recipient, admin = (relay.with_api_key(api_keys[name]) for name in ("user", "provider", "admin"))
    context = ContextClient(owner, "ticket")
    message = build_message("user", "After the upgrade")

    context.with_api(recipient).append_messages(message).assert_ok()
    assert context.get_history()[-1] == message
    assert context.with_api(admin).get_history() == context.get_history()

    assert ContextClient(owner).append_messages(message).problem == (429, "quota_exceeded")
    owner.delete(context.path).assert_ok()
    totals = empty_deployment.execute_sql("SELECT sum(amount) AS total FROM routing_usagecounter GROUP BY resource")
    assert totals == [{"total": 0}, {"total": 0}]
