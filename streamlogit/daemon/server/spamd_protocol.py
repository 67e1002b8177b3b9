"""SpamAssassin's spamd protocol: request parsing and response formatting, with no I/O.

A connection carries one request: `<COMMAND> SPAMC/1.x`, header lines, a blank line and the message.
"""

import hashlib
import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

MAX_HEADER_BYTES = 8 << 10
MAX_MESSAGE_BYTES = 32 << 20  # before and after decompression
REQUIRED_POINTS = 5.0
MAX_LOG_ODDS = 36.0
MAX_REASON_LENGTH = 200

# Status codes, from sysexits.h and spamd.
STATUS_NAMES = {
    65: "EX_DATAERR",
    75: "EX_TEMPFAIL",
    76: "EX_PROTOCOL",
    77: "EX_NOPERM",
    79: "EX_TIMEOUT",
}
EX_DATAERR, EX_TEMPFAIL, EX_PROTOCOL, EX_NOPERM, EX_TIMEOUT = STATUS_NAMES
PONG = b"SPAMD/1.5 0 PONG\r\n"
SCORING_COMMANDS = ("CHECK", "SYMBOLS", "REPORT", "REPORT_IFSPAM", "PROCESS", "HEADERS")
COMMANDS = (*SCORING_COMMANDS, "TELL", "PING", "SKIP")

_REQUEST_LINE = re.compile(r"([A-Z_]+) SPAMC/1\.\d+")
_BLANK_LINE = re.compile(rb"(?:\A|(?<=\n))\r?\n")
_HEADER_VALUE = rb"[^\n]*+(?:\n[ \t][^\n]*+)*+"
_VERDICT_HEADER = re.compile(rb"(?im)^X-Spam(?:-[^\s:]*+)?[ \t]*+:%b\n?" % _HEADER_VALUE)
_IDENTITY_HEADER = re.compile(rb"(?im)^(?:from|message-id):%b" % _HEADER_VALUE)
_LEADING_CONTINUATION = re.compile(rb"\A(?:[ \t][^\n]*+\n?)++")
_MBOX_SEPARATOR = re.compile(rb"From [^\n]*\n")


class SpamdError(Exception):
    """A request that is answered with the error `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def format_response(self) -> bytes:
        return f"SPAMD/1.1 {self.status} {self}\r\n".encode("ascii", "replace")


class Request(NamedTuple):
    command: str
    user: str  # empty if there is none
    content_length: int | None  # None if the message ends at the end of the stream
    is_compressed: bool
    message_class: str  # for TELL with `Set: local`: "spam" or "ham"; otherwise empty
    is_removal: bool  # TELL with `Remove: local`


class Verdict(NamedTuple):
    is_spam: bool
    points: float  # at least REQUIRED_POINTS exactly if `is_spam`
    symbols: Sequence[str]
    reasons: Sequence[tuple[float, str]]  # log-odds and text


def parse_request(lines: Sequence[bytes]) -> Request:
    """Parse the request line and the header `lines`. Raise SpamdError if they are invalid."""
    request_line, *header_lines = (line.decode(errors="replace").strip() for line in lines)
    match = _REQUEST_LINE.fullmatch(request_line)
    if not match or match[1] not in COMMANDS:
        raise SpamdError(EX_PROTOCOL, f"request line is {request_line[:40]!a}, expected a command")
    headers = {}
    for line in header_lines:
        name, colon, value = line.partition(":")
        if not colon:
            raise SpamdError(EX_PROTOCOL, f"header is {line[:40]!a}, expected 'Name: value'")
        headers[name.strip().lower()] = value.strip()

    length = headers.get("content-length")
    if length is not None and not re.fullmatch("[0-9]{1,18}", length):
        raise SpamdError(EX_PROTOCOL, f"Content-length is {length[:40]!a}, expected an integer")
    check_message_size(int(length or 0))
    compression = headers.get("compress", "").lower()
    if compression not in ("", "zlib"):
        raise SpamdError(EX_PROTOCOL, f"Compress is {compression[:40]!a}, expected 'zlib'")
    is_set, is_removal = ("local" in headers.get(name, "").lower() for name in ("set", "remove"))
    message_class = headers.get("message-class", "").lower() if is_set else ""
    if is_set and message_class not in ("spam", "ham"):
        raise SpamdError(
            EX_PROTOCOL, f"Message-class is {message_class[:40]!a}, expected 'spam' or 'ham'"
        )
    if is_set and is_removal:
        raise SpamdError(EX_PROTOCOL, "both Set and Remove are 'local', expected one of them")
    user = "".join(filter(str.isprintable, headers.get("user", "")))
    content_length = None if length is None else int(length)
    return Request(match[1], user, content_length, bool(compression), message_class, is_removal)


def check_message_size(byte_count: int) -> None:
    if byte_count > MAX_MESSAGE_BYTES:
        raise SpamdError(EX_DATAERR, f"message exceeds the limit of {MAX_MESSAGE_BYTES} bytes")


def decompress_message(data: bytes) -> bytes:
    """Decompress the zlib stream `data`. Raise SpamdError if it is corrupt or too large."""
    decompressor = zlib.decompressobj()
    try:
        message = decompressor.decompress(data, MAX_MESSAGE_BYTES + 1)
    except zlib.error as error:
        raise SpamdError(EX_DATAERR, f"message is not a zlib stream: {error}") from None
    check_message_size(len(message))
    if not decompressor.eof:
        raise SpamdError(EX_DATAERR, "message is a truncated zlib stream")
    return message


def compute_message_id(message: bytes) -> str:
    """Hash the parts of `message` that delivery preserves: From, Message-ID and the body."""
    header, _, body = _split_message(message)
    identity = sorted(b"".join(line.lower().split()) for line in _IDENTITY_HEADER.findall(header))
    body = body.translate(None, b"\r").rstrip()
    return hashlib.sha256(b"\n".join((*identity, b"", body))).hexdigest()[:32]


def add_recipient_header(message: bytes, user: str) -> bytes:
    """Return `message` with `user` in its topmost Delivered-To header, unless `user` is empty."""
    return f"Delivered-To: {user}\n".encode() + message if user else message


def compute_points(score: float, threshold: float, is_spam: bool) -> float:
    """Convert the probability `score` to points: 5 at `threshold`, and 1 per unit of log-odds.

    Some clients compare the rounded numbers themselves, so the result agrees with `is_spam`.
    """
    points = round(REQUIRED_POINTS + _compute_log_odds(score) - _compute_log_odds(threshold), 1)
    return max(points, REQUIRED_POINTS) if is_spam else min(points, REQUIRED_POINTS - 0.1)


def format_verdict_response(command: str, verdict: Verdict, message: bytes) -> bytes:
    """Return the response to one of SCORING_COMMANDS for `message`."""
    body = b""
    if command == "SYMBOLS":
        body = ",".join(verdict.symbols).encode()
    elif command == "REPORT" or (command == "REPORT_IFSPAM" and verdict.is_spam):
        body = _format_report(verdict)
    elif command in ("PROCESS", "HEADERS"):
        body = _add_verdict_headers(message, verdict, include_body=command == "PROCESS")
    # Exim requires the Spam header directly after the status line.
    head = f"Spam: {verdict.is_spam} ; {verdict.points:.1f} / {REQUIRED_POINTS}\r\n"
    if command != "CHECK":
        head += f"Content-length: {len(body)}\r\n"
    return f"SPAMD/1.1 0 EX_OK\r\n{head}\r\n".encode() + body


def format_tell_response(request: Request) -> bytes:
    header = "DidSet: local\r\n" if request.message_class else ""
    header += "DidRemove: local\r\n" if request.is_removal else ""
    return f"SPAMD/1.1 0 EX_OK\r\n{header}\r\n".encode()


def _compute_log_odds(probability: float) -> float:
    if not 0 < probability < 1:
        return math.copysign(MAX_LOG_ODDS, probability - 0.5)
    return min(max(math.log(probability / (1 - probability)), -MAX_LOG_ODDS), MAX_LOG_ODDS)


def _split_message(message: bytes) -> tuple[bytes, bytes, bytes]:
    """Return the header section, the blank line and the body of `message`."""
    if blank_line := _BLANK_LINE.search(message):
        return message[: blank_line.start()], blank_line[0], message[blank_line.end() :]
    return message, b"", b""


def _format_report(verdict: Verdict) -> bytes:
    """List the reasons in ASCII, because Exim and rspamd copy the report into a header."""
    lines = [f"streamlogit: {verdict.points:.1f} points, {REQUIRED_POINTS} required"]
    for weight, text in verdict.reasons:
        escaped = text[:MAX_REASON_LENGTH].encode("unicode_escape").decode()
        lines.append(f"{weight:5.1f} {escaped}")
    return "".join(f"{line}\n" for line in lines).encode()


def _add_verdict_headers(message: bytes, verdict: Verdict, include_body: bool) -> bytes:
    """Replace the X-Spam-* headers of `message`. The new ones contain no text from `message`."""
    header, blank_line, body = _split_message(message)
    line_ending = "\r\n" if message[: message.find(b"\n") + 1].endswith(b"\r\n") else "\n"
    separator = match[0] if (match := _MBOX_SEPARATOR.match(header)) else b""
    # A leading continuation line would extend the last added header.
    header = _LEADING_CONTINUATION.sub(b"", _VERDICT_HEADER.sub(b"", header[len(separator) :]))
    lines = [
        f"X-Spam-Flag: {'YES' if verdict.is_spam else 'NO'}",
        f"X-Spam-Level: {'*' * min(int(verdict.points), 50)}",
        f"X-Spam-Status: {'Yes' if verdict.is_spam else 'No'}, score={verdict.points:.1f}"
        f" required={REQUIRED_POINTS} tests={','.join(verdict.symbols)}",
    ]
    added = "".join(line + line_ending for line in lines).encode()
    return separator + added + header + blank_line + (body if include_body else b"")
