"""A client of the console's pages that runs no script, and console users."""

import re
from http.cookies import SimpleCookie
from urllib.parse import urlencode

from django.contrib.auth.hashers import PBKDF2PasswordHasher
from lxml import html

from tests.support.environment import ADMIN_PASSWORD, make_unique_name


class PageClient:
    """Keeps cookies, and follows no redirect."""

    def __init__(self, relay, session_id=None):
        self.api = relay.with_api_key(None)
        self.cookies = SimpleCookie({"reach_session": session_id} if session_id else {})

    @property
    def session_id(self):
        return self.cookies["reach_session"].value

    def get(self, path):
        return self._send_request("GET", path)

    def post(self, path, /, **fields):
        """Post `fields` with the CSRF token that an earlier page set."""
        return self._send_request("POST", path, {"csrfmiddlewaretoken": self.cookies["reach_csrf"].value, **fields})

    def submit_form(self, path, /, **fields):
        """Load the page at `path`, and post `fields` to it with its CSRF token."""
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', self.get(path).assert_ok().text)[1]
        return self.post(path, csrfmiddlewaretoken=token, **fields)

    def open_form(self, path, action=None):
        """Return the page's form that posts to `action`, which defaults to the page itself."""
        return HtmlForm(self, self.get(path).assert_ok(), path, action)

    def log_in(self, username="admin", password=ADMIN_PASSWORD):
        response = self.submit_form("/login/", username=username, password=password)
        assert response.status == 302, response
        return self

    def _send_request(self, method, path, fields=None):
        headers = {"Cookie": "; ".join(f"{name}={cookie.coded_value}" for name, cookie in self.cookies.items())}
        if fields:
            headers |= {"Content-Type": "application/x-www-form-urlencoded", "Origin": self.api.transport.origin}
        response = self.api.request(method, path, fields and urlencode(fields, doseq=True), headers)
        for header in response.headers.getlist("Set-Cookie"):
            self.cookies.load(header)
        return response


class HtmlForm:
    """A rendered form, with the values that a browser would submit. A lone button uses the navigation bar's form."""

    def __init__(self, client, response, path, action=None):
        self.client, self.action, self.fields = client, action or path, {}
        page = html.fromstring(response.text)
        matching_forms = [form for form in page.forms if form.get("action", path) == self.action]
        form = (matching_forms or page.xpath("//form[@action='/logout/']"))[0]
        for name, value in form.form_values():
            is_textarea = form.xpath(".//textarea[@name=$name]", name=name)
            text = value.removeprefix("\n").replace("\n", "\r\n") if is_textarea else value
            self.fields.setdefault(name, []).append(text)

    def submit(self, client=None, /, **changed_fields):
        return (client or self.client).post(self.action, **self.fields | changed_fields)


def read_text(response):
    """Return the text of an HTML response, with whitespace collapsed."""
    return " ".join(html.fromstring(response.text).text_content().split())


def create_user(deployment, *group_names):
    """Return the name of a new user with ADMIN_PASSWORD. A member of any group is staff."""
    username, hasher = make_unique_name("user"), PBKDF2PasswordHasher()
    password_hash = hasher.encode(ADMIN_PASSWORD, hasher.salt())
    columns = "username, password, is_staff, first_name, last_name, email, is_superuser, is_active, date_joined"
    values = "?, ?, ?, '', '', '', false, true, '2020-01-01'"
    sql = f"INSERT INTO auth_user ({columns}) VALUES ({values})"
    deployment.execute_sql(sql, username, password_hash, bool(group_names))
    for group_name in group_names:
        select_ids = "SELECT u.id, g.id FROM auth_user u, auth_group g WHERE u.username = ? AND g.name = ?"
        deployment.execute_sql(f"INSERT INTO auth_user_groups (user_id, group_id) {select_ids}", username, group_name)
    return username
