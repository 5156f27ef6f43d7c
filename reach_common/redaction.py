"""Redaction of secrets. Upstream text and URLs pass through it before they reach a caller, a log or the journal."""

import json
import re
from collections.abc import Iterator
from enum import Enum
from os.path import commonprefix
from typing import Any, TypeVar

from msgspec import Raw

from reach_common.secret_forms import MIN_DISTINCTIVE_LENGTH, Secret, Secrets, is_credential_name, is_placeholder

T = TypeVar("T")

HIDDEN = "(hidden)"
CHANGED = "(changed)"
# The shortest start of a secret that is redacted: anywhere, and at the end of a text that is long enough for the relay
# to have truncated it. MIN_DISTINCTIVE_LENGTH applies before an ellipsis and at the end of any other text.
MIN_FRAGMENT_LENGTH, MIN_TRUNCATED_LENGTH = 12, 3
LONG_TEXT_LENGTH = 16 * 1024
# A longer error is redacted as a result, which costs far less for each byte. It must exceed the size of an error body
# that the relay has truncated to 64 KiB and then encoded as JSON, since that may end with the start of a secret.
MAX_ERROR_LENGTH = 1024 * 1024

_JSON_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_JSON_SCALAR = re.compile(_JSON_STRING + rb"|-?[0-9][0-9.eE+-]*+")
_JSON_CHUNK = re.compile(rb'(?:%s|[^",]++|,){1,256}+' % _JSON_STRING)  # never ends inside a scalar
_ESCAPED_ALPHANUMERIC = re.compile(rb"\\u00(?:3[0-9]|[46][1-9A-Fa-f]|[57][0-9Aa])")
_TRUNCATION = re.compile(r"\Z|\.\.\.|…")
_WHOLE_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://\S+")
_URL_IN_TEXT = re.compile(r'/[^\s"<>]*')  # from the first slash, since exceptions also quote a bare path and query
_USERINFO = re.compile(r"(?:(?<=//)|(?<=/\\/))[^/?#]+(?=@)")
_QUERY_ITEM = re.compile(r"(?:^|(?<=&))([^&=]*=)?([^&]+)")
_AUTHORIZATION = re.compile(r"(?i)(authorization\W{1,8}(?:bearer|basic) )(?=\S*[0-9=])[A-Za-z0-9._~+/=-]{8,}")


class TextKind(Enum):
    """The purpose of a text, which decides how much of it is redacted."""

    RESULT = "result"  # only the known secrets that cannot occur by chance
    ERROR = "error"  # an upstream's error body: also short and truncated secrets, and the credentials in any URL
    DIAGNOSTIC = "diagnostic"  # a reason, a log record, the journal or a page: also all query values of any URL


def redact_secrets(value: T, secrets: Secrets = (), kind: TextKind = TextKind.DIAGNOSTIC) -> T:
    """Return `value` with each secret replaced by HIDDEN.

    `value` is a string, encoded JSON as Raw, or a dict or list of those. Other values are returned unchanged.
    """
    if kind is TextKind.ERROR and isinstance(value, Raw | str) and len(value) > MAX_ERROR_LENGTH:
        kind = TextKind.RESULT
    redacted: Any = value
    if isinstance(value, Raw):
        if kind is not TextKind.RESULT or (secrets and may_contain_secret(bytes(value), secrets)):
            redacted = Raw(_JSON_CHUNK.sub(lambda chunk: _redact_chunk(chunk[0], secrets, kind), bytes(value)))
    elif isinstance(value, str):
        redacted = _redact_text(value, secrets, kind)
    elif isinstance(value, dict):
        redacted = {
            redact_secrets(name, secrets, kind): redact_secrets(item, secrets, kind) for name, item in value.items()
        }
    elif isinstance(value, list | tuple):
        redacted = [redact_secrets(item, secrets, kind) for item in value]
    return redacted  # type: ignore[no-any-return]


def redact_changes(changes: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Redact the journal's `{field: [before, after]}`. If only a secret differs, `after` has CHANGED in its place."""
    redacted = {}
    for field, (before, after) in changes.items():
        redacted_before, redacted_after = redact_secrets(before), redact_secrets(after)
        if before != after and redacted_before == redacted_after:
            redacted_after = json.loads(json.dumps(redacted_after).replace(HIDDEN, CHANGED))
        redacted[field] = [redacted_before, redacted_after]
    return redacted


def may_contain_secret(data: bytes, secrets: Secrets) -> bool:
    """Return False if no secret is in the result `data`. It only scans, so a clean result is never parsed."""
    candidates = [secret for secret in secrets if secret.applies_to_results]
    has_backslash = b"\\" in data
    if not (candidates and has_backslash and _ESCAPED_ALPHANUMERIC.search(data)):
        candidates = [secret for secret in candidates if secret.anchor in data]
    forms = [form for secret in candidates for form in secret.forms]
    if any(_encode_utf8(form) in data for form in forms):
        return True
    if not (forms and has_backslash):
        return False
    try:
        text = _unescape_json(data)
    except ValueError:  # a streamed event need not be JSON
        return True
    return any(form in text for form in forms)


def _unescape_json(data: bytes) -> str:
    """Decode the escapes of all strings in `data` in one pass, by reading the whole of it as one JSON string."""
    content = data.replace(b"\\\\", b"\\u005c").replace(b'\\"', b'"').replace(b'"', b'\\"')
    text: str = json.loads(f'"{content.decode(errors="replace")}"', strict=False)
    return text


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _redact_chunk(chunk: bytes, secrets: Secrets, kind: TextKind) -> bytes:
    """Redact consecutive JSON tokens. Only the chunks of a result that have a secret are read scalar by scalar."""
    if kind is TextKind.RESULT and not may_contain_secret(chunk, secrets):
        return chunk
    return _JSON_SCALAR.sub(lambda scalar: _redact_scalar(scalar[0], secrets, kind), chunk)


def _redact_scalar(scalar: bytes, secrets: Secrets, kind: TextKind) -> bytes:
    """Redact one JSON string or number. If it has no secret, it keeps its exact bytes."""
    if not scalar.startswith(b'"'):
        is_secret = any(
            _is_applicable(secret, kind) and not secret.prefix and _encode_utf8(secret.value) == scalar
            for secret in secrets
        )
        return json.dumps(HIDDEN).encode() if is_secret else scalar
    if kind is TextKind.RESULT and not may_contain_secret(scalar, secrets):
        return scalar
    text = json.loads(scalar.decode(errors="replace"), strict=False)
    redacted = _redact_text(text, secrets, kind)
    return scalar if redacted == text else json.dumps(redacted).encode()


def _is_applicable(secret: Secret, kind: TextKind) -> bool:
    if kind is TextKind.RESULT:
        return secret.applies_to_results
    # Diagnostics are mostly the relay's own sentences, where a redacted word would reveal a short secret.
    return kind is TextKind.ERROR or secret.is_distinctive


def _redact_text(text: str, secrets: Secrets, kind: TextKind) -> str:
    spans = [span for secret in secrets if _is_applicable(secret, kind) for span in _find_secret(text, secret, kind)]
    if spans:
        pieces, position = [], 0
        for start, end in sorted(spans):
            if start >= position:
                pieces += [text[position:start], HIDDEN]
            position = max(position, end)
        text = "".join([*pieces, text[position:]])
    if kind is TextKind.RESULT:
        return text
    if _WHOLE_URL.fullmatch(text):
        return _redact_url(text, kind)
    if "?" in text or "@" in text:
        text = _URL_IN_TEXT.sub(lambda url: _redact_embedded_url(url[0], kind), text)
    return _AUTHORIZATION.sub(rf"\1{HIDDEN}", text)


def _find_secret(text: str, secret: Secret, kind: TextKind) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each occurrence of `secret` in `text`."""
    for form in secret.forms:
        if len(secret.value) < MIN_DISTINCTIVE_LENGTH:
            yield from _find_word(text, secret.prefix, form)
            continue
        may_be_truncated = kind is not TextKind.RESULT and not secret.prefix
        needle = form[:MIN_DISTINCTIVE_LENGTH] if may_be_truncated else secret.prefix + form
        end = 0
        while (start := text.find(needle, end)) >= 0:
            end = start + len(needle)
            if not may_be_truncated:
                yield start + len(secret.prefix), end
                continue
            end = start + len(commonprefix([form, text[start : start + len(form)]]))  # noqa: RUF071 - not a path
            if end - start >= min(len(form), MIN_FRAGMENT_LENGTH) or _TRUNCATION.match(text, end):
                yield start, end
            else:
                end = start + 1
        if may_be_truncated and len(text) >= LONG_TEXT_LENGTH:
            lengths = range(MIN_TRUNCATED_LENGTH, MIN_DISTINCTIVE_LENGTH)
            yield from ((len(text) - length, len(text)) for length in lengths if text.endswith(form[:length]))


def _find_word(text: str, prefix: str, word: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of `word` after `prefix`, where they are not part of a longer word."""
    if prefix + word in text:
        pattern = rf"(?:(?<![A-Za-z0-9])|(?<=%..)){re.escape(prefix)}({re.escape(word)})(?![A-Za-z0-9])"
        yield from (match.span(1) for match in re.finditer(pattern, text))


def _redact_embedded_url(text: str, kind: TextKind) -> str:
    """Redact a URL in a sentence, whose closing punctuation is not part of it."""
    length = len(text.rstrip(".,;:')]\\"))
    if text.endswith((HIDDEN, CHANGED), 0, length + 1):
        length += 1
    return _redact_url(text[:length], kind) + text[length:]


def _redact_url(url: str, kind: TextKind) -> str:
    def redact_item(item: re.Match[str]) -> str:
        name, value = item[1] or "", item[2]
        if kind is TextKind.ERROR:  # it may be a link for the caller to follow
            is_secret = is_credential_name(name)
        else:
            is_secret = bool(name) or (len(value) >= MIN_DISTINCTIVE_LENGTH and not value.endswith("="))
        return name + HIDDEN if is_secret and value != CHANGED and not is_placeholder(value) else item[0]

    address, separator, query = _USERINFO.sub(HIDDEN, url).partition("?")
    return address + separator + _QUERY_ITEM.sub(redact_item, query)
