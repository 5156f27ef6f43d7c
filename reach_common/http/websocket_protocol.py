"""uvicorn's WebSocket protocol, with a write timeout and a limit on what the peer sends."""

import asyncio

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from reach_common.http.timeouts import Timeouts, WriteProgress

# Per connection. A console page sends only pongs, and uvicorn would buffer ping replies and fragments without limit.
MAX_RECEIVED_BYTES = 1024 * 1024


class WebSocketProtocol(WebSocketsSansIOProtocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._write_progress = WriteProgress()
        self._received_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        # RFC 6455, section 4.1: a client sends nothing before the handshake response. It is not yet authenticated.
        is_premature = self.handshake_initiated and not self.handshake_complete
        if is_premature or self._received_bytes > MAX_RECEIVED_BYTES:
            self.transport.abort()
        else:
            super().data_received(data)

    def resume_writing(self) -> None:
        self._write_progress.record_drain()
        super().resume_writing()

    def check_timeouts(self, timeouts: Timeouts) -> None:
        """Abort a stalled connection. uvicorn's pings detect it, but its `close()` waits for the buffer to drain."""
        if self._write_progress.measure_stall(self.transport.get_write_buffer_size()) > timeouts.write_seconds:
            self.transport.abort()
