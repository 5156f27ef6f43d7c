"""List the endpoints, least healthy first, and the capabilities that await approval."""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich.text import Text

from agent_reach import AccessDenied, Client
from agent_reach.cli import api, output
from agent_reach.cli.exit_codes import ExitCode
from agent_reach.cli.output import make_cell

Row = dict[str, Any]

UNHEALTHY_STATE_COLORS = {"unreachable": "red", "open": "red", "half_open": "yellow", "stale": "yellow"}  # worst first
STATE_COLORS = UNHEALTHY_STATE_COLORS | {"healthy": "green"}
HEADINGS = "Endpoint", "Capabilities", "Health", "Channel", "Breaker", "Weight", "Drained", "Backlog"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("agent_id", metavar="AGENT_ID", nargs="?", type=api.parse_name, help="only this endpoint")


def run_command(client: Client, arguments: Namespace) -> ExitCode:
    if arguments.agent_id:
        endpoint_rows, pending_requests = [client.api("GET", f"/api/endpoints/{arguments.agent_id}")], None
    else:
        endpoint_rows, pending_requests = api.fetch_all_pages(client, "/api/endpoints"), _fetch_pending_requests(client)
    endpoints = sorted(map(_mark_stale_health, endpoint_rows), key=_get_sort_key)
    unhealthy_endpoints = [endpoint for endpoint in endpoints if _is_unhealthy(endpoint)]
    if arguments.json:
        unhealthy_ids = [endpoint["agent_id"] for endpoint in unhealthy_endpoints]
        output.print_json({"endpoints": endpoints, "unhealthy": unhealthy_ids, "pending": pending_requests})
    else:
        _print_status(endpoints, unhealthy_endpoints, pending_requests)
    return ExitCode.UNHEALTHY if unhealthy_endpoints else ExitCode.OK


def _fetch_pending_requests(client: Client) -> list[Row] | None:
    """Return the pending capability requests, or None if the API key is not an admin API key."""
    try:
        return api.fetch_all_pages(client, "/api/capability-requests")
    except AccessDenied:
        return None


def _mark_stale_health(endpoint: Row) -> Row:
    """Set `health` to "stale" if it is outdated. The API returns the last known health regardless of its age."""
    is_stale = endpoint["health_stale"] and endpoint["health"] != "unreachable"
    return endpoint | {"health": "stale"} if is_stale else endpoint


def _get_breaker_states(endpoint: Row) -> dict[str, str]:
    """Return the breaker state by channel, including a tripped in-process channel that was auto-discovered."""
    tripped_states = {channel: state for channel, state in endpoint["breakers"].items() if state != "closed"}
    return dict.fromkeys(endpoint["supported_channels"], "closed") | tripped_states


def _get_unhealthy_flags(endpoint: Row) -> list[bool]:
    """Return, for each unhealthy state from worst to least bad, whether `endpoint` is in it."""
    states = {endpoint["health"], *_get_breaker_states(endpoint).values()}
    return [state in states for state in UNHEALTHY_STATE_COLORS]


def _is_unhealthy(endpoint: Row) -> bool:
    """Return whether `endpoint` is in an unhealthy state. A drained endpoint never counts."""
    return any(_get_unhealthy_flags(endpoint)) and not endpoint["drained"]


def _get_sort_key(endpoint: Row) -> tuple[list[bool], str]:
    warning_flags = endpoint["drained"], endpoint["pending_capabilities"], endpoint["health"] != "healthy"
    flags = _is_unhealthy(endpoint), *_get_unhealthy_flags(endpoint), *warning_flags
    return [not flag for flag in flags], endpoint["agent_id"]


def _print_status(endpoints: list[Row], unhealthy_endpoints: list[Row], pending_requests: list[Row] | None) -> None:
    if endpoints:
        output.print_table(HEADINGS, map(_build_row, endpoints))
    else:
        output.print_line("No endpoints are visible to this API key.")
    if unhealthy_endpoints:
        output.print_line("")
        output.print_table(
            ("Unhealthy", "Reason"),
            (
                [make_cell(endpoint["agent_id"]), make_cell(*_list_unhealthy_reasons(endpoint))]
                for endpoint in unhealthy_endpoints
            ),
        )
    if pending_requests:
        output.print_line("")
        rows = ([make_cell(request["tag"]), make_cell(request["key"])] for request in pending_requests)
        output.print_table(("Pending capability", "Requested by API key"), rows)
        output.print_line("To approve a capability: agent-reach approve TAG --for KEY_NAME")


def _build_row(endpoint: Row) -> list[Text]:
    breakers = _get_breaker_states(endpoint)
    return [
        make_cell(endpoint["agent_id"]),
        make_cell(*endpoint["capabilities"], *(f"{tag} (pending)" for tag in endpoint["pending_capabilities"])),
        _make_state_cell(endpoint["health"]),
        make_cell(*breakers),
        Text("\n").join(map(_make_state_cell, breakers.values())),
        make_cell(endpoint["weight"]),
        make_cell("yes" if endpoint["drained"] else "no"),
        make_cell(endpoint["backlog"]),
    ]


def _make_state_cell(state: str) -> Text:
    return make_cell(state, style=STATE_COLORS.get(state, ""))


def _list_unhealthy_reasons(endpoint: Row) -> list[str]:
    reasons = [f"unreachable after {endpoint['health_reason']}"] if endpoint["health"] == "unreachable" else []
    if endpoint["health_stale"]:
        reasons.append("no recent health check; verify that Celery beat and a worker are running")
    reasons += [
        f"{channel} circuit breaker is {state}"
        for channel, state in _get_breaker_states(endpoint).items()
        if state != "closed"
    ]
    if endpoint["breaker"] != "closed":
        reasons.append(endpoint["breaker_reason"])
    return reasons
