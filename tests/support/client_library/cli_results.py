"""Checks on the output and the side effects of the `agent-reach` command."""

import json
import re
from typing import NamedTuple

EXIT_CODES_WITHOUT_ERROR_MESSAGE = 0, 9, 141
SMOKE_COLLECTIONS = "endpoints", "capabilities", "capability-requests", "keys", "tools", "subscriptions", "dead-letters"


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    def assert_exit_code(self, expected_code):
        """Also check that an error is one line, and that the output has no control characters."""
        assert self.exit_code == expected_code, self
        assert len(self.stderr.splitlines()) == (0 if expected_code in EXIT_CODES_WITHOUT_ERROR_MESSAGE else 1), self
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", self.stdout + self.stderr)
        return self

    def json(self):
        return json.loads(self.stdout)

    def split_rows(self):
        return [line.split() for line in self.stdout.splitlines()]


def list_smoke_resources(admin):
    """Return what `agent-reach smoke` has created on the relay and not deleted."""
    rows = [row for name in SMOKE_COLLECTIONS for row in admin.get(f"/api/{name}?limit=1000")["results"]]
    return [row for row in rows if "smoke_" in str(row)]
