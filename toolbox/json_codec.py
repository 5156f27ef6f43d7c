"""Lossless JSON codecs for tool arguments, and for the values that database drivers and protocol libraries return."""

import math
import re
from decimal import Decimal
from typing import Any

import msgspec

NUMBER_PATTERN = re.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]{1,400})?([eE][-+]?[0-9]{1,2})?")


def _parse_exact_number(text: str) -> int | float | Decimal:
    """Parse a JSON number that has a fraction or an exponent, without losing precision.

    JSON Schema treats 3.0 as an integer, so it must reach the upstream service as one. A number that a float would
    round is returned as a `Decimal`.
    """
    number = float(text)
    if (len(text) > 15 or "e" in text.lower()) and Decimal(repr(number)) != Decimal(text):
        return Decimal(text)
    if not number.is_integer():
        return number
    if abs(number) < 2**53:
        return int(number)
    return int(Decimal(text)) if abs(number) < 2**64 else number


decode_json = msgspec.json.Decoder(float_hook=_parse_exact_number).decode
encode_json = msgspec.json.Encoder(decimal_format="number").encode
# Encodes bytes as base64 and dates as ISO 8601. Other types, such as IP addresses and ranges, go through `str`.
_result_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def encode_result(value: Any) -> msgspec.Raw:
    return msgspec.Raw(_result_encoder.encode(_replace_non_finite(value)))


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity with strings, recursively, because JSON cannot represent them as numbers."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        value = Decimal(value)
    return str(value) if isinstance(value, Decimal) and not value.is_finite() else value
