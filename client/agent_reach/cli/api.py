"""Relay API helpers that the subcommands share."""

import re
from argparse import ArgumentTypeError
from typing import Any

from agent_reach import Client
from agent_reach.pagination import iterate_rows


def parse_name(text: str) -> str:
    """Validate an argument that becomes a URL path segment."""
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._:@-]*", text):
        raise ArgumentTypeError(f"invalid name {text!r}: expected letters, digits and . _ : @ -")
    return text


def fetch_all_pages(client: Client, path: str) -> list[dict[str, Any]]:
    """Return the rows of every page of the list at `path`."""
    return list(iterate_rows(lambda offset: client.api("GET", f"{path}?offset={offset}")))
