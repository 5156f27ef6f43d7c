"""Reads a payload argument. The JSON is validated but not re-encoded, so numbers keep their precision."""

import json
import os
import sys
from pathlib import Path

import msgspec

from agent_reach.cli.exit_codes import CommandError, ExitCode


def read_payload(argument: str) -> msgspec.Raw:
    """Return the JSON in `argument`, which is a literal, `@FILE`, or `-` for stdin."""
    if argument == "-":
        return _validate_json(sys.stdin.buffer.read(), "Standard input")
    if not argument.startswith("@"):
        return _validate_json(
            os.fsencode(argument), "The payload", """ Quote it for the shell, as '{"text": "hello"}'."""
        )
    try:
        return _validate_json(Path(argument[1:]).read_bytes(), argument[1:])
    except OSError as error:
        raise CommandError(ExitCode.USAGE, f"Cannot read {argument[1:]}: {error.strerror}.") from None


def _validate_json(data: bytes, source: str, hint: str = "") -> msgspec.Raw:
    try:
        text = data.decode(json.detect_encoding(data))
        json.loads(text, parse_int=str)  # its errors include the line and column
        return msgspec.Raw(msgspec.json.format(text.encode(), indent=-1))
    except (ValueError, RecursionError) as error:
        raise CommandError(ExitCode.USAGE, f"{source} is not valid JSON: {error}.{hint}") from None
