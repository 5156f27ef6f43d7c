"""Encoding, syntax and depth checks on raw JSON, so that payloads and results are forwarded without decoding."""

from itertools import accumulate
from typing import Any

import msgspec

from agent_reach.wire.types import MAX_BODY_BYTES, MAX_DEPTH

_BOM = b"\xef\xbb\xbf"
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_CHUNK_BYTES = 64 * 1024
_raw_decoder = msgspec.json.Decoder(msgspec.Raw)
_encode_json = msgspec.json.Encoder().encode


def encode_within_limits(value: Any) -> bytes:
    """Encode `value` as JSON that the relay accepts. Raise OverflowError if too large, and otherwise ValueError."""
    try:
        value_json = _encode_json(value)
    except (TypeError, RecursionError, OverflowError, msgspec.EncodeError) as error:
        raise ValueError(f"is not JSON serializable: {error}") from None
    if len(value_json) > MAX_BODY_BYTES:
        raise OverflowError(f"size ({len(value_json)} bytes) exceeds {MAX_BODY_BYTES // 2**20} MiB")
    if len(value_json) > 2 * MAX_DEPTH and is_too_deep(value_json):
        raise ValueError(f"is nested deeper than {MAX_DEPTH} levels")
    return value_json


def check_encoding_and_depth(text: bytes) -> bytes:
    """Return `text` without a byte order mark. Raise ValueError if it is not UTF-8 or exceeds MAX_DEPTH."""
    if not text.isascii():
        text = text.removeprefix(_BOM)
        try:
            text.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"not UTF-8 (byte {error.start})") from None
    if is_too_deep(text):
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
    return text


def validate_json(text: bytes) -> msgspec.Raw:
    """Return `text` as one undecoded JSON value. Raise ValueError, which never quotes `text`, if it is invalid."""
    try:
        return _raw_decoder.decode(check_encoding_and_depth(text))
    except msgspec.DecodeError as error:
        raise ValueError(f"not JSON ({error})") from None


def is_too_deep(text: bytes) -> bool:
    # `replace` searches with memchr and stops at its limit, so it is several times faster than `count`.
    array_count = len(text) - len(text.replace(b"[", b"", MAX_DEPTH + 1))
    if array_count <= MAX_DEPTH:
        object_count = len(text) - len(text.replace(b"{", b"", MAX_DEPTH + 1))
        if array_count + object_count <= MAX_DEPTH:
            return False
    # With escapes removed, quotes alternate between opening and closing. Removing adjacent pairs preserves that, and
    # leaves only the few strings that contain a bracket.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    tokens = unescaped.translate(_DEPTH_DELTAS, _NON_STRUCTURAL_BYTES).replace(b'""', b"")
    depth = in_string = 0
    for start in range(0, len(tokens), _CHUNK_BYTES):
        parts = tokens[start : start + _CHUNK_BYTES].split(b'"')
        depth_deltas = b"".join(parts[in_string::2])
        if MAX_DEPTH + 1 in accumulate(memoryview(depth_deltas).cast("b"), initial=depth):
            return True
        depth += 2 * depth_deltas.count(1) - len(depth_deltas)
        in_string ^= (len(parts) - 1) % 2
    return False
