"""Exit codes, and the exception that ends a command with one."""

from enum import IntEnum
from typing import Any

import agent_reach
from agent_reach import ReachError


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    ACCESS_DENIED = 3
    NOT_FOUND = 4
    INVALID = 5
    AGENT_FAILED = 6
    TIMEOUT = 7
    UNAVAILABLE = 8
    UNHEALTHY = 9
    INTERRUPTED = 130
    CLOSED_PIPE = 141


_EXIT_CODE_BY_ERROR_CLASS = {
    agent_reach.AccessDenied: ExitCode.ACCESS_DENIED,
    agent_reach.NoProvider: ExitCode.NOT_FOUND,
    agent_reach.InvalidRequest: ExitCode.INVALID,
    agent_reach.Rejected: ExitCode.INVALID,
    agent_reach.AgentFailed: ExitCode.AGENT_FAILED,
    agent_reach.ReachTimeout: ExitCode.TIMEOUT,
    agent_reach.Unavailable: ExitCode.UNAVAILABLE,
}


class CommandError(Exception):
    """A failed command. `problem` has the format of the relay's error responses, even for a local failure."""

    def __init__(self, exit_code: ExitCode, detail: str, extra_fields: dict[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.exit_code = exit_code
        self.problem = {"code": exit_code.name.lower(), **(extra_fields or {}), "detail": detail}

    @classmethod
    def from_reach_error(cls, error: ReachError, hint: str = "") -> "CommandError":
        exit_code = (
            ExitCode.NOT_FOUND
            if error.code == "not_found"
            else _EXIT_CODE_BY_ERROR_CLASS.get(type(error), ExitCode.FAILED)
        )
        extra_fields = error.problem | {"code": error.code, "delivered": error.delivered}
        return cls(exit_code, f"{error} {hint}".strip(), extra_fields)
