"""SSRF protection: which addresses the relay may connect to.

Loopback and private networks are allowed, because agents run there.
"""

import re
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from yarl import URL

Network = IPv4Network | IPv6Network

METADATA_HOST_NAMES = {
    "instance-data",
    "instance-data.ec2.internal",
    "metadata",
    "metadata.goog",
    "metadata.google.internal",
    "metadata.tencentyun.com",
}
# Cloud metadata services that are outside the link-local ranges.
METADATA_ADDRESSES = {
    ip_address(address)
    for address in ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254")
}
_NAT64_NETWORK = ip_network("64:ff9b::/96")
_HOST_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*(?!(\d+|0x[0-9a-f]*)$)[a-z0-9_-]{1,63}")


def get_url_rejection_reason(text: str, denied_networks: Sequence[Network]) -> str | None:
    """Return why the URL `text` is not allowed, or None. It does not resolve the host name."""
    try:
        url = URL(text)
        host = url.raw_host or ""
    except (ValueError, IndexError) as error:
        return f"is not a URL ({error})"
    if url.scheme not in ("http", "https") or not host or not url.port or not text.isprintable() or " " in text:
        return "must be an http:// or https:// URL with a host, such as http://127.0.0.1:8080/reach"
    if url.user is not None or url.password is not None:
        return "must not contain a user name or password; use auth_token"
    if host.removesuffix(".") in METADATA_HOST_NAMES:
        return f"{host} is a cloud metadata service"
    try:
        address_reason = get_address_rejection_reason(host, denied_networks)
    except ValueError:
        # A host name must not end in a number, because resolvers read 127.1 and 0x7f000001 as addresses.
        is_host_name = _HOST_NAME.fullmatch(host.removesuffix("."))
        return None if is_host_name else f"{host} is neither a host name nor a full IP address"
    return address_reason or ("must not contain an IPv6 zone id" if "%" in host else None)


def get_address_rejection_reason(text: str, denied_networks: Sequence[Network]) -> str | None:
    """Return why the IP address `text` is not allowed, or None. Raise ValueError if it is not an address."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64_NETWORK):
        return get_address_rejection_reason(str(IPv4Address(address.packed[-4:])), denied_networks)
    if address.is_link_local:
        return f"{address} is a link-local address"
    if address in METADATA_ADDRESSES:
        return f"{address} is a cloud metadata service"
    if address.is_unspecified or address.is_multicast:
        return f"{address} is not a unicast address; use the address at which the relay can connect to the agent"
    for network in denied_networks:
        if address in network:
            return f"{address} is in the denied network {network}"
    return None
