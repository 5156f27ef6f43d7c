"""Name resolution with the SSRF check, for protocols whose libraries open their own connections.

Those libraries are given checked IP addresses, and never resolve a host name themselves.
"""

import socket
from collections.abc import Sequence

from agent_reach.dispatch.outcome import Outcome
from reach_common.http import ssrf
from toolbox.adapters.base import UpstreamError


def resolve_allowed_addresses(host: str, denied_networks: Sequence[ssrf.Network]) -> list[str]:
    """Return the IP addresses of `host` that pass the SSRF check, or raise `UpstreamError`. This blocks."""
    try:
        address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UpstreamError(f"DNS resolution of {host} failed", Outcome.UNREACHABLE) from None
    rejection_reasons = {
        str(address[0]): ssrf.get_address_rejection_reason(str(address[0]), denied_networks)
        for *_, address in address_infos
    }
    if allowed_addresses := [address for address, reason in rejection_reasons.items() if not reason]:
        return allowed_addresses
    raise UpstreamError(str(next(iter(rejection_reasons.values()))), Outcome.UNREACHABLE)
