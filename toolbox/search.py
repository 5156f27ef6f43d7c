"""Keyword search over tools."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from math import log
from typing import TypeVar

T = TypeVar("T")

NAME_WEIGHT = 3
_WORD_BOUNDARY = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?=[\u3040-\u9fff])|(?<=[\u3040-\u9fff])|[\W_]+"
)


def count_terms(name: str, description: str, field_names: list[str]) -> Counter[str]:
    """Count a tool's search terms. A term in `name` counts `NAME_WEIGHT` times, and one in `field_names` only once."""
    name_terms = list(_tokenize_text(name)) * NAME_WEIGHT
    return Counter([*name_terms, *_tokenize_text(description), *set(_tokenize_text(" ".join(field_names)))])


def rank_matches(term_counts: Mapping[T, Counter[str]], query: str) -> list[T]:
    """Return the keys of `term_counts` that match any term of `query`, best match first.

    Terms are weighted by inverse document frequency.
    """
    weights = {
        term: log(1 + len(term_counts) / (1 + sum(term in counts for counts in term_counts.values())))
        for term in set(_tokenize_text(query))
    }
    scores = {
        key: sum(weight * counts[term] / (counts[term] + 1) for term, weight in weights.items() if term in counts)
        for key, counts in term_counts.items()
    }
    return sorted((key for key, score in scores.items() if score), key=lambda key: -scores[key])


def _tokenize_text(text: str) -> Iterator[str]:
    """Yield the search terms of `text`, with rough English stemming.

    Chinese and Japanese are written without spaces, so each of their characters is a term.
    """
    for word in filter(None, _WORD_BOUNDARY.split(text)):
        yield re.sub("(?<=...)(ies|ing|es|ed|[esy])$", "", word.casefold())
