"""A logged-in client of the console."""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.cookiejar import CookieJar
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from websockets.sync.client import ClientConnection, connect

from benchmarks.support.harness import BenchmarkRelay

ADMIN_PASSWORD = secrets.token_urlsafe()


class ConsoleSession:
    """An HTTP session that is logged in to the console as admin."""

    def __init__(self, relay: BenchmarkRelay) -> None:
        self._url, self._cookies = relay.url, CookieJar()
        self._open = build_opener(ProxyHandler({}), HTTPCookieProcessor(self._cookies)).open
        csrf_token = re.findall(r'csrfmiddlewaretoken" value="(\w+)', self.fetch_page("/login/"))[0]
        self.fetch_page(
            "/login/", urlencode({"username": "admin", "password": ADMIN_PASSWORD, "csrfmiddlewaretoken": csrf_token})
        )

    def fetch_page(self, path: str, form: str = "") -> str:
        with self._open(self._url + path, form.encode() or None) as response:
            return str(response.read().decode())

    @contextmanager
    def connect_overview(self, hours_since_last_view: float) -> Iterator[ClientConnection]:
        """Open the overview page's WebSocket, as a user who last viewed it `hours_since_last_view` ago."""
        url = f"{self._url.replace('http', 'ws')}/live?since={time.time() - 3600 * hours_since_last_view}"
        headers = {
            "Cookie": "; ".join(f"{cookie.name}={cookie.value}" for cookie in self._cookies),
            "Origin": self._url,
        }
        with connect(url, additional_headers=headers, proxy=None, max_size=None) as socket:
            socket.recv(30)
            yield socket
