"""Conversion between JSON and a gRPC method's protobuf messages. Everything here blocks."""

from base64 import b64decode
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError
from msgspec import Raw

from agent_reach.dispatch.outcome import Outcome
from reach_common.errors import ValidationError
from toolbox.adapters.base import ArgumentMismatch, UpstreamError
from toolbox.error_messages import format_names
from toolbox.json_codec import encode_json, encode_result

# A descriptor set built without --include_imports lacks the well-known types.
WELL_KNOWN_FILES = {
    f"google/protobuf/{name}.proto": import_module(f"google.protobuf.{name}_pb2").DESCRIPTOR.serialized_pb
    for name in ("any", "descriptor", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers")
}


class MethodCodec:
    """Encodes the requests and decodes the responses of one unary method."""

    def __init__(self, name: str, files: Iterable[Any]) -> None:
        """Find the method `name` in the file descriptors `files`, or raise `ValidationError`."""
        files_by_name = {file.name: file for file in (*map(parse_file_descriptor, WELL_KNOWN_FILES.values()), *files)}
        dependencies = {file_name: file.dependency for file_name, file in files_by_name.items()}
        self._pool = descriptor_pool.DescriptorPool()
        try:
            for file_name in TopologicalSorter(dependencies).static_order():
                if file_name not in files_by_name:
                    raise ValidationError("descriptor_set", f"is missing {file_name}. Build it with --include_imports.")
                self._pool.Add(files_by_name[file_name])
        except (TypeError, CycleError) as error:
            raise ValidationError("descriptor_set", f"is inconsistent: {str(error)[:200]}.") from None
        methods = {
            f"{service.full_name}/{method.name}": method
            for file_name in files_by_name
            for service in self._pool.FindFileByName(file_name).services_by_name.values()
            for method in service.methods
        }
        if (method := methods.get(name)) is None:
            raise ValidationError("method", f"{name} was not found. The methods are: {format_names(list(methods))}.")
        if method.client_streaming or method.server_streaming:
            raise ValidationError("method", f"{name} is a streaming method; it must be unary.")
        self._request_class = message_factory.GetMessageClass(method.input_type)
        self._response_class = message_factory.GetMessageClass(method.output_type)

    @classmethod
    def from_descriptor_set(cls, name: str, descriptor_set_base64: str) -> "MethodCodec":
        try:
            serialized = b64decode("".join(descriptor_set_base64.split()), validate=True)
            files = descriptor_pb2.FileDescriptorSet.FromString(serialized).file
        except (ValueError, DecodeError):
            raise ValidationError(
                "descriptor_set", "must be the base64-encoded output of protoc --descriptor_set_out."
            ) from None
        return cls(name, files)

    def encode_request(self, arguments: dict[str, Any]) -> bytes:
        try:
            message = json_format.Parse(encode_json(arguments), self._request_class(), descriptor_pool=self._pool)
        except json_format.ParseError as error:
            raise ArgumentMismatch(" ".join(str(error).split())) from None
        if missing_fields := message.FindInitializationErrors():
            raise ArgumentMismatch(f"Required fields are missing: {format_names(missing_fields)}.")
        return bytes(message.SerializeToString())

    def decode_response(self, response: bytes) -> Raw:
        try:
            fields = json_format.MessageToDict(
                self._response_class.FromString(response),
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
                descriptor_pool=self._pool,
            )
        except (DecodeError, json_format.Error, TypeError, ValueError):
            raise UpstreamError(
                "the response does not match the protobuf descriptors", Outcome.INVALID_RESULT, has_response=True
            ) from None
        return encode_result(fields)


def parse_file_descriptor(serialized: bytes) -> Any:
    return descriptor_pb2.FileDescriptorProto.FromString(serialized)
