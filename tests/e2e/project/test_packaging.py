"""The wheels, installed outside the checkout. They use the dependencies of this environment, so none is downloaded."""

import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from django.template import engines

from tests.support.deployments.relay_process import RelayProcess
from tests.support.environment import ADMIN_API_KEY, REPOSITORY_ROOT, get_clean_environment


def run_program(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_and_install(source, directory):
    """Build a wheel from an sdist, and install it in a new venv. Return its `bin` and `site-packages`."""
    run_program(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory / "dist", source, cwd=directory)
    (wheel,) = (directory / "dist").glob("*.whl")
    venv_directory = directory / "venv"
    venv.create(venv_directory, symlinks=True)
    run_program(sys.executable, "-m", "pip", "--python", venv_directory, "install", "--no-index", "--no-deps", wheel)
    (site_packages,) = venv_directory.glob("lib/python*/site-packages")
    # Python reads no .pth file in a directory that is added this way, so the checkout's editable install stays out.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return venv_directory / "bin", site_packages


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return build_and_install(REPOSITORY_ROOT, tmp_path_factory.mktemp("relay"))


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    inherited = {name: value for name, value in get_clean_environment().items() if name != "PYTHONPATH"}
    return inherited | {"REACH_DATA_DIR": str(tmp_path_factory.mktemp("data")), "REACH_ADMIN_KEY": ADMIN_API_KEY}


@pytest.fixture(scope="module")
def relay(installed, environment, tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere")
    relay = RelayProcess([], environment, directory, program=installed[0] / "agent-reach-relay")
    try:
        yield relay.wait_until_ready()
    finally:
        relay.stop()
    assert "Traceback" not in relay.output


def test_nothing_can_be_imported_from_the_checkout(installed, environment, tmp_path):
    bin_directory, site_packages = installed
    script = "import sys, reach_project; print(reach_project.__file__, *sys.path, sep='\\n')"
    module, *search_path = map(
        Path, run_program(bin_directory / "python", "-c", script, env=environment, cwd=tmp_path).splitlines()
    )
    assert module.is_relative_to(site_packages)
    assert not {REPOSITORY_ROOT, REPOSITORY_ROOT / "client"} & set(search_path)


def test_installed_relay_routes_a_call(relay, new_agent):
    capability = relay.create_capability()
    relay.register(new_agent(), capability, health_check=True)
    assert relay.reach(capability, {"query": "hello"}).assert_ok()["result"] == {"query": "hello"}
    assert b"/api/reach" in relay.get("/api/schema").assert_ok().data


@pytest.mark.parametrize(("page", "stylesheet"), [("/login/", "console/console.css"), ("/admin/login/", "admin/css/")])
def test_installed_relay_serves_a_page_and_its_static_files(relay, page, stylesheet):
    html = relay.get(page).assert_ok().text
    assert 'type="password"' in html
    static_paths = re.findall(r'"(/static/[^"]+)"', html)
    assert any(stylesheet in static_path for static_path in static_paths)
    assert {static_path: relay.get(static_path).status for static_path in static_paths} == dict.fromkeys(
        static_paths, 200
    )


def test_installed_relay_serves_the_scripts_of_the_console(relay):
    tags = "{% load static django_htmx %}{% htmx_script extensions='hx-ws' %}\"{% static 'console/live_updates.js' %}\""
    static_paths = re.findall(r'"(/static/[^"]+)"', engines["django"].from_string(tags).render())
    assert len(static_paths) >= 3
    for static_path in static_paths:
        assert "javascript" in relay.get(static_path).assert_ok().headers["Content-Type"]


def test_installed_manage_command_works_on_the_same_data(installed, environment, relay, tmp_path):
    (tmp_path / "relay.yaml").write_text("capabilities: [{name: packaged}]")
    run_program(installed[0] / "agent-reach-manage", "apply", "relay.yaml", env=environment, cwd=tmp_path)
    assert relay.get("/api/capabilities/packaged").assert_ok()["name"] == "packaged"


def test_client_wheel_imports_without_django(environment, tmp_path):
    bin_directory, site_packages = build_and_install(REPOSITORY_ROOT / "client", tmp_path)
    assert {path.name for path in site_packages.iterdir() if not path.suffix} == {"agent_reach"}
    assert (site_packages / "agent_reach/py.typed").exists()
    script = "import sys; from agent_reach import reach, register, __file__; print(__file__, 'django' in sys.modules)"
    imported = run_program(bin_directory / "python", "-c", script, env=environment, cwd=tmp_path)
    assert imported == f"{site_packages / 'agent_reach/__init__.py'} False\n"
