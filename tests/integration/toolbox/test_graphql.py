import graphql
import pytest
from aiohttp import web

from tests.support.tools import get_breaker_state

SCHEMA = graphql.build_schema("""
    type Item { id: ID!, name: String! }
    type Query { item(id: ID!, uppercase: Boolean): Item }
    type Mutation { rename(id: ID!, name: String!): Item }
""")
FIND_ITEM_QUERY = """
    query Find($id: ID!, $uppercase: Boolean! = false) { item(id: $id, uppercase: $uppercase) { ...all } }
    fragment all on Item { id name }
"""


def resolve_item(_, id, uppercase):
    if id == "0":
        raise LookupError("There is no item 0")
    return {"id": id, "name": "TEA" if uppercase else "tea"}


async def execute_operation(request):
    body, root = await request.json(), {"item": resolve_item, "rename": lambda _, **fields: fields}
    result = await graphql.graphql(SCHEMA, body["query"], root, variable_values=body["variables"])
    return web.json_response(result.formatted)


def create_graphql_tool(admin, service, **values):
    defaults = {"operation": FIND_ITEM_QUERY, "input_schema": {"id": "string"}}
    return admin.create_tool(protocol="graphql", endpoint=service.origin + "/graphql", **defaults | values)


def test_arguments_are_sent_as_variables(admin, new_service):
    tool, item_id = create_graphql_tool(admin, new_service(handler=execute_operation)), '1") { id } #茶'
    assert admin.call_tool(tool, {"id": item_id}).assert_ok()["result"] == {"item": {"id": item_id, "name": "tea"}}


def test_credential_is_sent(admin, new_service):
    service, auth = new_service(handler=execute_operation), admin.create_credential(type="bearer", secret="the-token")
    admin.call_tool(create_graphql_tool(admin, service, auth=auth), {"id": "1"}).assert_ok()
    assert service.calls[0].headers["Authorization"] == "Bearer the-token"


def test_mutation_result_is_filtered(admin, new_service):
    tool = create_graphql_tool(
        admin,
        new_service(handler=execute_operation),
        operation="mutation($id: ID!, $name: String!) { rename(id: $id, name: $name) { id name } }",
        input_schema={"id": "string", "name": "string"},
        output_filter=["rename.name"],
    )
    assert admin.call_tool(tool, {"id": 1, "name": "pot"}).assert_ok()["result"] == {"rename": {"name": "pot"}}


def test_errors_with_status_200_are_rejections(admin, new_service):
    service = new_service(handler=execute_operation)
    tool = create_graphql_tool(admin, service, idempotent=True)
    for _ in range(6):
        response = admin.call_tool(tool, {"id": "0"})
        assert response.problem == (422, "rejected")
        assert response["upstream_body"]["errors"][0]["message"] == "There is no item 0"
    assert len(service.calls) == 6
    assert get_breaker_state(admin, tool) == "closed"


def test_query_is_not_retried_by_default(admin, new_service):
    service = new_service(status=500)
    assert admin.call_tool(create_graphql_tool(admin, service), {"id": "1"}).problem == (502, "upstream_error")
    assert len(service.calls) == 1


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"data": null}'])
def test_non_graphql_response_is_invalid_result(admin, new_service, body):
    tool = create_graphql_tool(admin, new_service(body=body))
    assert admin.call_tool(tool, {"id": "1"}).problem == (502, "invalid_result")


def test_numbers_keep_their_precision(admin, new_service):
    tool = create_graphql_tool(admin, new_service(body=b'{"data":{"n":12345678901234567890.10},"errors":[]}'))
    assert '{"n":12345678901234567890.10}' in admin.call_tool(tool, {"id": "1"}).assert_ok().text


def test_4xx_response_omits_partial_data(admin, new_service):
    service = new_service(status=400, body=b'{"errors": [{"message": "no"}], "data": {"margin": 3}}')
    response = admin.call_tool(create_graphql_tool(admin, service), {"id": "1"})
    assert response["upstream_status"] == 400
    assert response["upstream_body"] == {"errors": [{"message": "no"}]}
