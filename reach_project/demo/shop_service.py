"""A small REST service that the demo's tools call."""

import json
import random
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


def start_server(port: int, token: str) -> None:
    class ShopHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            time.sleep(0.04 * random.lognormvariate(0, 0.4))
            is_authorized = self.headers["Authorization"] == f"Bearer {token}"
            status, result = _get_resource(self.path) if is_authorized else (401, {"error": "Invalid token."})
            body = json.dumps(result).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", port), ShopHandler).serve_forever, daemon=True).start()


def _get_resource(path: str) -> tuple[int, dict[str, Any]]:
    path_hash = zlib.crc32(path.encode())
    if path.startswith("/orders/"):
        return 200, {
            "status": ("paid", "shipped", "delivered")[path_hash % 3],
            "total": path_hash % 9000 / 100,
            "shard": 4,
        }
    if path.startswith("/stock/"):
        return 200, {"available": path_hash % 40, "eta": path_hash % 7}
    return 404, {"error": "Not found."}
