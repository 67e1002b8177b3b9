"""Tests of the spamd listener with a stub filter. tests/integration/test_spamd.py uses spamc."""

import asyncio
import email
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.daemon.server import spamd, spamd_protocol
from streamlogit.daemon.server.spamd_protocol import (
    Verdict,
    compute_message_id,
    compute_points,
    format_verdict_response,
)

MESSAGE = b"From: a@shop.example\nMessage-ID: <1@shop.example>\nSubject: Hi\n\nfree prize\n"
VERDICT = Verdict(True, 9.7, ["STREAMLOGIT_SPAM"], [(2.0, 'body has "a\r\nX-Evil: é"')])


class RecordingFilter:
    def __init__(self):
        self.calls = []

    async def check_message(self, message, user):
        self.calls.append((message, user))
        return VERDICT


async def send_request(request, networks=("127.0.0.0/8",), half_close=True):
    mail_filter = RecordingFilter()
    server = spamd.SpamdServer(mail_filter, networks, lambda *_: None)
    async with server.listen("127.0.0.1", 0) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        if half_close:
            writer.write_eof()
        response = await reader.read()
        writer.close()
    return response, mail_filter.calls


@pytest.mark.parametrize(
    "request_tail",
    [
        b"content-LENGTH: %d\r\n\r\n%b" % (len(MESSAGE), MESSAGE),
        b"\r\n" + MESSAGE,
        b"Compress: zlib\n\n" + zlib.compress(MESSAGE),
    ],
)
async def test_message_framings_are_equivalent(request_tail):
    response, calls = await send_request(b"CHECK SPAMC/1.2\r\nUser: ann\r\n" + request_tail)
    assert response == b"SPAMD/1.1 0 EX_OK\r\nSpam: True ; 9.7 / 5.0\r\n\r\n"
    assert calls == [(MESSAGE, "ann")]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"", 76),
        (b"GET / HTTP/1.1\r\n\r\n", 76),
        (b"CHECK SPAMC/1.5\r\nContent-length: -1\r\n\r\n", 76),
        (b"CHECK SPAMC/1.5\r\nContent-length: 10\r\n\r\nshort", 76),
        (b"CHECK SPAMC/1.5\r\nUser: " + b"x" * 100_000, 76),
        (b"CHECK SPAMC/1.5\r\n" + b"A: b\r\n" * 5000, 76),
        (b"TELL SPAMC/1.5\r\nSet: local\r\nMessage-class: eggs\r\n\r\n", 76),
        (b"CHECK SPAMC/1.5\r\nContent-length: 1001\r\n\r\n", 65),
        (b"CHECK SPAMC/1.5\r\n\r\n" + bytes(500_000), 65),
        (b"CHECK SPAMC/1.5\r\nCompress: zlib\r\n\r\n" + zlib.compress(bytes(50_000)), 65),
        (b"CHECK SPAMC/1.5\r\nCompress: zlib\r\n\r\n" + zlib.compress(MESSAGE)[:-8], 65),
    ],
    ids=lambda value: repr(value)[:50],
)
async def test_invalid_request_gets_a_one_line_error(request_bytes, status, monkeypatch):
    monkeypatch.setattr(spamd_protocol, "MAX_MESSAGE_BYTES", 1000)
    response, calls = await send_request(request_bytes)
    assert response.startswith(b"SPAMD/1.1 %d " % status) and response.count(b"\n") == 1
    assert not calls


@pytest.mark.parametrize(
    ("limit", "value", "status"),
    [
        ("IO_TIMEOUT_SECONDS", 0.05, 79),
        ("MAX_CONNECTION_COUNT", 0, 75),
        ("MAX_BUFFERED_BYTES", 2, 75),
    ],
)
async def test_limits_end_an_incomplete_request(limit, value, status, monkeypatch):
    monkeypatch.setattr(spamd, limit, value)
    response, _ = await send_request(b"CHECK SPAMC/1.5\r\n\r\nFrom", half_close=False)
    assert response.startswith(b"SPAMD/1.1 %d " % status)


async def test_client_outside_the_networks_is_rejected():
    response, calls = await send_request(b"CHECK SPAMC/1.5\r\n\r\nx", networks=["192.0.2.0/24"])
    assert response.startswith(b"SPAMD/1.1 77 ") and not calls


async def test_skip_has_no_response():
    assert await send_request(b"SKIP SPAMC/1.5\r\n\r\n") == (b"", [])


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_process_replaces_forged_verdict_headers(line_ending):
    forged = b" score=-9\nx-spam-flag : NO\nX-Spam-Status: No,\n\ttests=A\nX-Spammer: kept\n"
    message = (forged + MESSAGE + b"X-Spam-Flag: in the body\n").replace(b"\n", line_ending)
    output = format_verdict_response("PROCESS", VERDICT, message).split(b"\r\n\r\n", 1)[1]
    parsed = email.message_from_bytes(output)
    assert parsed.get_all("X-Spam-Flag") == ["YES"]
    assert parsed.get_all("X-Spam-Status") == ["Yes, score=9.7 required=5.0 tests=STREAMLOGIT_SPAM"]
    assert output.endswith(message[message.index(b"X-Spammer") :])
    assert output.count(b"\n") == output.count(line_ending)


def test_report_escapes_text_from_the_message():
    report = format_verdict_response("REPORT", VERDICT, MESSAGE).split(b"\r\n\r\n", 1)[1]
    assert report.isascii() and len(report.splitlines()) == 2


def test_message_id_survives_delivery():
    headers = b"Return-Path: <a@shop.example>\nReceived: by mx\nX-Spam-Flag: YES\n"
    delivered = (headers + MESSAGE.replace(b"Hi", b"[SPAM] Hi") + b"\n").replace(b"\n", b"\r\n")
    assert compute_message_id(delivered) == compute_message_id(MESSAGE)
    for old, new in ((b"free", b"big"), (b"<1@", b"<2@"), (b"a@", b"b@")):
        assert compute_message_id(MESSAGE.replace(old, new)) != compute_message_id(MESSAGE)


@given(st.floats(0, 1), st.floats(0, 1), st.booleans())
def test_rounded_points_agree_with_the_verdict(score, threshold, is_spam):
    assert (float(f"{compute_points(score, threshold, is_spam):.1f}") >= 5) == is_spam
