"""Framing, parsing and encoding of server-sent events (SSE)."""

from collections.abc import Iterator

from agent_reach.wire.types import MAX_BODY_BYTES


class BodyTooLargeError(Exception):
    """A response body or a single event exceeds its size limit."""


class SseFramer:
    """Splits a byte stream at event boundaries, so that a broken stream never delivers a partial event."""

    def __init__(self) -> None:
        self.buffer = bytearray()
        self._ended_with_cr = False

    def feed_chunk(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, with CR and CRLF normalized to LF."""
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        search_start = max(0, len(self.buffer) - 1)
        self.buffer += chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        end = self.buffer.rfind(b"\n\n", search_start) + 2
        if end < 2:
            if len(self.buffer) > MAX_BODY_BYTES:
                raise BodyTooLargeError
            return b""
        complete_events, self.buffer = bytes(self.buffer[:end]), self.buffer[end:]
        return complete_events


def parse_events(events: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and data of each event in the output of an SseFramer. Skip events that have no data."""
    for event in events.split(b"\n\n"):
        name, data_lines = b"", []
        for line in event.split(b"\n"):
            field, _, value = line.partition(b":")
            if field == b"data":
                data_lines.append(value.removeprefix(b" "))
            elif field == b"event":
                name = value.removeprefix(b" ")
        if data_lines:
            yield name, b"\n".join(data_lines)


def encode_event(json_data: bytes, name: str | None = None) -> bytes:
    # JSON escapes line breaks inside strings, so any literal one is whitespace and can be removed.
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + json_data.translate(None, b"\r\n") + b"\n\n"
