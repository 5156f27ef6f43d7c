import json

import msgspec
import pytest
from a2a import types
from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.wire.types import Tag
from protocols import jsonrpc
from protocols.a2a import message_parts, request_parser, wire
from protocols.a2a.card_parser import Skill, parse_card
from protocols.a2a.compat import sdk_conversions
from reach_common.errors import ValidationError

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.text(),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=6,
)
FIELD_SPELLINGS = "taskId", "task_id", "TASKID", "tas\N{KELVIN SIGN}Id", "contextId", "context_id", "parts"


def encode_raw(value):
    return msgspec.Raw(json.dumps(value).encode())


def test_task_states_match_the_sdk():
    assert list(wire.TASK_STATES) == [types.TaskState.Name(number) for number in range(len(types.TaskState.keys()))]


def test_error_codes_match_the_sdk():
    sdk_codes = {error_class.__name__: code for error_class, code in JSON_RPC_ERROR_CODE_MAP.items()}
    relay_codes = {
        "TaskNotFoundError": wire.TASK_NOT_FOUND,
        "TaskNotCancelableError": wire.TASK_NOT_CANCELABLE,
        "PushNotificationNotSupportedError": wire.PUSH_NOT_SUPPORTED,
        "UnsupportedOperationError": wire.UNSUPPORTED_OPERATION,
        "ContentTypeNotSupportedError": wire.CONTENT_TYPE_NOT_SUPPORTED,
        "InvalidAgentResponseError": wire.INVALID_AGENT_RESPONSE,
        "ExtendedAgentCardNotConfiguredError": wire.EXTENDED_AGENT_CARD_NOT_CONFIGURED,
        "ExtensionSupportRequiredError": wire.EXTENSION_SUPPORT_REQUIRED,
        "VersionNotSupportedError": wire.VERSION_NOT_SUPPORTED,
    }
    assert relay_codes == {name: sdk_codes[name] for name in relay_codes}


@pytest.mark.parametrize("version_field", [{}, {"protocolVersion": "0.3.0"}, {"protocolVersion": "0.2.9"}])
def test_v03_card_gives_its_json_rpc_interface(version_field):
    other_interfaces = [{"url": "http://a/rpc", "transport": "JSONRPC"}]
    fields = {"url": "http://a/grpc", "preferredTransport": "GRPC", "additionalInterfaces": other_interfaces}
    card = parse_card(json.dumps(fields | version_field).encode())
    assert card.select_version("1.0") == "0.3"
    assert card.url == "http://a/rpc"


@given(st.text(), st.text())
def test_skill_tag_is_empty_or_a_valid_stable_tag(skill_id, name):
    if tag := Skill(skill_id, name).capability_tag:
        assert Skill(msgspec.convert(tag, Tag)).capability_tag == tag


@given(st.dictionaries(st.text(), JSON_VALUES, max_size=3), st.permutations(wire.VERSIONS))
def test_object_payload_round_trips_through_a_message_and_its_translation(payload, versions):
    version, other_version = versions
    raw_params = msgspec.json.encode({"message": message_parts.build_message([encode_raw(payload)], "user", version)})
    translated_params = sdk_conversions.convert_params(raw_params, wire.Operation.SEND, other_version)
    for params in (json.loads(raw_params), translated_params):
        message = request_parser.parse_object(encode_raw(params["message"]), "")
        assert msgspec.json.decode(message_parts.extract_payload(message)) == payload


@given(st.lists(st.tuples(st.sampled_from(FIELD_SPELLINGS), JSON_VALUES), max_size=4))
def test_only_checked_ids_are_forwarded(fields):
    message_text = ", ".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields)
    rpc_request = jsonrpc.Request("2.0", "SendMessage", msgspec.Raw(f'{{"message": {{{message_text}}}}}'.encode()), 1)
    try:
        request = request_parser.parse_request(rpc_request, "1.0")
    except (jsonrpc.JsonRpcError, ValidationError):
        assert any(name != "parts" for name, _ in fields)
        return
    ((_, forwarded_fields),) = json.loads(msgspec.json.encode(request.params), object_pairs_hook=list)
    checked_ids = {"taskId": request.task_id, "contextId": request.context_id}
    for name, value in forwarded_fields:
        assert name == "parts" or value == checked_ids[name]
