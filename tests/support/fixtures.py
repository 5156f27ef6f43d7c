"""The fixtures of the integration and e2e tiers. Each tier's conftest.py supplies `deployment_class`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.deployments.database_servers import DatabaseServers
from tests.support.deployments.deployment import deactivate_deployment
from tests.support.environment import make_unique_name
from tests.support.stubs.stub_agent import StubAgent

# Each call is logged. A loaded machine can delay a probe, so it takes more failures to mark an agent unhealthy.
SHARED_CONFIG = "health_check: {interval_seconds: 0.5, unhealthy_after: 6}\nlog_sample_rate: 1\n"
DEPLOYMENT_FIXTURES = ("deployment", "empty_deployment", "module_deployment", "shared_deployment")


@pytest.fixture(scope="session")
def create_deployment(deployment_class, shared_servers, database_template, tmp_path_factory):
    """A function that returns a new deployment, which the caller must close."""

    def create_deployment(*, empty=False):
        directory = tmp_path_factory.mktemp("deployment")
        return deployment_class(directory, shared_servers, None if empty else database_template, fork=True)

    return create_deployment


@pytest.fixture(scope="session")
def shared_deployment(create_deployment):
    """The deployment of `admin`. Tests isolate themselves on it by using unique names."""
    with closing(create_deployment()) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def module_deployment(create_deployment):
    with closing(create_deployment()) as deployment:
        yield deployment


@pytest.fixture
def deployment(deployment_class, shared_servers, database_template, tmp_path):
    """A migrated database of the test's own, with no relay yet."""
    with closing(deployment_class(tmp_path, shared_servers, database_template, fork=True)) as deployment:
        yield deployment


@pytest.fixture
def empty_deployment(deployment_class, shared_servers, tmp_path_factory):
    """A database with no tables."""
    with closing(deployment_class(tmp_path_factory.mktemp("empty"), shared_servers, fork=True)) as deployment:
        yield deployment


@pytest.fixture
def db(deployment):
    """Point the ORM at a database of the test's own."""
    deployment.activate()


@pytest.fixture(autouse=True)
def select_deployment(request, activates_deployment):
    """Activate the test's deployment, and fail the test if one of its relays logs a traceback."""
    deployments = [request.getfixturevalue(name) for name in DEPLOYMENT_FIXTURES if name in request.fixturenames]
    if not activates_deployment:
        deactivate_deployment()
    elif len(deployments) > 1:
        pytest.fail(f"An integration test can use only one of {DEPLOYMENT_FIXTURES}. `admin` uses shared_deployment.")
    elif deployments:
        deployments[0].activate()
    yield
    for deployment in deployments:
        deployment.assert_no_tracebacks()


@pytest.fixture(scope="session")
def admin(shared_deployment):
    """The shared relay, as a client with the admin API key."""
    return shared_deployment.start_relay(config=SHARED_CONFIG)


@pytest.fixture
def owner(admin):
    return admin.create_api_key(provides=["*"])


@pytest.fixture
def caller(admin):
    return admin.create_api_key(reaches=["*"])


@pytest.fixture
def unauthorized_client(admin):
    """A client whose API key has no grants."""
    return admin.create_api_key()


@pytest.fixture
def capability(admin):
    return admin.create_capability()


@pytest.fixture
def relays(deployment):
    """Two relays with --production. The embedded deployment supports only one."""
    return [deployment.start_relay() for _ in range(2 if deployment.is_production else 1)]


@pytest.fixture
def private_servers():
    """PostgreSQL and Redis servers that the test may suspend or stop."""
    with closing(DatabaseServers(fsync=False)) as servers:
        yield servers


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(128) as executor:
        yield executor


@pytest.fixture
def new_agent(request):
    """A function that starts a `StubAgent`. After the test, its endpoint is deleted from the shared relay."""
    agents = []
    admin = request.getfixturevalue("admin") if "admin" in request.fixturenames else None

    def start_agent(**options):
        agents.append(StubAgent(make_unique_name("agent"), **options).start())
        return agents[-1]

    yield start_agent
    for agent in agents:
        if admin:
            admin.delete(f"/api/endpoints/{agent.id}")
        agent.stop()


@pytest.fixture
def pool(admin, new_agent):
    """A function that creates a capability with one agent per dict of options, and returns `(capability, *agents)`."""

    def create_pool(*agent_options, **capability_fields):
        capability = admin.create_capability(**capability_fields)
        agents = [new_agent(**options) for options in agent_options]
        for agent in agents:
            admin.register(agent, capability)
        return capability, *agents

    return create_pool
