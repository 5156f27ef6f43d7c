"""Adapters, one per tool protocol. To add a protocol, subclass `Adapter` and list it in `adapter_classes`."""

from typing import Any

from toolbox.adapters.base import Adapter
from toolbox.adapters.capability import CapabilityAdapter
from toolbox.adapters.graphql import GraphqlAdapter
from toolbox.adapters.grpc.adapter import GrpcAdapter
from toolbox.adapters.http import HttpAdapter
from toolbox.adapters.soap.adapter import SoapAdapter
from toolbox.adapters.sql.adapter import SqlAdapter

adapter_classes: dict[str, type[Adapter[Any, Any]]] = {
    "http": HttpAdapter,
    "graphql": GraphqlAdapter,
    "soap": SoapAdapter,
    "grpc": GrpcAdapter,
    "sql": SqlAdapter,
    "capability": CapabilityAdapter,
}
