"""Logs JSON lines to standard error, with a rate limit per message type."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from numba.core import event

MAX_MESSAGES_PER_WINDOW = 10
WINDOW_SECONDS = 60.0
MAX_MESSAGE_TYPES = 1000

_logger = logging.getLogger("streamlogit")


def info(message: str, **fields: object) -> None:
    _logger.info(message, extra={"fields": fields})


def warning(message: str, **fields: object) -> None:
    _logger.warning(message, extra={"fields": fields})


def error(message: str, **fields: object) -> None:
    _logger.error(message, extra={"fields": fields})


@dataclass
class _RateWindow:
    start_time: float
    message_count: int = 0


class JsonLinesHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Rate-limits records. The first line after dropped ones counts them in `suppressed`."""

    def __init__(self, detector: str) -> None:
        super().__init__()
        self._detector = detector
        self._windows: dict[object, _RateWindow] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        message_type, now = (record.pathname, record.lineno, str(record.msg)[:40]), time.monotonic()
        if len(self._windows) > MAX_MESSAGE_TYPES:
            self._windows.clear()
        window = self._windows.setdefault(message_type, _RateWindow(now))
        if now - window.start_time >= WINDOW_SECONDS:
            if window.message_count > MAX_MESSAGES_PER_WINDOW:
                record.suppressed = window.message_count - MAX_MESSAGES_PER_WINDOW
            window = self._windows[message_type] = _RateWindow(now)
        window.message_count += 1
        return window.message_count <= MAX_MESSAGES_PER_WINDOW

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "detector": self._detector,
            "message": record.getMessage(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info and record.exc_info[0]:
            line["error"] = record.exc_info[0].__name__
        if suppressed := getattr(record, "suppressed", 0):
            line["suppressed"] = suppressed
        return json.dumps(line, default=str)


def configure_logging(detector: str) -> None:
    logging.getLogger().addHandler(JsonLinesHandler(detector))
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)
    disable_client_logs()
    register_compile_callback(lambda: info("compiling kernels, since none are cached"))


def register_compile_callback(callback: Callable[[], None]) -> None:
    """Call `callback` once, when the first uncached kernel starts its slow compilation."""
    pending_callbacks = [callback]

    class Listener(event.Listener):  # type: ignore[misc]
        def on_start(self, _: object) -> None:
            if pending_callbacks:
                pending_callbacks.pop()()

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", Listener())


def disable_client_logs() -> None:
    """Suppress library logs, so that a startup failure is reported as a single line."""
    for name in "aiokafka", "asyncio":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def enable_client_logs() -> None:
    for name in "aiokafka", "asyncio":
        logging.getLogger(name).setLevel(logging.ERROR)
