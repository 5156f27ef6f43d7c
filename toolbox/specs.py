"""The structure of tool and credential definitions, shared by relay.yaml, the API and the admin."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from agent_reach.wire.types import Count, Rate, StrictStruct, Url, make_pattern_constraint
from reach_common.errors import ValidationError
from registry.config import PolicyValues

ToolName = Annotated[str, make_pattern_constraint("[A-Za-z][A-Za-z0-9_-]*", "a name of letters, digits, _ and -", 64)]
HeaderName = Annotated[str, make_pattern_constraint("[A-Za-z0-9!#$%&'*+.^_`|~-]+", "the name of an HTTP header", 200)]
HeaderValue = Annotated[str, make_pattern_constraint("[ -~]*", "printable ASCII", 4096)]
EnvVariableName = Annotated[
    str, make_pattern_constraint("[A-Za-z_][A-Za-z0-9_]*", "the name of an environment variable", 200)
]
FieldPath = Annotated[str, make_pattern_constraint(r"[^.]+(\.[^.]+)*", "a field, or a path such as items.price", 500)]
NonEmptyText = Annotated[str, Meta(min_length=1, max_length=2000)]
ToolValues = Annotated[dict[str, Any], Meta(description="A tool, as in relay.yaml")]


class ToolSpec(StrictStruct, frozen=True, kw_only=True):
    """The keys common to all tools. Each adapter subclasses it to add its protocol's keys."""

    name: ToolName
    description: Annotated[str, Meta(max_length=10_000)] = ""
    protocol: str = "http"
    endpoint: Url
    auth: ToolName | None = None
    input_schema: dict[str, Any] = {}
    output_schema: dict[str, Any] | None = None
    output_filter: Annotated[list[FieldPath], Meta(max_length=1000)] = []
    idempotent: bool | None = None
    policy: PolicyValues = {}
    fallback: ToolName | None = None
    max_concurrency: Count | None = None
    rate_per_second: Rate | None = None


class CredentialSpec(StrictStruct, frozen=True, omit_defaults=True):
    """A credential.

    Its secret (a token, API key, password or client secret) is given as `secret`, or read from the environment variable
    named by `env`.
    """

    type: Literal["bearer", "api_key", "basic", "oauth2"]
    secret: Annotated[str, Meta(min_length=1, max_length=16_384)] | None = None
    env: EnvVariableName | None = None
    header: HeaderName | None = None
    query: NonEmptyText | None = None
    username: NonEmptyText | None = None
    token_url: Url | None = None
    client_id: NonEmptyText | None = None
    scopes: list[NonEmptyText] = []
    client_auth: Literal["basic", "body"] = "basic"

    def validate_fields(self) -> None:
        """Raise `ValidationError` if a field is missing, does not apply to `type`, or conflicts with another."""
        required_fields = {"basic": ["username"], "oauth2": ["token_url", "client_id"]}.get(self.type, [])
        allowed_fields = {*required_fields, *{"api_key": ["header", "query"], "oauth2": ["scopes"]}.get(self.type, [])}
        for name in ("header", "query", "username", "token_url", "client_id", "scopes"):
            if name in required_fields and not getattr(self, name):
                raise ValidationError(name, f"is required for type={self.type}.")
            if name not in allowed_fields and getattr(self, name):
                raise ValidationError(name, f"does not apply to type={self.type}.")
        for first_field, second_field in (("secret", "env"), ("header", "query")):
            if getattr(self, first_field) and getattr(self, second_field):
                raise ValidationError(second_field, f"cannot be combined with {first_field}.")
