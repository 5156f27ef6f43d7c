"""Loads relay.yaml."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reach_common import validation
from reach_common.documents import loader
from registry.config import RelayConfig

MAX_FILE_BYTES = 1024 * 1024


@contextmanager
def open_relay_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the values in the file. A ValidationError raised in the block gains the file name and line number."""
    document = loader.Document(loader.read_bounded_file(path, MAX_FILE_BYTES), str(path), MAX_FILE_BYTES)
    with document.locate_errors():
        values = {} if document.values is None else _drop_null_fields(document.values, "")
        validation.reject_nul_characters(values)
        yield values


def _drop_null_fields(node: Any, path: str) -> Any:
    """Treat a known field with a null value as omitted. Unknown fields are kept, so that validation reports them."""
    if isinstance(node, dict):
        return {
            key: _drop_null_fields(value, validation.join_path(path, key))
            for key, value in node.items()
            if value is not None or key not in validation.get_field_names_at_path(RelayConfig, path)
        }
    if isinstance(node, list):
        return [_drop_null_fields(item, f"{path}[{index}]") for index, item in enumerate(node)]
    return node
