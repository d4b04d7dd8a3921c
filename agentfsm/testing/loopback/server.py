"""What both servers share: a thread for each connection, and requests that can be held and released."""

import contextlib
import json
import selectors
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from .signals import Signal


class Gate:
    """Opens once. It is a socket, so that a held request can wait for it and for its client in one call."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.opened = threading.Event()

    def open(self) -> None:
        self.opened.set()
        self._writer.close()


class Exchange(BaseHTTPRequestHandler):
    """One request and its reply."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_POST(self) -> None:
        # Taken before anyone hears of the request, so that a release which follows the news can't be missed.
        self.gate = self.server.gate
        target = urlsplit(self.path)
        self.route, self.query = target.path, dict(parse_qsl(target.query))
        length = int(self.headers.get("Content-Length", 0))
        raw = self.rfile.read(length)
        if len(raw) < length:
            self.drop()
            return
        try:
            self.body = json.loads(raw or "{}")
        except ValueError:
            self.send_json(400, {"error": {"message": "The body is not JSON."}})
            return
        try:
            self.server.answer(self)
        except ConnectionError:
            self.drop()
            if not self.server.closed:
                self.server.hung_up.fire()

    do_GET = do_POST

    def hold(self, seconds: float | None = None) -> None:
        """Waits for the release or for `seconds`, and raises `ConnectionError` if the client hangs up first."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            selector.register(self.gate.reader, selectors.EVENT_READ)
            # A client sends nothing while it waits for a reply, so the only thing to read is the end.
            if any(key.fileobj is self.connection for key, _ in selector.select(seconds)):
                raise ConnectionResetError

    def drop(self) -> None:
        """Closes the connection with no more said."""
        self.close_connection = True

    def send_json(self, status: int, data: Any) -> None:
        body = json.dumps(data).encode()
        self._send_head(status, {"Content-Type": "application/json", "Content-Length": str(len(body))})
        self.wfile.write(body)

    def begin_stream(self) -> None:
        self._send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})

    def send_chunk(self, text: str) -> None:
        """An empty chunk ends the stream."""
        chunk = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def _send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()


class Server(socketserver.ThreadingTCPServer):
    """Listens from the moment it is made until `close`, or the end of its `with` block."""

    daemon_threads = True
    request_queue_size = 4096

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.arrived = Signal("arrived")
        self.held = Signal("held")
        self.hung_up = Signal("hung_up")
        self.closed = False
        self.lock = threading.RLock()
        self._gates = [Gate()]
        self._connections: set[socket.socket] = set()
        self._idle = threading.Condition(self.lock)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def answer(self, exchange: Exchange) -> None:
        raise NotImplementedError

    @property
    def gate(self) -> Gate:
        return self._gates[-1]

    def stall(self, exchange: Exchange) -> None:
        self.held.fire()
        exchange.hold()

    def release(self) -> None:
        """Lets every request that has arrived so far go on."""
        with self.lock:
            self._gates.append(Gate())
            self._gates[-2].open()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        socket.create_connection(self.socket.getsockname()).close()  # wakes the acceptor
        self._acceptor.join()
        self.server_close()
        with self.lock:
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self.gate.open()
            self._idle.wait_for(lambda: not self._connections, timeout=5)
        for gate in self._gates:
            gate.reader.close()

    def _accept(self) -> None:
        while not self.closed:
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self.lock:
            self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self.lock:
            self._connections.discard(request)
            super().shutdown_request(request)
            self._idle.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
