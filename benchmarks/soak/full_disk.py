"""The full-disk scenario: an embedded deployment on a small disk that is repeatedly filled and freed.

The disk is a tmpfs in the relay's own mount namespace, so it is removed when the relay exits.
"""

import errno
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.soak.deployment import STABLE_RELAY, SoakDeployment
from benchmarks.soak.event_log import EventLog
from benchmarks.soak.faults import Fault, FaultWindow
from benchmarks.soak.load import WRITE_KINDS
from benchmarks.support.harness import BenchmarkHarness
from tests.support.polling import wait_until

DISK_BYTES, PAGE_BYTES = 64 * 1024 * 1024, 4096
MIN_FAULT_SECONDS, MAX_FAULT_SECONDS = 10, 25


def set_up_scenario(
    harness: BenchmarkHarness, log_directory: Path, seed: int
) -> tuple[SoakDeployment, Iterator[FaultWindow]]:
    (disk := harness.directory / "disk").mkdir()
    unshare_command = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    command_prefix = [
        *unshare_command,
        "sh",
        "-c",
        f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && exec "$@"',
        str(disk),
    ]
    if subprocess.run([*command_prefix, "true"]).returncode:
        raise SystemExit("Cannot mount a tmpfs in a namespace. Pass --disk-minutes 0 to skip this scenario.")
    deployment, random = SoakDeployment(harness, log_directory, {}), Random(seed)
    deployment.start_relay(STABLE_RELAY, "--data-dir", disk / "data", command_prefix=command_prefix)
    deployment.start_agents()
    external_disk_path = Path(f"/proc/{deployment.stable_relay.process.pid}/root{disk}")
    fault = Fault("fill the disk", partial(_fill_disk, external_disk_path, deployment.event_log))
    return deployment, (FaultWindow((fault,), random.uniform(MIN_FAULT_SECONDS, MAX_FAULT_SECONDS)) for _ in count())


@contextmanager
def _fill_disk(disk: Path, event_log: EventLog) -> Iterator[None]:
    """Fill `disk`, and enter once a write has been rejected. Until then SQLite can still reuse space in its WAL."""
    disk_stats = os.statvfs(disk)
    if disk_stats.f_blocks * disk_stats.f_frsize != DISK_BYTES:
        raise RuntimeError(f"{disk} is not the soak's own disk")
    started_at, filler_path = time.monotonic(), disk / "filler"
    with filler_path.open("wb", buffering=0) as file:
        try:
            for _ in range(DISK_BYTES // PAGE_BYTES):
                file.write(bytes(PAGE_BYTES))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
    first_index = len(event_log.calls)
    wait_until(
        lambda: any(
            call.kind in WRITE_KINDS and call.started_at > started_at and call.code in ("unavailable", "internal_error")
            for call in event_log.calls[first_index:]
        ),
        90,
    )
    yield
    filler_path.unlink()
