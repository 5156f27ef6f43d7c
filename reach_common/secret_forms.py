"""Which strings are secrets, and the encoded forms in which an upstream may echo one.

Forms are literal strings. An agent chooses both its token and its responses, so a regular expression that is built
from a long secret would let it stall the relay.
"""

import html
import json
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote, unquote_plus

MIN_DISTINCTIVE_LENGTH = 8  # a shorter string is likely to occur in a text by chance
MIN_NAMED_LENGTH = 6  # of a credential parameter that is redacted as `name=value`; shorter ones are like `code=EUR`

_CREDENTIAL_NAME = re.compile(
    "^(key|code|sig|auth|pass|pwd|appid)$"
    "|(token|secret|password|passwd|passcode|signature|credentials?|authorization|jwt|hmac)$"
    "|(api|app|access|auth|client|consumer|functions?|license|private|secret|subscription|user)key$"
)
_RANDOM_RUN = re.compile("[A-Za-z0-9]{16,}")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")
# The characters that Go, Gson and .NET write as \u escapes, each with the format of the code point.
_JSON_DIALECTS = (("<>&", "04x"), ("<>&='", "04x"), ("<>&+'`", "04X"))


class Secret:
    """A string to redact. Its forms are computed on first use, since most secrets are never echoed."""

    def __init__(self, value: str, *, prefix: str = "", applies_to_results: bool = True) -> None:
        """With `prefix`, `value` is redacted only where it follows that text."""
        self.value, self.prefix = value, prefix
        self.is_distinctive = len(prefix + value) >= MIN_DISTINCTIVE_LENGTH
        self.applies_to_results = applies_to_results and self.is_distinctive

    @cached_property
    def anchor(self) -> bytes:
        """The longest run of ASCII letters and digits in `value`, which every form contains."""
        return max(re.findall(rb"[A-Za-z0-9]+", self.value.encode(errors="replace")), key=len, default=b"")

    @cached_property
    def forms(self) -> frozenset[str]:
        """`value` as it is, percent-encoded and HTML-escaped, each also as the content of a JSON string."""
        forms = {self.value, html.escape(self.value), html.escape(self.value, quote=False)}
        forms.update(_encode_percent(self.value.encode(errors="replace")))
        return frozenset(forms.union(*map(_escape_json, forms)))


Secrets = tuple[Secret, ...]


def collect_token_secrets(token: str | None) -> Secrets:
    """Return the secrets of a token, key or password. A short one is still recognizable after `Bearer`."""
    if not token:
        return ()
    secret = Secret(token)
    return (secret,) if secret.is_distinctive else (secret, Secret(token, prefix="Bearer "))


def collect_url_secrets(url: str) -> Secrets:
    """Return the secrets in the userinfo and the query of a URL that the relay connects to."""
    address, _, query = url.partition("?")
    secrets: list[Secret] = []
    if userinfo := address.partition("//")[2].partition("/")[0].rpartition("@")[0]:
        username, _, password = map(unquote, userinfo.partition(":"))
        secrets += [Secret(password), Secret(encode_basic_credentials(username, password))] if password else []
    for name, value in split_query(query.partition("#")[0]):
        for spelling in {value, unquote(value), unquote_plus(value)} if value and not is_placeholder(value) else ():
            secrets += _collect_parameter_secrets(name, spelling)
    return tuple(secrets)


def collect_endpoint_secrets(token: str | None, *urls: str) -> Secrets:
    return collect_token_secrets(token) + tuple(secret for url in set(urls) for secret in collect_url_secrets(url))


def split_query(query: str) -> Iterator[tuple[str, str]]:
    """Yield each parameter's name and value, undecoded. An item with no `=` is a value with an empty name."""
    for item in query.split("&"):
        name, separator, value = item.partition("=")
        yield (name, value) if separator else ("", item)


def is_credential_name(parameter_name: str) -> bool:
    return bool(_CREDENTIAL_NAME.search(re.sub("^amp;|[^a-z]", "", parameter_name.lower())))


def is_placeholder(value: str) -> bool:
    """Return whether a query value is a tool's `{argument}`."""
    return bool(_PLACEHOLDER.fullmatch(value))


def encode_basic_credentials(username: str, password: str) -> str:
    return b64encode(f"{username}:{password}".encode(errors="replace")).decode()


def _collect_parameter_secrets(name: str, value: str) -> list[Secret]:
    """Return the secrets of one query parameter.

    A value such as `json` or `gpt-4o-mini` is legitimate in results, so only a value that looks like a credential is
    redacted there.
    """
    is_random = any(not (run.isalpha() or run.isdigit()) for run in _RANDOM_RUN.findall(value))
    is_credential = is_credential_name(name) or (is_random and not name)
    secrets = []
    if len(value) >= MIN_DISTINCTIVE_LENGTH or is_credential:
        secrets.append(Secret(value, applies_to_results=is_credential))
    if name and not is_credential:
        secrets.append(Secret(value, prefix=f"{name}=", applies_to_results=is_random))
    elif is_credential and MIN_NAMED_LENGTH <= len(value) < MIN_DISTINCTIVE_LENGTH:
        secrets.append(Secret(value, prefix=f"{name}="))
    return secrets


def _encode_percent(value: bytes) -> Iterable[str]:
    """Return the percent-encodings of `value`. Encoders differ in their safe characters and hexadecimal case."""
    forms = {quote_plus(value), *(quote(value, safe) for safe in ("", "/", "!*'()", "!*'();/?:@&=+$,#"))}
    lowercase_forms = {re.sub("%..", lambda escape: escape[0].lower(), form) for form in forms}
    return {*forms, *lowercase_forms, quote(quote(value, ""), "")}


def _escape_json(value: str) -> Iterator[str]:
    for escaped in {json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]}:
        yield escaped
        yield escaped.replace("/", "\\/")
        for characters, code_format in _JSON_DIALECTS:
            yield escaped.translate({ord(character): f"\\u{ord(character):{code_format}}" for character in characters})
