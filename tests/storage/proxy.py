"""A loopback proxy in front of an object store, which records requests and injects failures."""

import http.client
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support import COMMAND

DROP_BEFORE_REQUEST = "drop before request"
DROP_DURING_RESPONSE = "drop during response"
_UNFORWARDED_REQUEST_HEADERS = ("expect", "transfer-encoding")
_UNFORWARDED_RESPONSE_HEADERS = ("connection", "content-length", "transfer-encoding")


@dataclass(frozen=True)
class ErrorResponse:
    status: int
    code: str

    def to_bytes(self, method):
        lines = [f"HTTP/1.1 {self.status} Refused", f"x-ms-error-code: {self.code}"]
        body = ""
        if method != "HEAD":
            body = f"<Error><Code>{self.code}</Code><Message>refused</Message></Error>"
            lines += ["Content-Type: application/xml", f"Content-Length: {len(body)}"]
        return "\r\n".join([*lines, "Connection: close", "", body]).encode()


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    sent_bytes: int
    received_bytes: int = 0

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")


class Proxy(ThreadingHTTPServer):
    """Forwards requests to `target_port`, one at a time.

    `select_fault(request)` returns a `DROP_*` constant, an `ErrorResponse`, or None to forward.
    """

    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_port = target_port
        self.requests = []
        self.select_fault = lambda request: None
        self.request_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.server_port}"

    def record_states(self, bucket):
        """Return a dict that collects the distinct contents of `bucket` before each write.

        These are the states that a job would leave if it were killed before any of its requests.
        """
        states = {}

        def record_state(request):
            if request.is_write and "/lock/" not in request.path:
                state = bucket.read_objects()
                states[frozenset(item for item in state.items() if "/lock/" not in item[0])] = state

        self.select_fault = record_state
        return states


class _ProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def handle_expect_100(self):
        """Skip "100 Continue" for an empty body: Azure's client fails if a response follows it."""
        return self.headers["Content-Length"] == "0" or super().handle_expect_100()

    def handle_request(self):
        proxy = self.server
        body = self._read_body()
        self.close_connection = False
        if self.headers["User-Agent"].startswith("axios"):
            # Azurite requests the source of a copy itself, while the copy request has the lock.
            head, data = self._send_to_store(body)
            self.wfile.write(head + data)
            return

        request = Request(self.command, unquote(self.path), self.headers, len(body))
        with proxy.request_lock:
            proxy.requests.append(request)
            fault = proxy.select_fault(request)
            self.close_connection = fault is not None
            if isinstance(fault, ErrorResponse):
                self.wfile.write(fault.to_bytes(self.command))
            if fault not in (None, DROP_DURING_RESPONSE):
                return
            head, data = self._send_to_store(body)
        request.received_bytes = len(data)
        if fault is None:
            self.wfile.write(head + data)
        elif data:
            self.wfile.write(head + data[: len(data) // 2])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def _send_to_store(self, body):
        """Forward the request, and return the response's header block and its body."""
        headers = {
            name: value
            for name, value in self.headers.items()
            if name.lower() not in _UNFORWARDED_REQUEST_HEADERS
        }
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.target_port)) as store:
            store.request(self.command, self.path, body, headers)
            response = store.getresponse()
            data = response.read()
        lines = [f"HTTP/1.1 {response.status} {response.reason}"]
        for name, value in response.getheaders():
            if name.lower() not in _UNFORWARDED_RESPONSE_HEADERS:
                lines.append(f"{name}: {value}")
        length = response.getheader("Content-Length") if self.command == "HEAD" else None
        lines.append(f"Content-Length: {length or len(data)}")
        return "\r\n".join([*lines, "", ""]).encode(), data

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)


def run_in_subprocess(*arguments):
    """Run a command that uses a proxy of this process. On GCS, pyarrow waits with the GIL held."""
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, timeout=120)
