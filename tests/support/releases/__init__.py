"""The database dump of each release, and the code that creates and verifies its data."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.seed", f"{__name__}.verify")
