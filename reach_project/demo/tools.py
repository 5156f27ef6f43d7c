"""The demo's tool definitions. The service that they call runs in the demo agents' process."""

import os
import secrets
import socket
from typing import Any

from toolbox import actions
from toolbox.models import Tool
from toolbox.specs import CredentialSpec

CREDENTIAL_NAME = "demo_shop"
TOOLS_BY_PATH: dict[str, dict[str, Any]] = {
    "/orders/{order_id}": {
        "name": "demo_order_status",
        "description": "Looks up one order. Not for changing it.",
        "input_schema": {"order_id": {"type": "integer", "minimum": 1, "description": "As on the receipt"}},
        "output_schema": {
            "status": {"type": "string", "description": "paid, shipped or delivered"},
            "total": {"type": "float", "description": "In euros, tax included"},
        },
        "output_filter": ["status", "total"],
        "max_concurrency": 8,
    },
    "/stock/{product}": {
        "name": "demo_stock_level",
        "description": "Says how many of a product can be ordered now.",
        "input_schema": {"product": {"type": "string", "examples": ["kettle"]}},
        # `eta` has no description on purpose, so that admin and the console show their warning.
        "output_schema": {"available": {"type": "integer", "description": "Not yet reserved"}, "eta": "integer"},
        "policy": {"timeout": {"deadline_ms": 5000}},
        "rate_per_second": 20,
    },
}


def install_tools(actor: str) -> None:
    """Define the tools with a new port and token, which the agents' process inherits through DEMO_SHOP."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_urlsafe()
    os.environ["DEMO_SHOP"] = f"{port} {token}"
    actions.define_credential(CREDENTIAL_NAME, CredentialSpec("bearer", token), actor)
    for path, default_definition in TOOLS_BY_PATH.items():
        existing_tool = Tool.objects.filter(name=default_definition["name"]).first()
        definition = (
            existing_tool.values if existing_tool else default_definition | {"method": "GET", "auth": CREDENTIAL_NAME}
        )
        actions.define_tool(definition | {"endpoint": f"http://127.0.0.1:{port}{path}"}, actor)
