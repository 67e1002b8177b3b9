"""A loopback TCP proxy that simulates a slow or black-holed link."""

import contextlib
import math
import socket
import socketserver
import threading
import time

CHUNK_BYTES = 16 << 10


class Link:
    """The conditions that proxies share. Each direction carries `bytes_per_second` in total."""

    def __init__(self):
        self.bytes_per_second = math.inf
        self.is_black_holed = False
        self._locks = threading.Lock(), threading.Lock()

    @contextlib.contextmanager
    def run_proxy(self, port, target_port):
        """Forward connections from `port` to `target_port` until the block exits."""
        link = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", target_port)) as target,
                ):
                    arguments = target, self.request, 1
                    threading.Thread(target=link.forward, args=arguments, daemon=True).start()
                    link.forward(self.request, target, 0)

        class Server(socketserver.ThreadingTCPServer):
            allow_reuse_address = daemon_threads = True
            request_queue_size = 128

        with Server(("127.0.0.1", port), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()

    def forward(self, source, destination, direction):
        """Copy bytes until `source` closes. A connection that has dropped bytes never recovers."""
        has_dropped = False
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(CHUNK_BYTES):
                has_dropped |= self.is_black_holed
                if self.bytes_per_second < math.inf:
                    with self._locks[direction]:
                        time.sleep(len(data) / self.bytes_per_second)
                if not has_dropped:
                    destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
