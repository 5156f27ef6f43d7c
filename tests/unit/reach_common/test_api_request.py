"""The body size limit of ApiRequest."""

import asyncio

import pytest

from reach_common.errors import Problem
from reach_common.http.asgi import ApiRequest
from reach_common.services import SCOPE_KEY, Services


@pytest.mark.parametrize(("max_bytes", "expected_limit"), [(64 * 2**10, "64 KiB"), (16 * 2**20, "16 MiB")])
def test_too_large_error_names_the_limit_that_applied(max_bytes, expected_limit):
    headers = [(b"content-length", b"%d" % (max_bytes + 1))]
    scope = {SCOPE_KEY: Services(), "method": "POST", "path": "/", "headers": headers}
    with pytest.raises(Problem, match=expected_limit) as raised:
        asyncio.run(ApiRequest(scope, receive=None, send=None).read_body(max_bytes))
    assert raised.value.code == "too_large"
