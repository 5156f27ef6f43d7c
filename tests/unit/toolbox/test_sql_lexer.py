import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text
from sqlalchemy.dialects import sqlite

from toolbox.adapters.sql.lexer import parse_statement


@given(st.text(":;'\"\\-/*%?$ a\n"))
def test_string_literal_reaches_the_database_unchanged(literal):
    escaped_literal = literal.replace("'", "''")
    statement = parse_statement(f"SELECT '{escaped_literal}', :x /* :y; */;", "sqlite")
    assert statement.parameter_names == ["x"]
    sql = str(text(statement.render_sql()).compile(dialect=sqlite.dialect()))
    with closing(sqlite3.connect(":memory:")) as connection:
        assert connection.execute(sql, [1]).fetchall() == [(literal, 1)]


@pytest.mark.parametrize(
    ("sql", "returns_rows"),
    [
        ("TABLE t", True),
        ("WITH deleted AS (DELETE FROM t RETURNING a) SELECT a FROM deleted", True),
        ("WITH selected AS (SELECT 1) DELETE FROM t", False),
        ("TRUNCATE TABLE t", False),
        ("LOCK TABLE t", False),
        ("GRANT SELECT ON t TO someone", False),
    ],
)
def test_top_level_verb_determines_returns_rows(sql, returns_rows):
    assert parse_statement(sql, "postgresql").returns_rows is returns_rows
