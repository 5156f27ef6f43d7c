"""User-facing errors. The API renders them as RFC 9457 problem details; admin and commands show the message."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from http import HTTPStatus
from typing import Any

from django.core.exceptions import TooManyFieldsSent

from agent_reach.wire.types import HTTP_STATUS_BY_CODE, Delivered, ProblemDetails

logger = logging.getLogger(__name__)


class Problem(Exception):
    """An error with a stable `code`, and a `detail` that tells the user what to do.

    If `detail` could quote a payload, `log_detail` is a version that does not. `extensions` are RFC 9457 extension
    members.
    """

    def __init__(
        self,
        code: str,
        detail: str,
        *,
        delivered: Delivered = "no",
        retry_after_seconds: float | None = None,
        log_detail: str | None = None,
        **extensions: Any,
    ) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.delivered = delivered
        self.retry_after_seconds = retry_after_seconds
        self.log_detail = log_detail or detail
        self.extensions = extensions

    @property
    def status(self) -> int:
        return HTTP_STATUS_BY_CODE[self.code]

    def to_problem_details(self, trace_id: str) -> ProblemDetails:
        title = HTTPStatus(self.status).phrase
        return ProblemDetails(title, self.status, self.code, self.detail, self.delivered, trace_id, **self.extensions)


class ValidationError(Problem):
    """Invalid input. `field` is a dotted path, or empty if the error applies to the whole input."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__("invalid_request", f"{field}: {message}" if field else message, field=field or None)
        self.field = field
        self.message = message


def find_similar_names(query: str, known_names: Iterable[str]) -> list[str]:
    """Return up to five of `known_names` that `query` may be a misspelling of, most likely first."""
    sorted_names = sorted(known_names)
    query_words = set(query.split("_"))
    overlapping_names = [name for name in sorted_names if query_words & set(name.split("_"))]
    return list(dict.fromkeys(get_close_matches(query, sorted_names) + overlapping_names))[:5]


@contextmanager
def prefix_error_path(path: str) -> Iterator[None]:
    """Prepend `path` to the field of a ValidationError raised in the block."""
    try:
        yield
    except ValidationError as error:
        raise ValidationError(".".join(filter(None, (path, error.field))), error.message) from None


def convert_to_problem(error: Exception) -> Problem:
    """Return the Problem to report for `error`. An unexpected exception is logged, and becomes `internal_error`."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, TooManyFieldsSent):
        return Problem("invalid_request", "The query string has too many parameters.")
    logger.error("Unhandled exception in an API request", exc_info=error)
    return Problem(
        "internal_error", "Internal error in the relay. See the relay's log for the cause.", delivered="unknown"
    )
