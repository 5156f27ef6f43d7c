"""Unit tests use no database, socket or process."""

import pytest
from django.db.backends.base.base import BaseDatabaseWrapper

from tests.support.deployments.deployment import deactivate_deployment


@pytest.fixture(autouse=True)
def _forbid_database(monkeypatch):
    def fail_test(_):
        pytest.fail("A unit test used the database. Move it to tests/integration.")

    deactivate_deployment()
    monkeypatch.setattr(BaseDatabaseWrapper, "ensure_connection", fail_test)
