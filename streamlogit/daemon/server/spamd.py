"""The spamd listener: connection handling and its limits."""

import asyncio
import contextlib
import ipaddress
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from streamlogit.daemon.server import spamd_protocol as protocol
from streamlogit.daemon.server.spamd_protocol import Request, SpamdError, Verdict

IO_TIMEOUT_SECONDS = 30.0  # to receive a whole request, and again to send its response
LINGER_TIMEOUT_SECONDS = 2.0
DRAIN_TIMEOUT_SECONDS = 5.0
MAX_CONNECTION_COUNT = 512
MAX_BUFFERED_BYTES = 256 << 20  # of all connections' messages
READ_BYTES = 256 << 10


class MailFilter(Protocol):
    async def check_message(self, message: bytes, user: str) -> Verdict: ...

    async def report_message(self, message: bytes, user: str, message_class: str) -> None:
        """Label `message` as `message_class`, or retract its label if that is empty."""


class SpamdServer:
    """Answers clients in `networks` from `mail_filter`.

    `observe_request` is called with the endpoint, the status and the duration of each request.
    """

    def __init__(
        self,
        mail_filter: MailFilter,
        networks: Sequence[str],
        observe_request: Callable[[str, str, float], None],
    ) -> None:
        self._observe_request = observe_request
        self._filter = mail_filter
        self._networks = [ipaddress.ip_network(network, strict=False) for network in networks]
        self._buffered_bytes: dict[asyncio.StreamReader, int] = {}  # by open connection

    @contextlib.asynccontextmanager
    async def listen(self, host: str, port: int) -> AsyncIterator[int]:
        """Serve until the block exits, then drain open requests. Yield the bound port."""
        server = await asyncio.start_server(
            self._handle_connection, host, port, backlog=MAX_CONNECTION_COUNT
        )
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(server.wait_closed(), DRAIN_TIMEOUT_SECONDS)
            server.abort_clients()

    async def _handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        start_time = time.perf_counter()
        try:
            try:
                self._admit_client(reader, writer.get_extra_info("peername"))
                writer.write(await self._handle_request(reader))
                self._observe_request("spamd", "EX_OK", time.perf_counter() - start_time)
            except SpamdError as error:
                status_name = protocol.STATUS_NAMES[error.status]
                self._observe_request("spamd", status_name, time.perf_counter() - start_time)
                writer.write(error.format_response())
                writer.write_eof()
                # Closing with unread input resets the connection, which can discard the response.
                async with asyncio.timeout(LINGER_TIMEOUT_SECONDS):
                    while await reader.read(READ_BYTES):
                        pass
            writer.close()
            if writer.transport.get_write_buffer_size():
                await asyncio.wait_for(writer.wait_closed(), IO_TIMEOUT_SECONDS)
        except OSError:  # the client disconnected or timed out
            pass
        finally:
            writer.transport.abort()
            self._buffered_bytes.pop(reader, None)

    def _admit_client(self, reader: asyncio.StreamReader, peer: tuple[str, int] | None) -> None:
        if peer is None:
            raise ConnectionResetError
        address = ipaddress.ip_address(peer[0])
        address = getattr(address, "ipv4_mapped", None) or address
        if not any(address in network for network in self._networks):
            raise SpamdError(protocol.EX_NOPERM, f"{address} is not in server.spamd_networks")
        if len(self._buffered_bytes) >= MAX_CONNECTION_COUNT:
            raise SpamdError(protocol.EX_TEMPFAIL, f"over {MAX_CONNECTION_COUNT} connections")
        self._buffered_bytes[reader] = 0

    async def _handle_request(self, reader: asyncio.StreamReader) -> bytes:
        try:
            async with asyncio.timeout(IO_TIMEOUT_SECONDS):
                request = protocol.parse_request(await _read_header_lines(reader))
                if request.command in ("PING", "SKIP"):
                    return protocol.PONG if request.command == "PING" else b""
                message = await self._read_message(reader, request)
        except TimeoutError:
            raise SpamdError(
                protocol.EX_TIMEOUT, f"request is incomplete after {IO_TIMEOUT_SECONDS:g} s"
            ) from None
        if request.command != "TELL":
            verdict = await self._filter.check_message(message, request.user)
            return protocol.format_verdict_response(request.command, verdict, message)
        if request.message_class or request.is_removal:
            await self._filter.report_message(message, request.user, request.message_class)
        return protocol.format_tell_response(request)

    async def _read_message(self, reader: asyncio.StreamReader, request: Request) -> bytes:
        expected_size = request.content_length
        max_size = protocol.MAX_MESSAGE_BYTES + 1 if expected_size is None else expected_size
        chunks, size = [], 0
        while size < max_size and (chunk := await reader.read(min(max_size - size, READ_BYTES))):
            chunks.append(chunk)
            size += len(chunk)
            self._reserve_buffer(reader, size)
        protocol.check_message_size(size)
        if expected_size not in (None, size):
            raise SpamdError(
                protocol.EX_PROTOCOL, f"message has {size} bytes, expected {expected_size}"
            )
        message = b"".join(chunks)
        if request.is_compressed:
            message = protocol.decompress_message(message)
            self._reserve_buffer(reader, len(message))
        return message

    def _reserve_buffer(self, reader: asyncio.StreamReader, size: int) -> None:
        self._buffered_bytes[reader] = size
        if sum(self._buffered_bytes.values()) > MAX_BUFFERED_BYTES:
            raise SpamdError(protocol.EX_TEMPFAIL, f"over {MAX_BUFFERED_BYTES} bytes are buffered")


async def _read_header_lines(reader: asyncio.StreamReader) -> list[bytes]:
    """Read the request line and the header lines, up to the blank line or the end of the stream."""
    lines: list[bytes] = []
    size = 0
    with contextlib.suppress(ValueError):  # a line exceeds the stream's own limit
        while size <= protocol.MAX_HEADER_BYTES:
            line = await reader.readline()
            if not line.strip():
                return lines or [b""]
            lines.append(line)
            size += len(line)
            if lines[0].startswith((b"PING ", b"SKIP ")):  # some clients send no blank line
                return lines
    raise SpamdError(protocol.EX_PROTOCOL, f"header exceeds {protocol.MAX_HEADER_BYTES} bytes")
