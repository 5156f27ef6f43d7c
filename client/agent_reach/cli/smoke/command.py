"""Test a deployment with temporary agents. Requires an admin API key."""

import os
import signal
from argparse import ArgumentParser, Namespace
from typing import Any

from agent_reach import Client, ReachError
from agent_reach.cli import output
from agent_reach.cli.exit_codes import CommandError, ExitCode
from agent_reach.cli.smoke.checks import CHECKS
from agent_reach.cli.smoke.fixtures import SmokeFixture


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--advertise-host",
        metavar="HOST",
        default=os.environ.get("AGENT_REACH_ADVERTISE_HOST"),
        help="the host name at which the relay reaches this host, such as host.docker.internal",
    )


def run_command(client: Client, arguments: Namespace) -> ExitCode:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM cleans up like Ctrl-C
    passed_checks: list[dict[str, Any]] = []
    with SmokeFixture(client, arguments.url, arguments.advertise_host) as fixture:
        for check in CHECKS:
            name = check.__name__.removeprefix("check_")
            try:
                metrics = check(fixture)
            except (ReachError, CommandError) as error:
                cause = (
                    error
                    if isinstance(error, CommandError)
                    else CommandError.from_reach_error(error, fixture.get_error_hint(error))
                )
                extra_fields = cause.problem | {"check": name, "passed": passed_checks}
                raise CommandError(cause.exit_code, f"Check {name} failed. {cause}", extra_fields) from None
            passed_checks.append({"check": name, **metrics})
            if not arguments.json:
                output.print_line(f"ok  {name:<10}" + "  ".join(f"{label}={value}" for label, value in metrics.items()))
    if arguments.json:
        output.print_json({"passed": passed_checks})
    return ExitCode.OK
