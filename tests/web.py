"""A web server on loopback for the files of a folder, which can be slow or faulty."""

import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@dataclass
class Site:
    """`fault` sees each request, and may give a status, "cut", "drop", or an address to go to."""

    folder: Path
    url: str = ""
    delay: float = 0.0  # seconds, before each reply
    has_ranges: bool = True
    has_tags: bool = True
    fault: object = lambda request: None
    requests: list = field(default_factory=list)

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)


@dataclass
class Request:
    name: str
    query: str
    start: int
    headers: dict
    sent: int = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        site, parts = self.server.site, urlsplit(self.path)
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "") * site.has_ranges)
        start = int(span[1]) if span else 0
        request = Request(unquote(parts.path[1:]), parts.query, start, dict(self.headers))
        site.requests.append(request)
        time.sleep(site.delay)
        fault, path = site.fault(request), site.folder / request.name
        self.close_connection = fault in ("cut", "drop")
        if fault == "drop":
            return None
        if str(fault).startswith(("http", "/")):
            return self._reply(302, {"Location": fault})
        if isinstance(fault, int) or not path.is_file():
            return self._reply(fault or 404, {})
        status = path.stat()
        if span and start >= status.st_size:
            return self._reply(416, {})
        stop = min(int(span[2]) + 1, status.st_size) if span else status.st_size
        headers = {"ETag": f'"{status.st_mtime_ns}"'} if site.has_tags else {}
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{status.st_size}"} if span else {}
        self._reply(206 if span else 200, headers, stop - start)
        stop = (start + stop) // 2 if fault == "cut" else stop
        with path.open("rb") as stream, suppress(ConnectionError):
            stream.seek(start)
            for at in range(start, stop, 2**18):
                request.sent += len(piece := stream.read(min(2**18, stop - at)))
                self.wfile.write(piece)

    def _reply(self, status, headers, size=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": size}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(folder, **settings):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(folder, f"http://127.0.0.1:{server.server_port}", **settings)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.site
        finally:
            server.shutdown()
