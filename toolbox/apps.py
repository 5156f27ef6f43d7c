"""Registers the `tools` and `credentials` sections of relay.yaml at startup."""

from django.apps import AppConfig


class ToolboxConfig(AppConfig):
    name = "toolbox"

    def ready(self) -> None:
        from registry.actions import apply_config
        from toolbox.config_sections import apply_config_sections

        apply_config.section_handlers.append(apply_config_sections)
