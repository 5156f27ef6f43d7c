"""The frames of the mq channel: an HTTP request and its response, encrypted with the endpoint's secret.

A record's key is the attempt ID in plaintext. Its value is a nonce followed by the AES-GCM ciphertext, which also
authenticates the attempt ID and the frame type. So a frame cannot be read, forged or replayed in another attempt.

The tags and field names of the frames are a wire format that released clients depend on.
"""

import os

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

NONCE_BYTES = 12
MAX_PAYLOAD_BYTES = 1_000_000  # a broker's default message size limit is 1 MiB
MAX_FRAME_BODY_BYTES = 512 * 1024


class RequestFrame(msgspec.Struct, tag="Request"):
    expires_at: float  # Unix time on the relay's clock
    reply_to: str
    headers: dict[str, str]
    payload: bytes


class CancelFrame(msgspec.Struct, tag="Cancel"):
    """Tells the agent that the relay no longer waits for the attempt."""


class ResponseFrame(msgspec.Struct, tag="Piece"):
    """One chunk of a response. The relay takes `status` and `headers` from the first frame."""

    number: int
    status: int
    headers: dict[str, str]
    body: bytes
    is_last: bool


Frame = RequestFrame | CancelFrame | ResponseFrame

_decode_frame = msgspec.msgpack.Decoder(Frame).decode


class EnvelopeCipher:
    def __init__(self, secret: bytes) -> None:
        self._cipher = AESGCM(secret)

    def encrypt_frame(self, attempt_id: bytes, frame: Frame) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(frame), attempt_id)

    def decrypt_frame(self, attempt_id: bytes | None, envelope: bytes | None) -> Frame | None:
        """Return the frame in `envelope`, or None unless it was encrypted with this secret for `attempt_id`."""
        envelope = envelope or b""
        try:
            return _decode_frame(self._cipher.decrypt(envelope[:NONCE_BYTES], envelope[NONCE_BYTES:], attempt_id))
        except (InvalidTag, ValueError):
            return None
