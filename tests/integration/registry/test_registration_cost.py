from django.db import connection
from django.test.utils import CaptureQueriesContext

from agent_reach.wire.types import Registration
from registry.actions.capabilities import get_or_create_capability
from registry.actions.endpoints import register_endpoint
from registry.auth.grants import Grants
from registry.auth.key_cache import Caller
from registry.models import ApiKey


def test_query_count_of_a_registration_does_not_grow_with_the_fleet(db):
    api_key = ApiKey.objects.create(name="fleet", role="agent", grants={"provides": ["ocr"]})
    caller = Caller(api_key.name, api_key.role, Grants(), api_key.pk)
    get_or_create_capability("ocr", "user admin")

    def count_queries(index):
        with CaptureQueriesContext(connection) as queries:
            register_endpoint(Registration(f"agent-{index}", ["ocr", "unapproved"], url="http://127.0.0.1:1/"), caller)
        return len(queries)

    count_queries(0)  # also creates the capability request and the usage row
    assert len({count_queries(index) for index in range(1, 20)}) == 1
