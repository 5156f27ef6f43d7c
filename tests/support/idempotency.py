"""Calls with an Idempotency-Key."""

from tests.support.polling import wait_until


def wait_for_replay(client, capability, headers):
    """Repeat a call until its response is no longer `in_progress`, and return that response."""

    def find_final_response():
        response = client.reach(capability, headers=headers)
        return response if response.status != 409 else None

    return wait_until(find_final_response)


def wait_for_stored_responses(deployment, owner):
    """A response waits only briefly to be stored, so on a loaded machine it can arrive first."""
    sql = "SELECT id FROM routing_idempotencyrecord WHERE owner = ? AND status IS NULL"
    wait_until(lambda: not deployment.execute_sql(sql, owner))
