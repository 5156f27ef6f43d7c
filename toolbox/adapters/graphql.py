"""The GraphQL adapter: sends a stored operation, with the tool's arguments as its variables."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw

from agent_reach.dispatch.outcome import Outcome, classify_http_status
from agent_reach.wire import json_validation
from reach_common.errors import ValidationError
from toolbox.adapters import http_client
from toolbox.adapters.base import Adapter, ToolAttempt, UpstreamError, UpstreamRejection
from toolbox.json_codec import encode_json
from toolbox.specs import ToolSpec

REQUEST_HEADERS = {
    "Content-Type": "application/json",
    "Accept": "application/graphql-response+json, application/json;q=0.9",
}
JSON_NULL = Raw(b"null")


class GraphqlSpec(ToolSpec, frozen=True, kw_only=True):
    operation: Annotated[str, Meta(min_length=1, max_length=100_000)]


class GraphqlResponse(msgspec.Struct):
    data: Raw = JSON_NULL
    errors: list[Raw] | None = None


class GraphqlAdapter(Adapter[GraphqlSpec, http_client.HttpRequest]):
    Spec = GraphqlSpec

    def validate_spec(self) -> None:
        variables, declared_arguments = _parse_variables(self.spec.operation), self.input_schema.get("properties", {})
        for name, is_required in variables.items():
            if is_required and name not in declared_arguments:
                raise ValidationError("operation", f"requires ${name}, which is not declared in input_schema.")
        for name in declared_arguments:
            if name not in variables:
                raise ValidationError("input_schema", f"declares {name}, which is not a variable of the operation.")

    def prepare_request(self, arguments: dict[str, Any]) -> http_client.HttpRequest:
        body = encode_json({"query": self.spec.operation, "variables": arguments})
        return http_client.HttpRequest.from_url("POST", self.spec.endpoint, REQUEST_HEADERS, body)

    async def send(self, prepared: http_client.HttpRequest, tool_attempt: ToolAttempt) -> Raw:
        response = await http_client.send_authenticated(prepared, tool_attempt)
        if classify_http_status(response.status, {})[0] is not Outcome.REJECTED:  # a 4xx body may have `errors`
            http_client.raise_for_status(response, tool_attempt)
        try:
            body = json_validation.check_encoding_and_depth(response.body)
            graphql_response = msgspec.json.decode(body, type=GraphqlResponse)
        except (ValueError, msgspec.DecodeError):
            graphql_response = GraphqlResponse()
        if graphql_response.errors:
            # Omit partial data, because it has passed neither the output schema nor the output filter.
            error_response = response._replace(body=encode_json({"errors": graphql_response.errors}))
            raise UpstreamRejection(error_response.get_error_body(), response.status)
        has_data = graphql_response.data != JSON_NULL
        http_client.raise_for_status(response._replace(body=b"{}") if has_data else response, tool_attempt)
        if not has_data:
            raise UpstreamError("the body is not a GraphQL response", Outcome.INVALID_RESULT, has_response=True)
        return graphql_response.data


def _parse_variables(operation_text: str) -> dict[str, bool]:
    """Validate a GraphQL operation, and return whether each of its variables is required, keyed by name."""
    import graphql

    # Only the rules that do not depend on the service's schema.
    rules = [
        graphql.ExecutableDefinitionsRule,
        graphql.KnownFragmentNamesRule,
        graphql.NoFragmentCyclesRule,
        graphql.NoUndefinedVariablesRule,
        graphql.NoUnusedVariablesRule,
        graphql.UniqueVariableNamesRule,
    ]
    try:
        document = graphql.parse(operation_text)
        errors = graphql.validate(graphql.GraphQLSchema(assume_valid=True), document, rules)
    except graphql.GraphQLError as error:
        errors = [error]
    except RecursionError:
        raise ValidationError("operation", "is nested too deeply.") from None
    if errors:
        line_prefix = f"line {errors[0].locations[0].line}: " if errors[0].locations else ""
        raise ValidationError("operation", line_prefix + errors[0].message)
    operations = [
        definition for definition in document.definitions if isinstance(definition, graphql.OperationDefinitionNode)
    ]
    if len(operations) != 1 or operations[0].operation is graphql.OperationType.SUBSCRIPTION:
        raise ValidationError("operation", "must be exactly one query or mutation.")
    return {
        node.variable.name.value: isinstance(node.type, graphql.NonNullTypeNode) and node.default_value is None
        for node in operations[0].variable_definitions or ()
    }
