"""Durable writes of files that hold secrets."""

import os
import tempfile
from pathlib import Path


def write_private_file(path: Path, content: str) -> None:
    """Replace `path` atomically with a file that only its owner can read."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
        temporary_file = Path(directory) / path.name
        temporary_file.touch(mode=0o600)
        temporary_file.write_text(content)
        sync_to_disk(temporary_file)
        temporary_file.replace(path)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
