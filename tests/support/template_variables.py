"""Detects template variables that do not resolve. Django renders one as empty, and only logs it at DEBUG level."""

import logging
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.environment import REPOSITORY_ROOT

TEMPLATE_DIRECTORY = REPOSITORY_ROOT / "templates"
OPTIONAL_VARIABLES = {
    "admin/toolbox/import.html": {"imported"},
    "registry/routing_preview.html": {"preview.message"},
    "console/base.html": {"user.is_authenticated", "messages"},  # the 503 page is rendered without a request
    "console/partials/pagination.html": {"anchor"},
    "console/partials/tab.html": {"has_subpages"},
}


class UnresolvedVariableFilter(logging.Filter):
    """Collects "template: variable" for the project's templates. Those of Django's admin rely on undefined names."""

    def __init__(self):
        super().__init__()
        self.unresolved_variables = set()

    def filter(self, record):
        """Drop every record, so that no handler formats its traceback."""
        if record.funcName == "_resolve_lookup":
            self._add_variable(record)
        return False

    def _add_variable(self, record):
        # The record names only the page's template and one segment of the variable, so read both from the stack.
        lookup_frame = record.exc_info[2].tb_frame
        variable = lookup_frame.f_locals["self"].var
        frames = (frame for frame, _ in traceback.walk_stack(lookup_frame))
        node = next(frame.f_locals["self"] for frame in frames if frame.f_code.co_name == "render_annotated")
        is_project_template = Path(node.origin.name).is_relative_to(TEMPLATE_DIRECTORY)
        if is_project_template and variable not in OPTIONAL_VARIABLES.get(node.origin.template_name, ()):
            self.unresolved_variables.add(f"{node.origin.template_name}: {variable}")


@contextmanager
def collect_unresolved_variables():
    """Yield a set that collects the unresolved variables of every thread. An enclosing collector gets none of them."""
    logger, log_filter = logging.getLogger("django.template"), UnresolvedVariableFilter()
    level, filters = logger.level, logger.filters
    logger.filters = [log_filter]
    logger.setLevel(logging.DEBUG)
    try:
        yield log_filter.unresolved_variables
    finally:
        logger.setLevel(level)
        logger.filters = filters


@pytest.fixture(autouse=True)
def assert_template_variables_resolve():
    with collect_unresolved_variables() as unresolved_variables:
        yield
    assert not unresolved_variables, f"Unresolved template variables: {sorted(unresolved_variables)}"
