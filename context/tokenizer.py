"""Token counting with o200k_base, the encoding of OpenAI's current models.

These functions block, so never call them on the event loop.
"""

import re
from collections.abc import Iterator
from functools import cache
from threading import Lock
from typing import Any

ENCODING = "o200k_base"
MAX_CHUNK_CHARS = 8192  # bounds the time and memory of one tokenizer call for any input

# No token spans a letter or digit and a following space, so splitting there does not change the count.
_LAST_BOUNDARY_PATTERN = re.compile(r".*[A-Za-z0-9](?= )", re.DOTALL)
_load_lock = Lock()


def count_tokens(text: str) -> int:
    """Return the number of tokens in `text`. Special tokens are counted as ordinary text."""
    encode = _get_tokenizer().encode_ordinary
    if len(text) <= MAX_CHUNK_CHARS:
        return len(encode(text))
    # Any other split can change the count by about one token. Add 2, so that the result is never too low.
    return sum(len(encode(chunk)) + (0 if ends_at_boundary else 2) for chunk, ends_at_boundary in _split_chunks(text))


def get_prefix(text: str, max_tokens: int) -> str:
    """Return the prefix of `text` that has about `max_tokens` tokens."""
    tokenizer, token_ids = _get_tokenizer(), []
    for chunk, _ in _split_chunks(text):
        token_ids += tokenizer.encode_ordinary(chunk)
        if len(token_ids) >= max_tokens:
            break
    return bytes(tokenizer.decode_bytes(token_ids[: max(max_tokens, 0)])).decode(errors="ignore")


def _split_chunks(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each chunk of `text`, and whether it ends at a token boundary."""
    start = 0
    while len(text) - start > MAX_CHUNK_CHARS:
        boundary = _LAST_BOUNDARY_PATTERN.match(text, start, start + MAX_CHUNK_CHARS)
        end = boundary.end() if boundary else start + MAX_CHUNK_CHARS
        yield text[start:end], bool(boundary)
        start = end
    yield text[start:], True


def _get_tokenizer() -> Any:
    with _load_lock:  # otherwise concurrent first calls would each load a copy
        return _load_tokenizer()


@cache
def _load_tokenizer() -> Any:
    from splintr import Tokenizer

    return Tokenizer.from_pretrained(ENCODING)
