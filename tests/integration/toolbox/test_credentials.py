import json
from base64 import b64encode
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest
from aiohttp import web
from django.core.management import call_command

from routing.transports.agent_protocol import MAX_ERROR_BYTES
from tests.support.polling import run_concurrently
from tests.support.tools import get_definition
from toolbox import credentials

SECRET = "s3cret/with+odd=parts"
GRPC_TOOL = {"protocol": "grpc", "endpoint": "grpc://127.0.0.1:1", "method": "shop.Orders/Get"}


@pytest.fixture
def bearer_credential(admin):
    return admin.create_credential(type="bearer", secret=SECRET)


async def echo_request(request):
    text = json.dumps({"url": request.raw_path, "headers": dict(request.headers)}).replace("/", "\\/")
    return web.Response(text=text, status=int(request.query["status"]), content_type="application/json")


@pytest.mark.parametrize(
    ("fields", "sent_text"),
    [
        ({"type": "bearer"}, f"'Authorization': 'Bearer {SECRET}'"),
        ({"type": "api_key"}, f"'X-API-Key': '{SECRET}'"),
        ({"type": "api_key", "query": "key"}, "&key=s3cret%2Fwith%2Bodd%3Dparts"),
        ({"type": "basic", "username": "me"}, b64encode(f"me:{SECRET}".encode()).decode()),
    ],
    ids=["bearer", "header", "query", "basic"],
)
def test_secret_is_sent_upstream_and_nowhere_else(admin, shared_deployment, new_service, fields, sent_text):
    service, auth = new_service(handler=echo_request), admin.create_credential(secret=SECRET, **fields)
    tool = admin.create_tool(method="GET", endpoint=service.origin, auth=auth, input_schema={"status": "integer"})
    success, rejection = (admin.call_tool(tool, {"status": status}) for status in (200, 403))
    assert sent_text in repr(service.calls[0])
    assert "(hidden)" in success.text
    assert "(hidden)" in rejection.text
    paths = ("/api/credentials", f"/api/tools/{tool}", f"/api/endpoints/tool:{tool}")
    visible_text = repr(
        [
            success.data,
            rejection.data,
            *(admin.get(path).assert_ok().data for path in paths),
            shared_deployment.execute_sql("SELECT * FROM toolbox_credential"),
            shared_deployment.list_journal_entries(auth),
            shared_deployment.wait_for_call_log_entry(rejection),
            admin.output,
        ]
    )
    assert "s3cret" not in visible_text
    assert sent_text not in visible_text


def test_editing_tool_or_credential_keeps_the_secret(admin, new_service, bearer_credential):
    service = new_service()
    tool = admin.create_tool(endpoint=service.origin, auth=bearer_credential)
    admin.patch(f"/api/tools/{tool}", description="Edited").assert_ok()
    admin.post("/api/tools", **get_definition(admin, tool) | {"description": "Replaced"}).assert_ok()
    admin.request("PUT", f"/api/credentials/{bearer_credential}", {"type": "api_key", "header": "X-Key"}).assert_ok()
    admin.call_tool(tool).assert_ok()
    assert service.calls[0].headers["X-Key"] == SECRET


def test_credential_in_use_cannot_be_deleted(admin, bearer_credential):
    admin.create_tool(endpoint="http://127.0.0.1:1/", auth=bearer_credential)
    assert admin.delete(f"/api/credentials/{bearer_credential}").problem == (400, "invalid_request")


def test_api_cannot_set_env(admin):
    assert admin.request("PUT", "/api/credentials/c", {"type": "bearer", "env": "ORDERS_TOKEN"})["field"] == "env"


def test_query_credential_replaces_an_argument_of_the_same_name(admin, new_service):
    service, auth = new_service(), admin.create_credential(type="api_key", query="key", secret="the secret")
    input_schema = {"where": "object", "limit": "integer", "ids": ["string"]}
    tool = admin.create_tool(method="GET", endpoint=service.origin, input_schema=input_schema, auth=auth)
    admin.call_tool(tool, {"where": {"key": "mine"}, "limit": 1, "ids": ["a"]}).assert_ok()
    assert [call.request_line for call in service.calls] == ["GET /?limit=1&ids=a&key=the+secret"]


def test_secret_is_withheld_from_an_undecodable_error_body(admin, new_service, bearer_credential):
    service = new_service(status=400, body=f'["{SECRET}", 1e99999999999999999999]'.encode())
    response = admin.call_tool(admin.create_tool(endpoint=service.origin, auth=bearer_credential))
    assert response.problem == (422, "rejected")
    assert "s3cret" not in response.text


@pytest.mark.parametrize(
    "text", ["x" * (MAX_ERROR_BYTES - 12) + SECRET, SECRET + "x" * MAX_ERROR_BYTES], ids=["at the cut", "at the start"]
)
def test_truncated_error_body_has_no_part_of_the_secret(admin, new_service, bearer_credential, text):
    service = new_service(status=400, body=json.dumps(text).replace("/", "\\/").encode())
    response = admin.call_tool(admin.create_tool(endpoint=service.origin, auth=bearer_credential))
    assert "(hidden)" in response["upstream_body"]
    assert "s3cret" not in response["upstream_body"]


def test_grpc_tool_rejects_a_query_credential(admin):
    auth = admin.create_credential(type="api_key", secret=SECRET, query="k")
    assert admin.post("/api/tools", name="t", auth=auth, **GRPC_TOOL)["field"] == "auth"


def test_credential_of_grpc_tool_cannot_move_to_the_query(admin):
    auth = admin.create_credential(type="api_key", secret=SECRET)
    admin.create_tool(auth=auth, **GRPC_TOOL)
    response = admin.request("PUT", f"/api/credentials/{auth}", {"type": "api_key", "query": "k"})
    assert response.problem == (400, "invalid_request")


@pytest.fixture
def oauth(admin, new_service):
    """A tool, its token issuer, and its service, which accepts only the latest token unless that is revoked."""

    async def issue_token(request):
        return web.json_response({"access_token": f"token-{len(issuer.calls)}", "expires_in": "3600"})

    async def check_token(request):
        latest_token = f"token-{len(issuer.calls)}"
        is_valid = request.headers["Authorization"] == f"Bearer {latest_token}" and latest_token not in revoked_tokens
        return web.json_response({}, status=200 if is_valid else 401)

    issuer, service, revoked_tokens = new_service(handler=issue_token), new_service(handler=check_token), set()
    auth = admin.create_credential(
        type="oauth2", token_url=issuer.url, client_id="me", secret=SECRET, scopes=["a", "b"]
    )
    tool = admin.create_tool(endpoint=service.origin, auth=auth)
    admin.call_tool(tool).assert_ok()
    issuer.delay = 0.2  # concurrent calls arrive during the next token request
    return SimpleNamespace(tool=tool, issuer=issuer, service=service, revoked_tokens=revoked_tokens)


def test_token_request_uses_client_credentials_grant(oauth):
    assert dict(parse_qsl(oauth.issuer.calls[0].body.decode())) == {"grant_type": "client_credentials", "scope": "a b"}


def test_concurrent_calls_share_one_refresh_of_an_expiring_token(admin, oauth, monkeypatch):
    shortly_before_expiry = credentials.monotonic() + 3590
    monkeypatch.setattr(credentials, "monotonic", lambda: shortly_before_expiry)
    responses = run_concurrently(20, lambda _: admin.call_tool(oauth.tool))
    assert {response.status for response in responses} == {200}
    assert len(oauth.issuer.calls) == 2
    assert len(oauth.service.calls) == 21


def test_concurrent_calls_share_one_refresh_of_a_revoked_token(admin, oauth):
    oauth.revoked_tokens.add("token-1")
    responses = run_concurrently(20, lambda _: admin.call_tool(oauth.tool))
    assert {response.status for response in responses} == {200}
    assert len(oauth.issuer.calls) == 2


def test_rejected_new_token_is_not_refreshed_again(admin, oauth):
    oauth.revoked_tokens.update({"token-1", "token-2"})
    assert admin.call_tool(oauth.tool)["upstream_status"] == 401
    assert len(oauth.issuer.calls) == 2


def test_call_is_not_delivered_if_token_request_fails(admin, oauth):
    oauth.revoked_tokens.add("token-1")
    oauth.issuer.handler, oauth.issuer.status, oauth.issuer.delay = None, 400, 0
    response = admin.call_tool(oauth.tool)
    assert response["delivered"] == "no"
    assert "OAuth token" in response["detail"]


@pytest.fixture
def config_service(new_service):
    return new_service()


@pytest.fixture
def configured_relay(deployment, config_service, monkeypatch):
    monkeypatch.setenv("ORDERS_TOKEN", SECRET)
    return deployment.start_relay(
        config=f"""
        credentials: {{present: {{type: bearer, env: ORDERS_TOKEN}}, missing: {{type: bearer, env: NO_SUCH_TOKEN}}}}
        tools:
          - {{name: with_secret, endpoint: "{config_service.origin}", auth: present}}
          - {{name: without_secret, endpoint: "{config_service.origin}", auth: missing}}
        """
    )


def test_secret_is_read_from_environment_variable(configured_relay, config_service):
    configured_relay.call_tool("with_secret").assert_ok()
    assert config_service.calls[0].headers["Authorization"] == f"Bearer {SECRET}"


def test_unset_environment_variable_sends_nothing(configured_relay, config_service):
    assert "NO_SUCH_TOKEN is not set" in configured_relay.call_tool("without_secret")["detail"]
    assert config_service.calls == []


def test_tool_from_config_file_is_read_only(configured_relay):
    assert configured_relay.patch("/api/tools/with_secret", description="Edited").problem == (403, "forbidden")


def test_entries_removed_from_config_file_are_deleted(configured_relay, deployment):
    call_command("apply", deployment.write_config(""), verbosity=0)
    assert configured_relay.get("/api/credentials")["count"] == 0
    assert configured_relay.get("/api/tools/with_secret").status == 404
