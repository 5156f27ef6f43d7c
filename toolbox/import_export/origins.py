"""Where a tool sends its requests, and which secrets go with them."""

from typing import Any
from urllib.parse import urlsplit

from reach_common.errors import ValidationError

DEFAULT_PORT_SUFFIXES = {"http": ":80", "https": ":443"}


def get_origin(values: dict[str, Any]) -> str:
    """Return the origin of the tool's `endpoint`, in lower case and without user info or a default port."""
    try:
        parts = urlsplit(values["endpoint"].lower())
    except ValueError as error:
        raise ValidationError("endpoint", f"is not a valid URL ({error}).") from None
    host = parts.netloc.rpartition("@")[2].removesuffix(DEFAULT_PORT_SUFFIXES.get(parts.scheme, ""))
    return f"{parts.scheme}://{host}" if host else str(values["endpoint"])


def describe_secrets(values: dict[str, Any]) -> str:
    """Describe the credential and custom headers that a tool sends, or return an empty string if it sends none."""
    credentials = [f"credential {values['auth']}"] if values.get("auth") else []
    headers = [f"header {name}" for name in values.get("headers", ()) if name.lower() != "content-type"]
    return " and ".join(credentials + headers)
