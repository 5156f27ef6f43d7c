"""The options and the databases of a test run.

Tests run on the embedded deployment. With --production the same tests run on PostgreSQL and Redis.
"""

import atexit
import fcntl
import gc
import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.deployments.database_servers import DatabaseServers
from tests.support.deployments.deployment import create_template
from tests.support.deployments.django_settings import set_up_django
from tests.support.deployments.processes import stop_fork_server
from tests.support.environment import REPOSITORY_ROOT

sys.dont_write_bytecode = False  # or every worker rewrites and compiles every test module, in every run

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--production", action="store_true", help="run on temporary PostgreSQL and Redis servers")
    parser.addoption(
        "--pgbouncer", choices=("session", "transaction"), help="like --production, through a PgBouncer in this mode"
    )
    parser.addoption("--reuse-db", action="store_true", help="keep the migrated SQLite template for the next run")
    # This is the only hook that runs before the other conftest.py files are imported, and they may import models.
    options = parser.parse_known_args(pluginmanager.get_plugin("pytestconfig").invocation_params.args)
    empty_directory = Path(tempfile.mkdtemp(prefix="reach-tests-"))
    atexit.register(shutil.rmtree, empty_directory)
    set_up_django(empty_directory, is_production=_is_production(options))


def pytest_configure(config):
    config.addinivalue_line("markers", "production: needs PostgreSQL and Redis")
    config.add_cleanup(stop_fork_server)


def pytest_xdist_auto_num_workers():
    """Use two workers per core, because a test spends about half of its time waiting."""
    return min(2 * (os.cpu_count() or 1), 8)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from traversing the imported modules, which are never freed."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # as in a relay
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not _is_production(config.option):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("production")])
        items[:] = [item for item in items if not item.get_closest_marker("production")]


@pytest.fixture(scope="session")
def shared_servers(pytestconfig):
    """The PostgreSQL and Redis servers of every deployment in this process, or None without --production."""
    if not _is_production(pytestconfig.option):
        yield None
        return
    with closing(DatabaseServers(fsync=False, pool_mode=pytestconfig.option.pgbouncer)) as servers:
        yield servers


@pytest.fixture(scope="session")
def database_template(pytestconfig, shared_servers, tmp_path_factory):
    """The migrated database that deployments copy. All xdist workers share the SQLite one."""
    if shared_servers:
        return create_template(tmp_path_factory.mktemp("template"), shared_servers)
    if pytestconfig.option.reuse_db:
        directory = pytestconfig.cache.mkdir(f"template-{_hash_migrations()}")
    elif hasattr(pytestconfig, "workerinput"):
        directory = tmp_path_factory.getbasetemp().parent
    else:
        directory = tmp_path_factory.getbasetemp()
    template_directory = directory / "template"
    with (directory / "template.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not template_directory.exists():
            shutil.move(create_template(tmp_path_factory.mktemp("prepare"))["REACH_DATA_DIR"], template_directory)
    return {"REACH_DATA_DIR": str(template_directory)}


@pytest.fixture(scope="session")
def fixture_agents():
    """The agents that the release dumps refer to."""
    from tests.support.releases.seed import FixtureAgents  # imports the MCP SDK, which is slow

    with closing(FixtureAgents()) as agents:
        yield agents


def _is_production(options):
    return bool(options.production or options.pgbouncer)


def _hash_migrations():
    paths = sorted([*REPOSITORY_ROOT.glob("*/migrations/*.py"), *REPOSITORY_ROOT.glob("protocols/*/migrations/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
