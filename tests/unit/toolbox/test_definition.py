"""Validation of tool definitions that needs no database. gRPC and SOAP have their own modules."""

import pytest

from tests.support.tools import get_definition_error


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ({"endpoint": "http://{host}/", "input_schema": {"host": "string"}}, "endpoint"),
        ({"endpoint": "http://127.0.0.1{rest}", "input_schema": {"rest": "string"}}, "endpoint"),
        ({"endpoint": "http://127.0.0.1/{id}"}, "endpoint"),
        ({"endpoint": "http://me:word@127.0.0.1/"}, "endpoint"),
        ({"endpoint": "file:///srv/orders"}, "endpoint"),
        ({"protocol": "ftp"}, "protocol"),
        ({"name": "import"}, "name"),
        ({"metod": "GET"}, "metod"),
        ({"input_schema": {"a": "strng"}}, "input_schema.a"),
        ({"input_schema": {"$ref": "http://127.0.0.1:1/schema"}}, "input_schema"),
        ({"output_schema": {"a": "string"}, "output_filter": ["b"]}, "output_filter[0]"),
        ({"input_schema": {"h": "string"}, "parameters": {"h": {"in": "header", "name": "Host"}}}, "parameters.h"),
        ({"headers": {"Authorization": "Bearer a"}}, "headers.Authorization"),
        ({"policy": {"max_attempts": 0}}, "policy.max_attempts"),
    ],
)
def test_invalid_definition_reports_its_field(values, field):
    assert get_definition_error(**values).field == field


@pytest.mark.parametrize(
    ("operation", "field", "cause"),
    [
        ("query {\n item(", "operation", "line 2: Syntax Error"),
        ("query A { a } query B { b }", "operation", "exactly one"),
        ("subscription { a }", "operation", "exactly one"),
        ("{ ...missing }", "operation", "Unknown fragment"),
        ("{ item(id: $id) { id } }", "operation", "is not defined"),
        ("query($key: ID!) { item(id: $key) { id } }", "operation", "requires $key"),
        ("{ a }", "input_schema", "id, which is not a variable"),
        pytest.param("{a" * 5000 + "}" * 5000, "operation", "too deeply", id="deep"),
    ],
)
def test_invalid_graphql_operation_reports_its_cause(operation, field, cause):
    error = get_definition_error(protocol="graphql", operation=operation, input_schema={"id": "string"})
    assert error.field == field
    assert cause in error.message


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("statement", "SELECT 1; DROP TABLE items", "single statement"),
        ("statement", "SELECT :id", ":id, which is not declared"),
        ("statement", "SELECT 'a", "unterminated"),
        ("statement", "-- a comment", "is empty"),
        ("statement", "SELECT :a WHERE 1 IN :a", "both as a list"),
        ("endpoint", "postgresql://u:secret@127.0.0.1/shop", "must not contain a password"),
        ("endpoint", "postgresql://127.0.0.1/shop?host=localhost", "only the option sslmode"),
        ("endpoint", "postgresql://localhost,127.0.0.1/shop", "neither a host name"),
        ("endpoint", "postgresql:///shop", "must have the form"),
        ("endpoint", "mysql://127.0.0.1/shop", "must have the form"),
        ("endpoint", "sqlite:///shop.db?mode=rwc", "no options"),
    ],
)
def test_invalid_sql_definition_reports_its_cause(field, value, cause):
    valid_values = {"protocol": "sql", "endpoint": "sqlite:///shop.db", "statement": "SELECT 1"}
    error = get_definition_error(**valid_values | {field: value})
    assert error.field == field
    assert cause in error.message
