"""Send a payload to a provider of a capability, and print the result."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import closing
from typing import Any

import msgspec

from agent_reach import Client
from agent_reach.cli import output, payloads
from agent_reach.cli.exit_codes import ExitCode

PASSTHROUGH_OPTIONS = (
    "timeout_ms",
    "schema_version",
    "idempotent",
    "idempotency_key",
    "session",
    "channels",
    "strategy",
    "priority",
)
LABEL_OPTIONS = "prefer", "require"


def add_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("capability", metavar="CAPABILITY")
    add_argument(
        "payload", metavar="PAYLOAD", nargs="?", default="{}", help="JSON, @FILE, or - for stdin (default: {})"
    )
    add_argument("--timeout-ms", type=int, metavar="MS", help="the call's deadline, in milliseconds")
    add_argument("--schema-version", metavar="VERSION", help="route only to endpoints that support VERSION")
    add_argument("--stream", action="store_true", help="print the agent's events as they arrive, one per line")
    add_argument("--idempotent", action=BooleanOptionalAction, help="whether the call is safe to retry")
    add_argument("--idempotency-key", metavar="TEXT", help="a repeat with the same TEXT returns the stored result")
    add_argument("--session", help="session ID; its calls are routed to the same endpoint")
    add_argument(
        "--channel", action="append", dest="channels", metavar="CHANNEL", help="use only CHANNEL; may be repeated"
    )
    add_argument("--strategy", choices=["priority", "fastest"], help="how channels are ordered")
    add_argument("--priority", choices=["high", "normal", "low"], help="the call's priority in queues")
    for option in LABEL_OPTIONS:
        help_text = f"{option} endpoints with this metadata; may be repeated"
        add_argument(f"--{option}", action="append", type=_parse_label, metavar="NAME=VALUE", help=help_text)


def run_command(client: Client, arguments: Namespace) -> ExitCode:
    values = vars(arguments)
    options: Any = {name: values[name] for name in PASSTHROUGH_OPTIONS if values[name] is not None}
    options |= {name: dict(values[name]) for name in LABEL_OPTIONS if values[name]}
    payload = payloads.read_payload(arguments.payload)
    if arguments.stream:
        with closing(client.stream(arguments.capability, payload, **options)) as events:
            for event in events:
                output.print_json({"event": event} if arguments.json else event)
    elif arguments.json:
        output.print_json({"result": client.reach(arguments.capability, payload, **options)})
    else:
        output.print_json(client.reach(arguments.capability, payload, **options), indent=2)
    return ExitCode.OK


def _parse_label(text: str) -> tuple[str, Any]:
    """Parse `NAME=VALUE`. The value is decoded as JSON if possible, and is otherwise a string."""
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise ArgumentTypeError(f"expected NAME=VALUE, such as dc=zone-a, not {text!r}")
    try:
        return name, msgspec.json.decode(value)
    except ValueError:
        return name, value
