"""Stop routing new calls to an endpoint, or resume. Requires an admin API key."""

from argparse import ArgumentParser, Namespace

from agent_reach import Client
from agent_reach.cli import api, output
from agent_reach.cli.exit_codes import ExitCode


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("agent_id", metavar="AGENT_ID", type=api.parse_name)
    parser.add_argument("--resume", action="store_true", help="resume routing calls to the endpoint")


def run_command(client: Client, arguments: Namespace) -> ExitCode:
    endpoint = client.api("PATCH", f"/api/endpoints/{arguments.agent_id}", {"drained": not arguments.resume})
    if arguments.json:
        output.print_json({"agent_id": endpoint["agent_id"], "drained": endpoint["drained"]})
    elif arguments.resume:
        output.print_line(f"Resumed {arguments.agent_id}.")
    else:
        output.print_line(
            f"Drained {arguments.agent_id}. Calls in flight finish; no new calls are routed to it until --resume."
        )
    return ExitCode.OK
