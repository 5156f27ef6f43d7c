"""Loads a YAML or JSON document as plain JSON values, and reports errors with their line numbers."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from agent_reach.wire import json_validation
from reach_common.documents import yaml_codec
from reach_common.errors import Problem, ValidationError

_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")


class Document:
    def __init__(self, text: str | bytes, name: str, max_bytes: int) -> None:
        """Parse `text` into `values`, which is None for an empty document. Raise Problem if it is invalid.

        `name` identifies the document in error messages.
        """
        self.name = name
        if len(text) > max_bytes:
            raise Problem("too_large", f"{name} is larger than {max_bytes // 2**20} MiB.")
        self._text = self._decode_text(text).removeprefix("\ufeff")
        self._looks_like_json = self._text.lstrip().startswith("{")
        self.values: Any = self._try_parse_json() or self._parse_yaml()

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the document's name and the field's line number to a ValidationError raised in the block."""
        try:
            yield
        except ValidationError as error:
            line = yaml_codec.find_field_line(self._text, error.field)
            raise Problem(error.code, f"{self.name}, line {line}: {error.detail}", **error.extensions) from None

    def _decode_text(self, text: str | bytes) -> str:
        try:
            return text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise self._build_parse_error(line, f"not valid YAML in UTF-8: {error.reason}. Save it as UTF-8") from None

    def _try_parse_json(self) -> Any:
        """Parse the text as JSON, or return None to fall back to the YAML parser, which reports line numbers."""
        if self._looks_like_json:
            with suppress(ValueError, msgspec.DecodeError):
                values = msgspec.json.decode(json_validation.check_encoding_and_depth(self._text.encode()))
                # msgspec accepts duplicate keys. A duplicate shows as a missing colon in the re-encoded values.
                colon_count = sum(map(self._text.count, (":", "\\u003a", "\\u003A")))
                if msgspec.json.encode(values).count(b":") == colon_count:
                    return values
        return None

    def _parse_yaml(self) -> Any:
        summary = "not valid YAML or JSON" if self._looks_like_json else "not valid YAML"
        if match := _CONTROL_CHARACTER.search(self._text):
            line = self._text.count("\n", 0, match.start()) + 1
            raise self._build_parse_error(line, f"{summary}: it has the control character U+{ord(match[0]):04X}")
        try:
            return yaml_codec.load_yaml(self._text)
        except yaml_codec.YamlError as error:
            raise self._build_parse_error(error.line, f"{summary}: {error.cause}") from None

    def _build_parse_error(self, line: int, cause: str) -> Problem:
        return Problem("invalid_request", f"{self.name}, line {line}: {cause}.")


def read_bounded_file(path: Path, max_bytes: int) -> bytes:
    """Read at most `max_bytes` + 1 bytes, which is enough for `Document` to detect an oversized file."""
    try:
        with path.open("rb") as file:
            return file.read(max_bytes + 1)
    except OSError as error:
        raise Problem("invalid_request", f"Cannot read {path}: {error.strerror}.") from None
