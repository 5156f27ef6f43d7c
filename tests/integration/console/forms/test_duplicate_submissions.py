"""A form that is submitted twice takes effect once, and the duplicate still gets the outcome."""

import re
import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import User

from console import deduplication, submissions
from console.models import FormSubmission
from registry.models import ApiKey
from tests.support.clients.page_client import HtmlForm, PageClient, create_user, read_text
from tests.support.environment import ADMIN_PASSWORD, make_unique_name
from tests.support.polling import run_concurrently, wait_until
from tests.support.stubs.stub_agent import RequestBarrier
from toolbox.models import Tool

PAST = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture
def name():
    return make_unique_name("key")


def count_api_keys(name):
    return ApiKey.objects.filter(name=name).count()


def find_secret(response):
    return re.search(r"reach_[\w-]{43}", response.text)[0]


def test_reload_after_upload_shows_first_import(browser):
    name = make_unique_name("tool")
    upload = "tools.yaml", f"tools: [{{name: {name}, endpoint: 'http://127.0.0.1:9/'}}]"
    browser.open("/admin/toolbox/tool/import/").fill(file=upload).click_button("Import")
    assert browser.resubmit().get_text("#created") == name


def test_action_can_be_repeated_from_newly_rendered_page(page_client, admin, pool):
    _, agent = pool({})
    for verb in ("drain", "resume", "drain"):
        assert page_client.open_form(f"/endpoints/{agent.id}/", f"/endpoints/{agent.id}/{verb}/").submit().status == 302
        assert admin.get_endpoint(agent)["drained"] == (verb == "drain")


def test_late_duplicate_shows_warning_and_has_no_effect(browser, admin, pool):
    _, agent = pool({})
    browser.open(f"/endpoints/{agent.id}/drain/").click_button("Drain endpoint")
    admin.patch(f"/api/endpoints/{agent.id}", drained=False).assert_ok()
    FormSubmission.objects.update(completed_at=PAST)
    assert "already submitted" in browser.resubmit().get_text(".notice.warning")
    assert admin.get_endpoint(agent)["drained"] is False


def test_stored_response_is_encrypted(page_client, name):
    secret = find_secret(page_client.open_form("/keys/new/").submit(name=name))
    row = FormSubmission.objects.order_by("id").values().last()
    assert row["encrypted_response"]
    assert secret not in str(row)


def test_duplicate_after_response_expires_creates_nothing(page_client, name):
    form = page_client.open_form("/keys/new/")
    find_secret(form.submit(name=name))
    FormSubmission.objects.update(response_expires_at=PAST)
    response = form.submit(name=name)
    assert response.status == 409
    assert "no longer available" in read_text(response)
    assert count_api_keys(name) == 1


def test_next_submission_erases_expired_responses(page_client, name):
    find_secret(page_client.open_form("/keys/new/").submit(name=name))
    FormSubmission.objects.update(response_expires_at=PAST)
    page_client.open_form("/", "/seen/").submit()
    assert FormSubmission.objects.exclude(encrypted_response="").count() == 1


@pytest.mark.parametrize("access_loss", ["logout", "group removal"])
def test_secret_is_not_replayed_after_user_loses_access(shared_deployment, admin, name, access_loss):
    username = create_user(shared_deployment, "Operators")
    client = PageClient(admin).log_in(username)
    form = client.open_form("/keys/new/")
    secret = find_secret(form.submit(name=name))
    if access_loss == "logout":
        client.post("/logout/")
    else:
        User.objects.get(username=username).groups.clear()
    response = form.submit(name=name)
    assert response.status == 409
    assert secret not in response.text


def test_duplicate_password_change_keeps_user_logged_in(shared_deployment, admin):
    first_client = PageClient(admin).log_in(create_user(shared_deployment, "Operators"))
    form, second_client = first_client.open_form("/admin/password_change/"), PageClient(admin, first_client.session_id)
    second_client.cookies["reach_csrf"] = first_client.cookies["reach_csrf"].value
    fields = {"old_password": ADMIN_PASSWORD, "new_password1": "a new password 1", "new_password2": "a new password 1"}
    form.submit(**fields)
    assert second_client.get(form.submit(second_client, **fields).headers["Location"]).status == 200


def test_export_can_be_repeated_from_same_page(page_client, admin):
    name = admin.create_tool(endpoint="http://127.0.0.1:9/", description="Before")
    form = page_client.open_form("/admin/toolbox/tool/")
    fields = {"action": "export_tools", "index": 0, "_selected_action": Tool.objects.get(name=name).pk}
    assert "Before" in form.submit(**fields).text
    admin.patch(f"/api/tools/{name}", description="After").assert_ok()
    assert "After" in form.submit(**fields).text


def test_corrected_form_is_a_new_submission(page_client, name):
    response = page_client.open_form("/keys/new/").submit(name="not a name")
    assert count_api_keys("not a name") == 0
    find_secret(HtmlForm(page_client, response, "/keys/new/").submit(name=name))
    assert count_api_keys(name) == 1


def test_lease_is_renewed_while_view_runs(page_client, pool, thread_pool, monkeypatch):
    for module in (deduplication, submissions):
        monkeypatch.setattr(module, "LEASE_DURATION", timedelta(seconds=0.2))
    capability, agent = pool({"barrier": RequestBarrier()})
    response = thread_pool.submit(page_client.open_form("/try/").submit, capability=capability)
    wait_until(lambda: agent.calls)
    lease_expiries = FormSubmission.objects.order_by("id").values_list("leased_until", flat=True)
    first_expiry = lease_expiries.last()
    wait_until(lambda: lease_expiries.last() > first_expiry + timedelta(seconds=0.1))
    agent.barrier.release()
    response.result().assert_ok()


def test_concurrent_duplicates_on_all_relays_create_one_api_key(relays):
    form, barrier = PageClient(relays[0]).log_in().open_form("/keys/new/"), threading.Barrier(8)

    def submit_form(index):
        client = PageClient(relays[index % len(relays)])
        client.cookies.update(form.client.cookies)
        barrier.wait()
        return find_secret(form.submit(client, name="deploy"))

    assert len(set(run_concurrently(barrier.parties, submit_form))) == 1
    assert count_api_keys("deploy") == 1
