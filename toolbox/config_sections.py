"""The `credentials` and `tools` sections of relay.yaml."""

from reach_common import validation
from reach_common.errors import prefix_error_path
from registry.config import RelayConfig
from registry.journal import FILE_ACTOR
from toolbox import actions
from toolbox.definition import ToolDefinition
from toolbox.models import Credential, Tool
from toolbox.specs import CredentialSpec


def apply_config_sections(relay_config: RelayConfig) -> None:
    """Store the file's credentials and tools, and delete those that were removed from it."""
    for name, values in relay_config.credentials.items():
        with prefix_error_path(f"credentials.{name}"):
            non_null_values = {key: value for key, value in values.items() if value is not None}
            spec = validation.convert_value(non_null_values, CredentialSpec, strict=False)
            actions.define_credential(name, spec, FILE_ACTOR)

    definitions = actions.parse_definitions(relay_config.tools)
    actions.save_tools(definitions, FILE_ACTOR)
    configured_names = {definition.spec.name for definition in definitions.values()}
    stored_names = Tool.objects.filter(set_by_file=True).values_list("name", flat=True)
    actions.delete_tools([name for name in stored_names if name not in configured_names], FILE_ACTOR)

    # An unchanged tool may not accept a changed credential.
    credentials = {row.name: row.values for row in Credential.objects.filter(set_by_file=True)}
    for tool in Tool.objects.filter(auth__in=relay_config.credentials):
        with prefix_error_path(f"credentials.{tool.auth}"):
            actions.validate_auth(ToolDefinition(tool.values), credentials)
    for row in Credential.objects.filter(set_by_file=True).exclude(name__in=relay_config.credentials):
        actions.delete_credential(row.name, FILE_ACTOR)
