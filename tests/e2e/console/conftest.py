import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from console.live import broadcaster
from tests.support.clients.chromium import DISABLED_FEATURES, MARK_FIRST_MESSAGE_SCRIPT
from tests.support.clients.page_client import PageClient
from tests.support.deployments.in_process_relay import InProcessDeployment
from tests.support.template_variables import assert_template_variables_resolve  # noqa: F401

expect.set_options(timeout=45_000)  # a relay process may refresh its statistics only every 30 s


@pytest.fixture(scope="module")  # not longer: Django refuses the ORM in a thread where Playwright's loop runs
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("Chromium is not installed")
    arguments = ["--disable-quic", f"--disable-features={','.join(DISABLED_FEATURES)}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


@pytest.fixture
def open_page(chromium):
    """A function that returns a blank page, logged in to a relay. A script error or CSP violation fails the test."""
    errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    with ExitStack() as exit_stack:

        def open_page(relay):
            context = exit_stack.enter_context(chromium.new_context(base_url=relay.url))
            session_id = PageClient(relay).log_in().session_id
            context.add_cookies([{"name": "reach_session", "value": session_id, "url": relay.url}])
            page = context.new_page()
            page.add_init_script(MARK_FIRST_MESSAGE_SCRIPT)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", record_csp_violation)
            return page

        yield open_page
    assert errors == []


@pytest.fixture
def in_process_deployment(shared_servers, database_template, tmp_path, monkeypatch):
    """A deployment in this process, so that its statistics refresh quickly and its template variables are checked."""
    monkeypatch.setattr(broadcaster, "MIN_REFRESH_SECONDS", 0.3)
    monkeypatch.setattr(broadcaster, "MAX_REFRESH_SECONDS", 0.3)
    with closing(InProcessDeployment(tmp_path, shared_servers, database_template, fork=True)) as deployment:
        yield deployment


@pytest.fixture
def relay(in_process_deployment):
    return in_process_deployment.start_relay(config="log_sample_rate: 1")


@pytest.fixture
def page(relay, open_page):
    return open_page(relay)
