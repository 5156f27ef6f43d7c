"""Parses the arguments, runs a subcommand, and converts any error to a message and an exit code."""

import io
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import NoReturn

from agent_reach import AccessDenied, Client, InvalidRequest, ReachError
from agent_reach.cli import output
from agent_reach.cli.commands import approve, call, drain, status
from agent_reach.cli.exit_codes import CommandError, ExitCode
from agent_reach.cli.smoke import command as smoke

COMMANDS = {"call": call, "status": status, "approve": approve, "drain": drain, "smoke": smoke}
DESCRIPTION = "Call and manage agents through an Agent-Reach relay. The API key is read from AGENT_REACH_KEY."


class RaisingArgumentParser(ArgumentParser):
    """Raises CommandError on a usage error instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise CommandError(ExitCode.USAGE, f"{message}. See `{self.prog} --help`.")


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    logging.getLogger().addHandler(logging.NullHandler())  # the library also raises every error that it logs
    try:
        return _run_command(sys.argv[1:])
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again at exit
        return ExitCode.CLOSED_PIPE


def _run_command(argv: list[str]) -> ExitCode:
    try:
        arguments = _parse_arguments(argv)
        return ExitCode(COMMANDS[arguments.command].run_command(_create_client(arguments.url), arguments))
    except BrokenPipeError:
        raise
    except CommandError as error:
        command_error = error
    except ReachError as error:
        command_error = CommandError.from_reach_error(error)
    except KeyboardInterrupt:
        command_error = CommandError(ExitCode.INTERRUPTED, "Interrupted.")
    except Exception as error:  # such as a full disk, or JSON from a server that is not a relay
        command_error = CommandError(ExitCode.FAILED, f"Unexpected {type(error).__name__}: {error}")
    trace_id = command_error.problem.get("trace_id")
    output.print_error(
        f"{command_error} ({command_error.problem['code']}, trace_id={trace_id})" if trace_id else str(command_error)
    )
    if "--json" in argv:  # argument parsing itself may have failed
        with suppress(OSError):
            output.print_json({"error": command_error.problem})
    return command_error.exit_code


def _parse_arguments(argv: list[str]) -> Namespace:
    common_parser = RaisingArgumentParser("agent-reach", add_help=False, allow_abbrev=False)
    common_parser.add_argument("--url", help="relay URLs, comma-separated (default: AGENT_REACH_URL)")
    common_parser.add_argument("--json", action="store_true", help="print only JSON on stdout, errors included")
    parser = RaisingArgumentParser("agent-reach", description=DESCRIPTION, parents=[common_parser], allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        help_text = module.__doc__
        module.add_arguments(
            subparsers.add_parser(
                name, help=help_text, description=help_text, parents=[common_parser], allow_abbrev=False
            )
        )
    arguments, remaining_argv = common_parser.parse_known_args(argv)
    if not remaining_argv or remaining_argv[0] not in COMMANDS:
        return parser.parse_args(argv)  # prints the help, or raises a usage error
    # Use the subcommand's parser directly: only `parse_intermixed_args` lets an option precede an optional positional.
    arguments.command = remaining_argv[0]
    return subparsers.choices[remaining_argv[0]].parse_intermixed_args(remaining_argv[1:], arguments)


def _create_client(url: str | None) -> Client:
    try:
        return Client(url)
    except InvalidRequest as error:
        raise CommandError(ExitCode.USAGE, str(error)) from None
    except AccessDenied as error:
        cause = "must be printable ASCII with no spaces" if os.environ.get("AGENT_REACH_KEY") else "is not set"
        detail = f"AGENT_REACH_KEY {cause}. Set it to an API key of the relay."
        raise CommandError(ExitCode.ACCESS_DENIED, detail, {"code": error.code}) from None
