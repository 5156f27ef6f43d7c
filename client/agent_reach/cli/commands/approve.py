"""Approve a capability for the API keys that requested it. Requires an admin API key."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from agent_reach import Client, InvalidRequest
from agent_reach.cli import api, output
from agent_reach.cli.exit_codes import CommandError, ExitCode


def add_arguments(parser: ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("tag", metavar="TAG", type=api.parse_name)
    add_argument(
        "--for",
        dest="keys",
        action="extend",
        nargs="+",
        metavar="KEY_NAME",
        help="API key names; required if several requested it",
    )
    add_argument("--idempotent", action=BooleanOptionalAction, help="whether its calls are safe to retry")
    add_argument("--description", metavar="TEXT", help="what the capability does")


def run_command(client: Client, arguments: Namespace) -> ExitCode:
    values = vars(arguments)
    body = {name: values[name] for name in ("keys", "idempotent", "description") if values[name] is not None}
    try:
        capability = client.api("POST", f"/api/capabilities/{arguments.tag}/approve", body)
    except InvalidRequest as error:
        raise CommandError.from_reach_error(
            error, "Pass the API key names with --for." if error.problem.get("field") == "keys" else ""
        ) from None
    if arguments.json:
        output.print_json(capability)
    else:
        output.print_line(f"Approved {arguments.tag}{' for ' + ', '.join(arguments.keys) if arguments.keys else ''}.")
    return ExitCode.OK
