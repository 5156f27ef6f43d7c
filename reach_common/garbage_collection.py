"""Forces a garbage collection after large request bodies.

Python's collector is triggered by object counts, not bytes. A failed call can leave its body in a reference cycle of
exceptions and frames, and a few hundred large bodies would exhaust memory before the next automatic collection.
"""

import gc

LARGE_BODY_BYTES = 256 * 1024
COLLECT_AFTER_BYTES = 48 * 1024 * 1024

_uncollected_bytes = 0


def record_body_size(size_bytes: int) -> None:
    global _uncollected_bytes
    if size_bytes >= LARGE_BODY_BYTES:
        _uncollected_bytes += size_bytes
        if _uncollected_bytes >= COLLECT_AFTER_BYTES:
            _uncollected_bytes = 0
            gc.collect()
