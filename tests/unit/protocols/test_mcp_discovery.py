import re

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from protocols.mcp.client import discovery
from toolbox.specs import ToolName

SCHEMA_WORDS = st.sampled_from(
    ["type", "object", "string", "properties", "required", "items", "anyOf", "$ref", "#", "\0"]
)
SCHEMA_LIKE_VALUES = st.recursive(
    SCHEMA_WORDS | st.booleans() | st.none(), lambda values: st.lists(values) | st.dictionaries(SCHEMA_WORDS, values)
)
PREFIXES = st.sampled_from(["", "shop_"])


@given(st.text(max_size=128), PREFIXES)
def test_local_name_is_always_valid(remote_name, prefix):
    local_name = discovery.derive_local_name(remote_name, prefix)
    assert msgspec.convert(local_name, ToolName) == local_name


@given(st.from_regex(re.compile("[A-Za-z][A-Za-z0-9_-]{0,63}"), fullmatch=True), PREFIXES)
def test_valid_name_is_kept(name, prefix):
    remote_name = name[: 64 - len(prefix)]
    assert discovery.derive_local_name(remote_name, prefix) == prefix + remote_name


@given(SCHEMA_LIKE_VALUES, SCHEMA_LIKE_VALUES, SCHEMA_LIKE_VALUES)
def test_any_listed_tool_has_either_a_digest_or_an_error(name, input_value, output_value):
    object_schema = {"type": "object", "properties": {"a": input_value}}
    for listed_tool in (
        {"name": name, "inputSchema": input_value, "outputSchema": output_value},
        {"name": "a", "inputSchema": object_schema, "outputSchema": output_value},
        input_value,
    ):
        (tool,) = discovery.parse_tools([msgspec.Raw(msgspec.json.encode(listed_tool))], "").values()
        assert bool(tool.digest) != bool(tool.validation_error)
        assert "\0" not in tool.validation_error + tool.name
