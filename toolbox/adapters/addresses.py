"""Validation of the addresses in a tool's definition. No host name is resolved here."""

import re
from collections.abc import Sequence
from urllib.parse import SplitResult, urlsplit

from reach_common.errors import ValidationError
from reach_common.http import ssrf


def parse_endpoint(endpoint: str, schemes: tuple[str, ...], example: str) -> SplitResult:
    """Split the URL `endpoint`, or raise a `ValidationError` that shows `example`."""
    try:
        parts = urlsplit(endpoint)
        is_well_formed = endpoint.isprintable() and " " not in endpoint and not parts.fragment
        if is_well_formed and parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise ValidationError("endpoint", f"must have the form {example}.")


def validate_host(endpoint: str, denied_networks: Sequence[ssrf.Network]) -> None:
    """Apply the SSRF check to the host and port of `endpoint`, whatever its scheme."""
    validate_http_url("endpoint", f"http://{urlsplit(endpoint).netloc.rpartition('@')[2]}", denied_networks)


def validate_http_url(field: str, url: str, denied_networks: Sequence[ssrf.Network]) -> None:
    """Raise a `ValidationError` for `field` if `url` is malformed or fails the SSRF check."""
    if re.match(r"[^/]*//[^/?#]*@", url):
        raise ValidationError(field, "must not contain a user name or password. Use a credential.")
    if rejection_reason := ssrf.get_url_rejection_reason(url, denied_networks):
        raise ValidationError(field, f"{rejection_reason}.")
