"""Converts between YAML 1.2 and JSON values, using libyaml's event stream.

Events are read one at a time, so the C parser never recurses, and nesting depth and alias expansion are limited before
they consume resources. PyYAML's own resolution of plain scalars follows YAML 1.1, and is never used.

A library loader is not used because this code also reads large OpenAPI documents. For 1.5 MB, it takes 0.2 s of CPU
time, PyYAML's CSafeLoader 1.9 s, and ruamel.yaml 8 s; `dump_yaml` takes 0.3 s, and `yaml.dump` 1 s. ruamel.yaml is fast
enough for relay.yaml, but a tool must have the same values there as in a tool file, and ruamel.yaml yields values that
JSON lacks: dates, infinity, numeric keys and cycles.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import yaml
from yaml import MarkedYAMLError, YAMLError, events

from agent_reach.wire.types import MAX_DEPTH

MAX_ALIASED_VALUES, MAX_ALIASED_CHARACTERS = 200_000, 16 * 1024 * 1024
KEYWORD_VALUES = {
    spelling: value
    for keyword, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (keyword, keyword.title(), keyword.upper())
}
# Scalars that are not JSON numbers, such as .inf and 007, remain strings.
INTEGER_PATTERN = re.compile(
    r"[-+]?(0|[1-9][0-9]{0,400}|[1-9][0-9]{0,2}(_[0-9]{3}){1,9})|0o[0-7]{1,99}|0x[0-9a-fA-F]{1,99}"
)
FLOAT_PATTERN = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)\.[0-9]*|(0|[1-9][0-9]*)(?=[eE]))([eE][-+]?[0-9]+)?")
CORE_TAG_PREFIX = "tag:yaml.org,2002:"
TYPES_BY_TAG: dict[str, Any] = {"int": int, "float": int | float, "bool": bool, "null": type(None)}
STRING_TAGS = ("!", CORE_TAG_PREFIX + "str", CORE_TAG_PREFIX + "timestamp")
# libyaml rejects two valid YAML 1.2 constructs: an escaped surrogate pair, and a block scalar that starts with a tab.
LIBYAML_LIMITATION_PATTERN = re.compile("invalid Unicode character escape|tab character where")
INVALID_WHITESPACE_PATTERN = re.compile("^ *\t|(^ *|:)[\xa0\u3000]")
WHITESPACE_NAMES = {"\t": "a tab", "\xa0": "a no-break space", "\u3000": "a full-width space"}
NEEDS_QUOTES_PATTERN = re.compile(
    r"[-+.]?[0-9.].*|y|n|yes|no|on|off|true|false|null|~|<<|=|", re.IGNORECASE | re.DOTALL
)


class YamlError(Exception):
    """Invalid YAML at `line`, which is 1-based. `event` is the parser event or mark at which it was found."""

    def __init__(self, event: Any, cause: str) -> None:
        self.line, self.cause = getattr(event, "start_mark", event).line + 1, cause


def load_yaml(text: str) -> Any:
    """Parse `text` into JSON values. Raise YamlError if it is invalid."""
    try:
        try:
            return _ValueBuilder(_parse_with_libyaml(text)).build_document()
        except MarkedYAMLError as error:
            if not LIBYAML_LIMITATION_PATTERN.search(str(error.problem)):
                raise
        return _ValueBuilder(_parse_with_python(text)).build_document()
    except MarkedYAMLError as error:
        raise YamlError(error.problem_mark, _describe_parse_error(error, text)) from None


def find_field_line(text: str, field: str) -> int:
    """Return the line number of `field`, such as `tools[2].auth`, or of its nearest ancestor in `text`."""
    for parse_events in (_parse_with_libyaml, _parse_with_python):
        with suppress(YAMLError):
            return _find_line_in_events(parse_events(text), field)
    return 1


def dump_yaml(values: Any) -> str:
    """Serialize `values` in block style, quoted so that a YAML 1.1 parser reads the same values."""
    start_events = events.StreamStartEvent(), events.DocumentStartEvent()
    stream = chain(start_events, _generate_events(values), (events.DocumentEndEvent(), events.StreamEndEvent()))
    return str(yaml.emit(stream, Dumper=yaml.CSafeDumper, allow_unicode=True, width=120))


def _describe_parse_error(error: MarkedYAMLError, text: str) -> str:
    line_index = error.problem_mark.line if error.problem_mark else 0
    context_line_index = error.context_mark.line if error.context_mark else line_index
    cause = str(error.problem)
    if context_line_index != line_index:
        cause += f", {error.context} from line {context_line_index + 1}"
    # The parser may notice invalid whitespace one line after it.
    first_index = max(line_index - 1, 0)
    suspect_lines = text.split("\n", line_index + 1)[first_index : line_index + 1]
    for line_number, line_text in enumerate(suspect_lines, first_index + 1):
        if match := INVALID_WHITESPACE_PATTERN.search(line_text):
            return f"{cause}. Line {line_number} has {WHITESPACE_NAMES[match[0][-1]]} where YAML needs plain spaces"
    if suspect_lines and suspect_lines[-1].startswith("```"):
        return f"{cause}. Remove the Markdown code fence"
    return cause


def _parse_with_libyaml(text: str) -> Iterator[Any]:
    return iter(yaml.CSafeLoader(text).get_event, None)


def _parse_with_python(text: str) -> Iterator[Any]:
    """Yield events from the pure-Python parser, which accepts more than libyaml but is many times slower."""
    event = None
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            if type(event) is events.ScalarEvent:  # join surrogate pairs, which JSON writes as two escapes
                event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            yield event
    except (ValueError, OverflowError):
        raise YamlError(event, "it has an escape sequence that is not a Unicode code point") from None


class _Anchor(NamedTuple):
    """An anchored value, and the size that each alias of it adds to the document."""

    value: Any
    value_count: int
    character_count: int
    height: int


class _ValueBuilder:
    """Builds JSON values from parser events, and enforces the limits on depth and alias expansion."""

    def __init__(self, stream: Iterator[Any]) -> None:
        self._stream = stream
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = self._character_count = self._max_depth = 0  # with aliases expanded
        self._aliased_value_count = self._aliased_character_count = 0

    def build_document(self) -> Any:
        document = None
        for event in self._stream:
            if type(event) is events.DocumentStartEvent:
                value = self._build_value(next(self._stream), 0)
                if document is not None and value is not None:
                    raise YamlError(event, "a second document begins here, but only one is allowed")
                document = document if value is None else value
        return document

    def _build_value(self, event: Any, depth: int) -> Any:
        if type(event) is events.AliasEvent:
            return self._resolve_alias(event, depth)
        if not event.anchor:
            return self._build_node(event, depth)
        start_value_count, start_character_count = self._value_count, self._character_count
        outer_max_depth, self._max_depth = self._max_depth, depth
        value = self._build_node(event, depth)
        self._anchors[event.anchor] = _Anchor(
            value,
            value_count=self._value_count - start_value_count,
            character_count=self._character_count - start_character_count,
            height=self._max_depth - depth,
        )
        self._max_depth = max(outer_max_depth, self._max_depth)
        return value

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        anchor = self._anchors.get(event.anchor)
        if anchor is None:
            raise YamlError(event, f"no anchor &{event.anchor[:100]} is fully defined before this alias")
        self._value_count += anchor.value_count
        self._character_count += anchor.character_count
        self._aliased_value_count += anchor.value_count
        self._aliased_character_count += anchor.character_count
        if self._aliased_value_count > MAX_ALIASED_VALUES or self._aliased_character_count > MAX_ALIASED_CHARACTERS:
            limits = f"{MAX_ALIASED_VALUES:,} values or {MAX_ALIASED_CHARACTERS // 2**20} MiB of text"
            raise YamlError(event, f"its aliases expand to more than {limits}")
        self._record_depth(event, depth + anchor.height)
        return anchor.value

    def _record_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise YamlError(event, f"it is nested deeper than {MAX_DEPTH} levels")
        self._max_depth = max(self._max_depth, depth)

    def _build_node(self, event: Any, depth: int) -> Any:
        self._value_count += 1
        if type(event) is events.ScalarEvent:
            self._character_count += len(event.value)
            if event.tag:
                return _resolve_tagged_scalar(event)
            return event.value if event.style else _resolve_plain_scalar(event.value)
        if event.tag and event.tag not in ("!", CORE_TAG_PREFIX + "map", CORE_TAG_PREFIX + "seq"):
            raise _build_unsupported_tag_error(event)
        self._record_depth(event, depth + 1)
        if type(event) is events.MappingStartEvent:
            return self._build_mapping(depth + 1)
        items = []
        while type(item := next(self._stream)) is not events.SequenceEndEvent:
            items.append(self._build_value(item, depth + 1))
        return items

    def _build_mapping(self, depth: int) -> dict[str, Any]:
        explicit_entries: dict[str, Any] = {}
        merged_entries: dict[str, Any] = {}
        while type(event := next(self._stream)) is not events.MappingEndEvent:
            is_scalar = type(event) is events.ScalarEvent
            key = self._build_value(event, depth) if event.anchor or not is_scalar else None
            key = event.value if is_scalar else key
            if not isinstance(key, str):
                raise YamlError(event, "a mapping key must be a string. Quote a value that begins with { or [")
            self._character_count += len(key)
            value = self._build_value(next(self._stream), depth)
            if key == "<<" and is_scalar and not event.style:
                for merge_source in value if isinstance(value, list) else [value]:
                    if not isinstance(merge_source, dict):
                        raise YamlError(event, "the merge key << requires a mapping or a list of mappings")
                    merged_entries.update(
                        {name: item for name, item in merge_source.items() if name not in merged_entries}
                    )
            elif key in explicit_entries:
                raise YamlError(event, f"the key {key[:100]} is repeated")
            else:
                explicit_entries[key] = value
        return merged_entries | explicit_entries if merged_entries else explicit_entries


def _resolve_plain_scalar(text: str) -> Any:
    if text in KEYWORD_VALUES:
        return KEYWORD_VALUES[text]
    if INTEGER_PATTERN.fullmatch(text):
        return int(text, 0)
    return float(text) if FLOAT_PATTERN.fullmatch(text) and math.isfinite(float(text)) else text


def _resolve_tagged_scalar(event: Any) -> Any:
    if event.tag in STRING_TAGS:
        return event.value
    name = event.tag.removeprefix(CORE_TAG_PREFIX)
    if name not in TYPES_BY_TAG:
        raise _build_unsupported_tag_error(event)
    if not isinstance(value := _resolve_plain_scalar(event.value), TYPES_BY_TAG[name]):
        raise YamlError(event, f"the value is not a valid !!{name}")
    return value


def _build_unsupported_tag_error(event: Any) -> YamlError:
    return YamlError(event, f"the YAML tag {event.tag.replace(CORE_TAG_PREFIX, '!!')[:100]} is not supported")


def _find_line_in_events(stream: Iterator[Any], field: str) -> int:
    """Descend from the root node, consuming one segment of `field` at each level."""
    line_index = 0
    node = next((event for event in stream if isinstance(event, events.NodeEvent)), None)
    while field and isinstance(node, events.CollectionStartEvent):
        for segment, mark, child in _iter_children(stream, node):
            if field == segment or field.startswith((f"{segment}.", f"{segment}[")):
                line_index, field, node = mark.line, field[len(segment) :].removeprefix("."), child
                break
            _skip_node(stream, child)
        else:
            break
    return line_index + 1


def _iter_children(stream: Iterator[Any], collection: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path segment, the mark and the first event of each child. The caller must consume its other events."""
    for index, event in enumerate(stream):
        if isinstance(event, events.CollectionEndEvent):
            return
        if type(collection) is events.SequenceStartEvent:
            yield f"[{index}]", event.start_mark, event
        else:
            yield getattr(event, "value", "."), event.start_mark, next(stream)


def _skip_node(stream: Iterator[Any], first_event: Any) -> None:
    depth = int(isinstance(first_event, events.CollectionStartEvent))
    while depth:
        event = next(stream)
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)


def _generate_events(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield events.MappingStartEvent(None, None, True)
        for key, item in value.items():
            yield _build_scalar_event(key)
            yield from _generate_events(item)
        yield events.MappingEndEvent()
    elif isinstance(value, list):
        yield events.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _generate_events(item)
        yield events.SequenceEndEvent()
    else:
        yield _build_scalar_event(value)


def _build_scalar_event(value: Any) -> Any:
    if not isinstance(value, str):
        text = "null" if value is None else re.sub(r"^(-?\d+)e", r"\1.0e", repr(value).lower())
        return events.ScalarEvent(None, None, (True, False), text)
    style = "|" if "\n" in value else None
    if not value.replace("\n", "").isprintable():
        style = '"'
    may_be_plain = not NEEDS_QUOTES_PATTERN.fullmatch(value)
    return events.ScalarEvent(None, None, (may_be_plain, True), value, style=style)
