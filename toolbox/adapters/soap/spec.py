"""The definition of a SOAP tool."""

from typing import Annotated

from msgspec import Meta

from toolbox.specs import NonEmptyText, ToolSpec


class SoapSpec(ToolSpec, frozen=True, kw_only=True):
    operation: NonEmptyText
    wsdl: Annotated[str, Meta(min_length=1)] | None = None
    port: NonEmptyText | None = None
