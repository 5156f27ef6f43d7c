"""Installs the A2A upstream protocol at start-up."""

from django.apps import AppConfig


class A2aConfig(AppConfig):
    name = "protocols.a2a"

    def ready(self) -> None:
        from protocols.a2a.client.discovery import A2aUpstream
        from protocols.probe_writer import probe_writer
        from routing import upstream_protocols

        upstream_protocols.protocols_by_name["a2a"] = A2aUpstream(probe_writer)
