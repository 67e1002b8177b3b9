"""Serves /metrics, /healthz and /readyz, from a thread so that a blocked event loop is reported."""

import asyncio
import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client.exposition import choose_encoder

from streamlogit.config.service import MetricsConfig
from streamlogit.daemon.metrics import Metrics
from streamlogit.errors import StreamlogitError

HEARTBEAT_INTERVAL_SECONDS = 2.0
HEARTBEAT_TIMEOUT_SECONDS = 30.0


class Health:
    def __init__(self) -> None:
        self._readiness_check: Callable[[], str | None] = lambda: "starting"
        self._heartbeat_time = time.monotonic()

    def set_unready(self, reason: str) -> None:
        self._readiness_check = lambda: reason

    def set_readiness_check(self, check: Callable[[], str | None]) -> None:
        """Use `check`, which returns the reason for not being ready or None, from now on."""
        self._readiness_check = check

    def check_liveness(self) -> str | None:
        """Return the reason to restart the process, or None. A Kafka outage is not a reason."""
        is_blocked = time.monotonic() - self._heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS
        return "the event loop is blocked" if is_blocked else None

    def check_readiness(self) -> str | None:
        """Return the reason that this worker is not ready, or None if it is."""
        return self.check_liveness() or self._readiness_check()

    async def run_heartbeat(self) -> None:
        while True:
            self._heartbeat_time = time.monotonic()
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)


@contextlib.contextmanager
def serve_metrics(config: MetricsConfig, metrics: Metrics, health: Health) -> Iterator[str]:
    """Serve `metrics` and `health` on `config.listen`, and yield the bound address."""
    checks = {"/healthz": health.check_liveness, "/readyz": health.check_readiness}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._send_reply(HTTPStatus.OK, encode(metrics), content_type)
            elif check := checks.get(path):
                reason = check()
                status = HTTPStatus.SERVICE_UNAVAILABLE if reason else HTTPStatus.OK
                self._send_reply(status, f"{reason or 'ok'}\n".encode())
            else:
                self._send_reply(HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n")

        def _send_reply(
            self, status: HTTPStatus, body: bytes, content_type: str = "text/plain"
        ) -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                super().handle()

        def log_message(self, *_: object) -> None:
            """Disable request logging."""

    host, port = config.address

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise StreamlogitError(
            f"cannot serve metrics on {config.listen}: {error.strerror}; give each worker its own"
            " port, in metrics.listen or STREAMLOGIT_METRICS__LISTEN"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{config.listen.rpartition(':')[0]}:{server.server_address[1]}"
        finally:
            server.shutdown()
