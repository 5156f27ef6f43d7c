"""Fingerprints a handler, to distinguish its replicas from other handlers with the same function name."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

from agent_reach.wire.messages import HandlerIdentity

MAIN_MODULE_NAMES = ("__main__", "__mp_main__")  # the second is the script in a child of multiprocessing
# A timestamp, commit hash or version in a directory name, which differs between releases of one program.
RELEASE_ID = re.compile(r"[0-9a-f]{7,}|\d+(?:[._-]\d+)+|\d{4,}|\bv\d+\b|(?<=releases[/\\])[^/\\]+")


def identify_handler(function: Callable[..., Any], subscriber_globals: dict[str, Any]) -> HandlerIdentity:
    """Return the identity of `function`, which the module with `subscriber_globals` subscribes."""
    function = inspect.unwrap(function)
    function_globals = getattr(function, "__globals__", {"__name__": getattr(function, "__module__", None)})
    qualified_name = getattr(function, "__qualname__", type(function).__qualname__)
    module, origins = _describe_module(function_globals)
    # A shared decorator or factory gives the same nested function to every module that uses it.
    is_from_factory = "<locals>" in qualified_name and function_globals is not subscriber_globals
    subscriber_origins = _describe_module(subscriber_globals)[1] if is_from_factory else [""]
    fingerprints = [
        sha256(ascii((qualified_name, *pair)).encode()).hexdigest()[:32]
        for pair in product(origins, subscriber_origins)
    ]
    return HandlerIdentity(ascii(f"{module}.{qualified_name}")[1:-1][-200:], fingerprints)


def _describe_module(module_globals: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the module's name and its origins. Two modules that share any origin count as the same.

    A module in a package is identified by its name. The name of a script or top-level module, such as `main`, is
    ambiguous, so its directory or its source must match too: an edit preserves the first, and a copy the second.
    """
    module = module_globals.get("__name__") or ""
    path = Path(module_globals["__file__"]).absolute() if module_globals.get("__file__") else None
    if module in MAIN_MODULE_NAMES:
        module = getattr(module_globals.get("__spec__"), "name", None) or (path.stem if path else "__main__")
    origins = [str(path)] if path else []
    if "." in module:
        origins.append(module)
    elif path:
        origins.append(f"{module} in {RELEASE_ID.sub('', str(path.parent))}")
        with suppress(OSError):  # a frozen or zipped program has no source file
            origins.append(f"{module} with {sha256(path.read_bytes()).hexdigest()}")
    elif module == "__main__" and sys.argv[:1] == ["-c"]:
        origins += sys.orig_argv[-len(sys.argv) :][:1]  # the source that follows -c
    else:
        origins.append(module)
    return module, origins
