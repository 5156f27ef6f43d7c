import pytest

from registry.actions.apply_config import apply_file


@pytest.fixture
def new_service(new_agent):
    """A function that starts a stub HTTP service, which by default returns `{}` on every path."""

    def start_service(**options):
        defaults = {"body": b"{}", "headers": {"Content-Type": "application/json"}}
        return new_agent(route_pattern="/{path:.*}", **defaults | options)

    return start_service


@pytest.fixture
def deny_loopback(deployment):
    """A function that adds the loopback networks to `deny_networks` while the relay of `deployment` runs."""

    def apply_deny_list():
        apply_file(deployment.write_config("deny_networks: [127.0.0.0/8, '::1']"))
        deployment.sync_journal()

    return apply_deny_list
