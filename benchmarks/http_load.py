"""An HTTP load generator that is cheap enough to share a core with the broker."""

import asyncio
import time

import httptools
import numpy as np

TIMEOUT_SECONDS = 120


def build_request(body):
    headers = b"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: %d" % len(body)
    return b"POST /v1/decisions HTTP/1.1\r\n%s\r\n\r\n%s" % (headers, body)


class Connection(asyncio.Protocol):
    """Sends one request at a time, and calls `on_reply(connection, status, body)`."""

    def __init__(self, on_reply):
        self._on_reply, self._parser, self._body = on_reply, httptools.HttpResponseParser(self), b""

    def connection_made(self, transport):
        self.transport = transport

    def send_request(self, request, index):
        self.index = index
        self.transport.write(request)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        body, self._body = self._body, b""
        self._on_reply(self, self._parser.get_status_code(), body)


class LoadRun:
    """Sends each of `requests` once to `port`, over `connection_count` connections."""

    def __init__(self, port, requests, connection_count):
        self.reply_times = np.full(len(requests), np.nan)
        self.unrecorded_count = 0
        self._port, self._requests, self._connection_count = port, requests, connection_count
        self._sent_count = self._reply_count = self._due_count = 0
        self._idle_connections = []

    async def send_requests(self, rate=None):
        """Send at `rate` a second, or without a limit. Returns each request's scheduled time.

        A request that finds no idle connection waits, and that wait counts toward its latency.
        """
        loop, count = asyncio.get_running_loop(), len(self._requests)
        self._finished = loop.create_future()
        connections = [
            await loop.create_connection(
                lambda: Connection(self._handle_reply), "127.0.0.1", self._port
            )
            for _ in range(self._connection_count)
        ]
        self._idle_connections += (connection for _, connection in connections)
        intervals = (
            np.random.default_rng(0).exponential(1 / rate, count) if rate else np.zeros(count)
        )
        schedule = time.perf_counter() + intervals.cumsum()
        while self._due_count < count:
            await asyncio.sleep(schedule[self._due_count] - time.perf_counter())
            self._due_count = int(schedule.searchsorted(time.perf_counter()))
            self._send_due_requests()
        await asyncio.wait_for(self._finished, TIMEOUT_SECONDS)
        for transport, _ in connections:
            transport.close()
        return schedule

    def _send_due_requests(self):
        while self._idle_connections and (index := self._sent_count) < self._due_count:
            self._idle_connections.pop().send_request(self._requests[index], index)
            self._sent_count += 1

    def _handle_reply(self, connection, status, body):
        if self._finished.done():
            return
        if status != 200:
            self._finished.set_exception(RuntimeError(f"status {status}: {body}"))
            return
        self.reply_times[connection.index] = time.perf_counter()
        self.unrecorded_count += b'"recorded":false' in body
        self._reply_count += 1
        self._idle_connections.append(connection)
        self._send_due_requests()
        if self._reply_count == len(self._requests):
            self._finished.set_result(None)
