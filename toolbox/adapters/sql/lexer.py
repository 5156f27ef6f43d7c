"""A minimal SQL lexer that finds a statement's parameters and rejects multiple statements."""

import re
from typing import NamedTuple

from reach_common.errors import ValidationError

_QUOTED_PATTERN_BY_DIALECT = {
    "sqlite": r"`[^`]*`|\[[^\]]*\]",
    "postgresql": r"[eE]'(?:[^'\\]|\\.|'')*'|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
}
_TOKEN_PATTERN = r"""(?P<blank>\s+|--[^\r\n]*|/\*.*?\*/)|(?P<quoted>{}|'[^']*'|"[^"]*")
    |::|(?<![\w\]]):(?P<name>[^\W\d]\w*)|(?P<word>\w[\w$]*)|(?P<open>['"]|/\*)|."""
_QUERY_VERBS = ("select", "values", "table", "show", "explain")
_WRITE_VERBS = ("insert", "update", "delete", "merge", "create", "call", "do")


class Statement(NamedTuple):
    tokens: list[str]  # escaped for SQLAlchemy's text()
    parameter_names: list[str]
    list_parameters: dict[int, str]  # token index -> name, for each parameter that follows IN
    returns_rows: bool

    def render_sql(self, empty_lists: frozenset[str] = frozenset()) -> str:
        """Return the SQL text.

        `IN` with a parameter in `empty_lists` becomes `= ANY('{}')`, which PostgreSQL accepts for a column of any type.
        """
        tokens = list(self.tokens)
        for list_index in (list_index for list_index, name in self.list_parameters.items() if name in empty_lists):
            *_, previous_index, in_index = (index for index in range(list_index) if tokens[index].strip())
            is_negated = tokens[previous_index].lower() == "not"
            tokens[previous_index] = "" if is_negated else tokens[previous_index]
            tokens[in_index], tokens[list_index] = "<> ALL" if is_negated else "= ANY", "('{}')"
        return "".join(tokens)


def parse_statement(sql: str, dialect: str) -> Statement:
    """Tokenize `sql`, or raise `ValidationError` unless it is exactly one statement."""
    tokens: list[str] = []
    nonblank_indexes: list[int] = []  # indexes into `tokens`
    parameters: dict[int, str] = {}  # index into `nonblank_indexes` -> parameter name
    top_level_words: list[str] = []  # outside all parentheses
    depth, has_ended = 0, False
    for match in re.finditer(_TOKEN_PATTERN.format(_QUOTED_PATTERN_BY_DIALECT[dialect]), sql, re.DOTALL | re.VERBOSE):
        token = match[0]
        if match["open"]:
            raise ValidationError("statement", f"has an unterminated {token}.")
        if match["blank"] or token == ";":
            has_ended |= token == ";"
            tokens.append("\n" if "\n" in token else " ")
            continue
        if has_ended:
            raise ValidationError("statement", "must be a single statement.")
        depth += (token == "(") - (token == ")")
        if match["name"]:
            parameters[len(nonblank_indexes)] = match["name"]
        elif match["word"] and not depth:
            top_level_words.append(token.lower())
        nonblank_indexes.append(len(tokens))
        tokens.append(f" {token} " if match["name"] else token.replace(":", "\\:"))
    if not nonblank_indexes:
        raise ValidationError("statement", "is empty.")
    list_parameters = _find_list_parameters(tokens, nonblank_indexes, parameters)
    returns_rows = tokens[nonblank_indexes[0]] == "(" or _returns_rows(top_level_words)
    return Statement(tokens, list(dict.fromkeys(parameters.values())), list_parameters, returns_rows)


def _find_list_parameters(tokens: list[str], nonblank_indexes: list[int], parameters: dict[int, str]) -> dict[int, str]:
    """Return the parameters that follow IN, keyed by token index, and remove their parentheses from `tokens`."""
    list_parameters, scalar_names = {}, set()
    for index, name in parameters.items():
        neighbors = [
            tokens[nonblank_indexes[position]].lower() if 0 < position < len(nonblank_indexes) else ""
            for position in range(index - 2, index + 2)
        ]
        if neighbors[:2] == ["in", "("] and neighbors[3] == ")":  # SQLAlchemy adds the parentheses itself
            tokens[nonblank_indexes[index - 1]] = tokens[nonblank_indexes[index + 1]] = ""
        elif neighbors[1] != "in":
            scalar_names.add(name)
            continue
        list_parameters[nonblank_indexes[index]] = name
    if ambiguous_names := scalar_names.intersection(list_parameters.values()):
        raise ValidationError("statement", f"uses :{min(ambiguous_names)} both as a list after IN and as a scalar.")
    return list_parameters


def _returns_rows(top_level_words: list[str]) -> bool:
    # The verb is the first word, except after WITH. TABLE, for example, starts a query but also follows TRUNCATE.
    candidates = top_level_words if top_level_words[:1] == ["with"] else top_level_words[:1]
    verb = next((word for word in candidates if word in _QUERY_VERBS + _WRITE_VERBS), "")
    return "returning" in top_level_words or (verb in _QUERY_VERBS and "into" not in top_level_words)
