"""All CLI output. Control characters are escaped, so text from an agent or a relay cannot control the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

NO_WRAP_WIDTH = 10_000

# Control characters, line separators, bidirectional marks, and surrogates, which cannot be encoded.
_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unsafe_characters(text: str) -> str:
    """Replace unsafe characters with JSON escapes, which preserve the value of a JSON string."""
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def print_line(text: str) -> None:
    print(escape_unsafe_characters(text), flush=True)


def print_error(text: str) -> None:
    print(f"agent-reach: {escape_unsafe_characters(text)}", file=sys.stderr)


def print_json(value: Any, indent: int | None = None) -> None:
    lines = json.dumps(value, ensure_ascii=False, indent=indent).split("\n")
    print("\n".join(map(escape_unsafe_characters, lines)), flush=True)


def make_cell(*lines: object, style: str = "") -> Text:
    return Text("\n".join(escape_unsafe_characters(str(line)) for line in lines), style)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Text]]) -> None:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else NO_WRAP_WIDTH)
    with console.capture() as capture:  # on a broken pipe, rich would exit with its own exit code
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()), flush=True)
