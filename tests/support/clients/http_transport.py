"""The interface through which an `ApiClient` reaches a relay, and its implementation over TCP."""

import http.client
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import urllib3
from urllib3 import HTTPHeaderDict

DEFAULT_TIMEOUT_SECONDS = 60

_connection_pool = urllib3.PoolManager(maxsize=256, retries=False)


@dataclass(repr=False)
class Response:
    status: int
    headers: HTTPHeaderDict
    data: bytes

    def json(self) -> Any:
        return json.loads(self.data)

    def __getitem__(self, field: str) -> Any:
        return self.json()[field]

    @property
    def text(self) -> str:
        return self.data.decode()

    @property
    def problem(self) -> tuple[int, str]:
        """The status and the `code` of a problem response."""
        assert self.headers.get("Content-Type") == "application/problem+json", self
        return self.status, self["code"]

    def assert_ok(self) -> Self:
        assert self.status in (200, 202, 204), self
        return self

    def __repr__(self) -> str:
        return f"<{self.status} {self.data[:600]!r}>"


class ResponseStream(ABC):
    """The response to a request that is in flight. Reading blocks, and `close` disconnects."""

    _head: tuple[int, HTTPHeaderDict] | None = None

    @abstractmethod
    def _read_head(self) -> tuple[int, HTTPHeaderDict]: ...

    @abstractmethod
    def read_chunk(self) -> bytes:
        """Return the next part of the body, or b"" at its end."""

    @abstractmethod
    def close(self) -> None: ...

    def _get_head(self) -> tuple[int, HTTPHeaderDict]:
        # Not a cached_property: before Python 3.12, all instances share its lock.
        self._head = self._head or self._read_head()
        return self._head

    @property
    def status(self) -> int:
        return self._get_head()[0]

    @property
    def headers(self) -> HTTPHeaderDict:
        return self._get_head()[1]

    @cached_property
    def lines(self) -> Iterator[bytes]:
        """An iterator over the lines of the body, with their line endings."""
        buffer = b""
        while chunk := self.read_chunk():
            *complete_lines, buffer = (buffer + chunk).split(b"\n")
            yield from (line + b"\n" for line in complete_lines)
        if buffer:
            yield buffer

    def read_response(self) -> Response:
        """Wait for the end of the body, and return what `read_chunk` has not consumed."""
        return Response(self.status, self.headers, b"".join(iter(self.read_chunk, b"")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Transport(ABC):
    origin: str  # the scheme, host and port in requests

    def get_url(self) -> str:
        """Return a URL that accepts TCP connections."""
        return self.origin

    @abstractmethod
    def open_stream(
        self, method: str, path: str, body: Any, headers: Mapping[str, str], timeout: float
    ) -> ResponseStream: ...

    def send_request(self, method: str, path: str, body: Any, headers: Mapping[str, str], timeout: float) -> Response:
        with self.open_stream(method, path, body, headers, timeout) as stream:
            return stream.read_response()


class TcpTransport(Transport):
    def __init__(self, url: str) -> None:
        self.origin = url

    def open_stream(
        self, method: str, path: str, body: Any, headers: Mapping[str, str], timeout: float
    ) -> ResponseStream:
        connection = http.client.HTTPConnection(self.origin.removeprefix("http://"), timeout=timeout)
        connection.request(method, path, body, headers)
        return _TcpResponseStream(connection)

    def send_request(self, method: str, path: str, body: Any, headers: Mapping[str, str], timeout: float) -> Response:
        response = _connection_pool.request(method, self.origin + path, body=body, headers=headers, timeout=timeout)
        return Response(response.status, response.headers, response.data)


class _TcpResponseStream(ResponseStream):
    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self._connection = connection
        self._response: http.client.HTTPResponse | None = None

    def _get_response(self) -> http.client.HTTPResponse:
        self._response = self._response or self._connection.getresponse()
        return self._response

    def _read_head(self) -> tuple[int, HTTPHeaderDict]:
        return self._get_response().status, HTTPHeaderDict(self._get_response().getheaders())

    def read_chunk(self) -> bytes:
        return self._get_response().read1(2**16)

    def close(self) -> None:
        if self._response:
            self._response.close()
        self._connection.close()
