"""Conversion between JSON and zeep's values. By default, zeep would send "no" as true and drop a date's time zone."""

import logging
import re
from base64 import b64decode
from collections import deque
from decimal import Decimal
from typing import Any

from lxml import etree
from zeep import xsd
from zeep.xsd.types import builtins
from zeep.xsd.valueobjects import CompoundValue

from toolbox.adapters.base import ArgumentMismatch
from toolbox.error_messages import describe_value, format_names
from toolbox.json_codec import NUMBER_PATTERN

_ZONE, _DATE, _TIME = r"(Z|[-+]\d\d:\d\d)?", r"-?\d{4,}-\d\d-\d\d", r"\d\d:\d\d:\d\d(\.\d+)?"
TEMPORAL_PATTERNS: dict[Any, str] = {
    builtins.Date: _DATE + _ZONE,
    builtins.DateTime: f"{_DATE}T{_TIME}{_ZONE}",
    builtins.Time: _TIME + _ZONE,
    builtins.Duration: r"-?P(?=.)(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?)?",
    builtins.gYear: r"-?\d{4,}" + _ZONE,
    builtins.gYearMonth: r"-?\d{4,}-\d\d" + _ZONE,
    builtins.gMonth: r"--\d\d" + _ZONE,
    builtins.gMonthDay: r"--\d\d-\d\d" + _ZONE,
    builtins.gDay: r"---\d\d" + _ZONE,
}
_INTEGER_BITS = {"Byte": 8, "Short": 16, "Int": 32, "Long": 64}
INTEGER_RANGES = {name: range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for name, bits in _INTEGER_BITS.items()}
INTEGER_RANGES |= {f"Unsigned{name}": range(2**bits) for name, bits in _INTEGER_BITS.items()}


def _raise_on_log_record(record: logging.LogRecord) -> bool:
    raise ValueError("a value does not match its XSD type")


# Patch two behaviours for which zeep has no setting. Dates and times stay strings, because Python's types cannot
# represent all XSD values. An unparsable value fails the response, where zeep would log it and return None.
for _xsd_type in TEMPORAL_PATTERNS:
    _xsd_type.pythonvalue = _xsd_type.xmlvalue = lambda _, text: text.strip()
for _logger_name in ("zeep.xsd.types.simple", "zeep.xsd.elements.attribute"):
    logging.getLogger(_logger_name).addFilter(_raise_on_log_record)


def convert_to_zeep(value: Any, xsd_type: Any, path: str) -> Any:
    """Validate the JSON `value` against `xsd_type` and convert it for zeep, or raise `ArgumentMismatch`.

    zeep itself detects missing elements and excess occurrences.
    """
    if value is None:
        return None
    if not isinstance(xsd_type, xsd.ComplexType):
        if path == "arguments":  # the message is a single simple value
            return _convert_simple_value(next(iter(value.values())) if len(value) == 1 else value, xsd_type, path)
        return _convert_simple_value(value, xsd_type, path)
    if not isinstance(value, dict):
        raise ArgumentMismatch(f"{path}: expected an object, got {describe_value(value)}.")
    fields, result = dict([*xsd_type.elements, *xsd_type.attributes]), dict[str, Any]()
    for name, item in value.items():
        if (field := fields.get(name)) is None:
            raise ArgumentMismatch(f"{path}.{name[:100]}: unknown field. The fields are: {format_names(list(fields))}.")
        if not hasattr(field, "type"):  # a repeated choice or sequence, which zeep validates
            result[name] = item
        elif isinstance(item, list) and field.accepts_multiple:
            result[name] = [
                convert_to_zeep(element, field.type, f"{path}.{name}[{index}]") for index, element in enumerate(item)
            ]
        else:
            result[name] = convert_to_zeep(item, field.type, f"{path}.{name}")
    return result


def convert_from_zeep(value: Any) -> Any:
    """Convert a zeep value or an XML element to dicts and lists. Attributes become `@name`, and mixed text `#text`."""
    if isinstance(value, CompoundValue | dict):
        return {name: convert_from_zeep(value[name]) for name in value}
    if isinstance(value, list | deque):
        return [convert_from_zeep(item) for item in value]
    if not etree.iselement(value):
        return value
    children: dict[str, list[Any]] = {f"@{etree.QName(name).localname}": [text] for name, text in value.items()}
    for child in value.iterchildren("*"):
        children.setdefault(etree.QName(child).localname, []).append(convert_from_zeep(child))
    if children and (value.text or "").strip():
        children["#text"] = [value.text]
    return {name: items if items[1:] else items[0] for name, items in children.items()} or value.text


def _convert_simple_value(value: Any, xsd_type: Any, path: str) -> Any:
    if isinstance(value, list) and isinstance(xsd_type, xsd.ListType):
        return [_convert_simple_value(item, xsd_type.item_type, path) for item in value]
    builtin_type: Any = next(
        (base_class for base_class in type(xsd_type).__mro__ if base_class.__module__ == builtins.__name__), None
    )
    text = str(value).lower() if isinstance(value, bool) else str(value)
    is_valid = not isinstance(value, dict | list)
    if builtin_type is builtins.Boolean:
        is_valid = text in ("true", "false", "1", "0")
    elif builtin_type and isinstance(xsd_type, builtins.Integer):
        valid_range = INTEGER_RANGES.get(builtin_type.__name__)
        is_valid = bool(re.fullmatch(r"[-+]?[0-9]{1,400}", text)) and (valid_range is None or int(text) in valid_range)
    elif builtin_type is builtins.Decimal:
        is_valid = bool(NUMBER_PATTERN.fullmatch(text))
        text = f"{Decimal(text):f}" if is_valid else text  # xsd:decimal allows no exponent
    elif builtin_type in (builtins.Float, builtins.Double):
        is_valid = not isinstance(value, str | bool | dict | list) or bool(NUMBER_PATTERN.fullmatch(text))
    elif builtin_type in TEMPORAL_PATTERNS:
        is_valid = bool(re.fullmatch(TEMPORAL_PATTERNS[builtin_type], text, re.ASCII))
    elif builtin_type is builtins.Base64Binary:
        try:
            b64decode("".join(text.split()), validate=True)
        except ValueError:
            is_valid = False
    if not is_valid:
        expected = f"an xsd:{etree.QName(builtin_type._default_qname).localname}" if builtin_type else "a scalar"
        raise ArgumentMismatch(f"{path}: expected {expected}, got {describe_value(value)}.")
    return text
