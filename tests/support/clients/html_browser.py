"""A browser that runs no script: it follows the links and submits the forms of the HTML that a relay returns."""

import re
from http.cookies import SimpleCookie
from urllib.parse import urlencode, urljoin

from lxml import html
from urllib3 import encode_multipart_formdata

from tests.support.environment import ADMIN_PASSWORD

SELECTOR_PATTERN = re.compile(r"""\.(?P<css_class>[\w-]+)|\#(?P<id>[\w-]+)|\[(?P<name>[\w-]+)(="(?P<value>.*?)")?\]""")


class HtmlBrowser:
    """One tab. It keeps cookies and follows redirects. `path`, `status` and `html` describe the current page."""

    def __init__(self, relay, session_id=None):
        self.api = relay.with_api_key(None)
        self.cookies = SimpleCookie({"reach_session": session_id} if session_id else {})
        self.path, self.status, self.html = "/", None, ""
        self._document = self._last_submission = None
        self._entered_values = {}

    @property
    def text(self):
        """The page's text, with whitespace collapsed."""
        return _read_text(self._document)

    def log_in(self, username="admin", password=ADMIN_PASSWORD):
        self.open("/login/").fill(username=username, password=password).click_button("Log in")
        assert self.path == "/", self.text
        return self

    def open(self, path, headers=None):
        return self._load_page("GET", path, None, headers or {})

    def select(self, selector):
        """Return the elements that match a CSS selector of tags, classes, ids, attributes and descendants."""
        return self._document.xpath(_translate_selector(selector))

    def get_texts(self, selector):
        return [_read_text(element) for element in self.select(selector)]

    def get_text(self, selector):
        """Return the text of the only element that matches `selector`."""
        texts = self.get_texts(selector)
        assert len(texts) == 1, f"{selector} matches {texts} in: {self.text}"
        return texts[0]

    def get_attributes(self, name):
        return [element.get(name) for element in self.select(f"[{name}]")]

    def get_value(self, field_name):
        (field,) = self.select(f'[name="{field_name}"]')
        return (field.value or "").removeprefix("\n")  # a browser ignores a textarea's first newline

    def get_labels(self):
        """Return the accessible name of each visible form field, by field name. It is "" if the field has none."""
        fields = self._document.xpath("(//input[not(@type='hidden' or @type='submit')] | //select | //textarea)[@name]")
        return {field.name: _read_label(field) for field in fields}

    def fill(self, **values):
        """Enter values by field name. None clears a checkbox, and a `(file_name, content)` tuple is an upload."""
        labels = self.get_labels()
        for name, value in values.items():
            fields = [field for field in self.select(f'[name="{name}"]') if field.get("disabled") is None]
            assert fields, f"{self.path} has no enabled field {name}"
            assert labels.get(name), f"{self.path} has no label for the field {name}"
            if fields[0].tag == "select":
                options = fields[0].iter("option")
                (value,) = [option.get("value") for option in options if value in (option.get("value"), option.text)]
            self._entered_values[name] = value
        return self

    def click_link(self, label, within="body"):
        return self.open(urljoin(self.path, self._find_by_label(self.select(f"{within} a"), label).get("href")))

    def click_button(self, label, within="body"):
        buttons = self.select(f"{within} button") + self.select(f'{within} input[type="submit"]')
        button = self._find_by_label(buttons, label)
        form = self.select(f"#{button.get('form')}")[0] if button.get("form") else next(button.iterancestors("form"))
        fields = _collect_fields(form, self._entered_values)
        if button.get("name"):
            fields.append((button.get("name"), button.get("value", "")))
        path = urljoin(self.path, button.get("formaction") or form.get("action", ""))
        if form.method == "GET":
            return self.open(f"{path.partition('?')[0]}?{urlencode(fields)}")
        self._last_submission = path, fields, form.get("enctype") == "multipart/form-data"
        return self.resubmit()

    def post(self, path, /, **fields):
        """Post `fields` without a form. The CSRF token identifies no rendering, so the relay does not deduplicate."""
        fields["csrfmiddlewaretoken"] = self.cookies["reach_csrf"].value
        self._last_submission = path, fields, False
        return self.resubmit()

    def resubmit(self):
        """Post the last form again, as a reload does. A multipart body gets a new boundary."""
        path, fields, is_multipart = self._last_submission
        if is_multipart:
            body, content_type = encode_multipart_formdata(fields)
        else:
            body, content_type = urlencode(fields), "application/x-www-form-urlencoded"
        origin = self.api.transport.origin
        headers = {"Content-Type": content_type, "Origin": origin, "Referer": origin + self.path}
        return self._load_page("POST", path, body, headers)

    def _find_by_label(self, elements, label):
        for element in elements:
            if label in (element.get("aria-label"), _read_text(element) or element.get("value")):
                return element
        raise AssertionError(f"{self.path} has no link or button {label!r}: {self.text}")

    def _load_page(self, method, path, body, headers):
        path = path.removeprefix(self.api.transport.origin).partition("#")[0]
        cookie_header = "; ".join(f"{name}={cookie.coded_value}" for name, cookie in self.cookies.items())
        response = self.api.request(method, path, body, {"Cookie": cookie_header, **headers})
        for header in response.headers.getlist("Set-Cookie"):
            self.cookies.load(header)
        if response.status in (301, 302):
            return self.open(urljoin(path, response.headers["Location"]))
        self.path, self.status, self.html = path, response.status, response.text
        self._document, self._entered_values = html.document_fromstring(self.html or "<p>"), {}
        return self


def _read_text(element):
    return " ".join(element.text_content().split())


def _read_label(field):
    """Return the `aria-label` of `field`, or else the text of its `label` element without the trailing colon."""
    labels = field.xpath("//label[@for=$id] | ancestor::label", id=field.get("id", ""))
    label_texts = [text for label in labels for text in label.xpath("text() | img/@alt")]
    return field.get("aria-label") or " ".join("".join(label_texts).split()).removesuffix(":")


def _collect_fields(form, entered_values):
    """Return the (name, value) pairs that a browser would submit for `form`."""
    textarea_names = {textarea.name for textarea in form.iter("textarea")}
    fields = [
        (name, value.removeprefix("\n") if name in textarea_names else value)
        for name, value in form.form_values()
        if name not in entered_values
    ]
    fields += [(name, value) for name, value in entered_values.items() if name in form.inputs and value is not None]
    return [(name, value.replace("\n", "\r\n") if name in textarea_names else value) for name, value in fields]


def _translate_selector(selector):
    """Return the XPath expression for `selector`."""

    def translate_condition(match):
        if match["css_class"]:
            return f"[contains(concat(' ', @class, ' '), ' {match['css_class']} ')]"
        if match["id"]:
            return f"[@id='{match['id']}']"
        return f"[@{match['name']}]" if match["value"] is None else f"[@{match['name']}='{match['value']}']"

    steps = (SELECTOR_PATTERN.sub(translate_condition, step) for step in selector.split())
    return "".join(f"//*{step}" if step.startswith("[") else f"//{step}" for step in steps)
