"""MIME decoding, with section-by-section recovery of messages that the library rejects."""

import codecs
import contextlib
import re
from typing import NamedTuple

from fast_mail_parser import DecodeError, ParseError, PyLazyMail, parse_email

from streamlogit.serde.mail.headers import Headers, split_headers
from streamlogit.serde.mail.truncation import truncate_message

MAX_ATTACHMENT_COUNT = 100
MAX_SECTION_COUNT = 2000
MAX_ATTACHED_MESSAGE_COUNT = 5  # at all levels of nesting together
MAX_REPAIRED_WORD_COUNT = 50
META_PRESCAN_BYTES = 1024  # as in browsers

_MESSAGE_TYPES = ("message/rfc822", "message/global")
_LEADING_PADDING = codecs.BOM_UTF8 + b" \t\r\n"
_BOUNDARY_LINE = re.compile(rb"(\n--[^\s>].*\n)")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_MULTIPART = re.compile(rb"(?i)multipart/")
_CHARSET = re.compile(rb"(?i)charset")
# A literal prefix makes the regular expression search many times faster.
_ENCODING = rb":(?<=(?i:-encoding):)\s{0,100}"
_MALFORMED_ENCODING = re.compile(
    _ENCODING + rb'(?:\([^)\n]{0,100}\) *)?"?((?i:base64|quoted-printable))[^\r\n]*'
)
_META_CHARSET = re.compile(rb"""(?i)<meta[^<>]{0,200}?charset=["']?([\w-]{1,40})""")
_QUOTED_PRINTABLE = re.compile(_ENCODING + rb"(?i:quoted-printable)")
_NOT_BASE64 = re.sub(rb"[A-Za-z0-9+/]", b"", bytes(range(256)))
_ENCODED_WORD = re.compile(r"=\?([\w-]{1,40})\?([bBqQ])\?([^?\r\n]*)\?=")
_LANGUAGE_TAG = re.compile(rb"(=\?[\w-]{1,40})\*[\w-]{1,40}(?=\?)")  # RFC 2231, section 5
_DELSP_PARAMETER = re.compile(rb'=(?<=(?i:[;\s]delsp)=)"?(?i:yes)')  # RFC 3676
_SOFT_LINE_BREAK = re.compile(rb" \r?\n")
# The library decodes text with no declared charset as the WHATWG variant of Windows-1252.
_WINDOWS_1252 = codecs.charmap_build(
    "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
)


class Content(NamedTuple):
    sender: str  # the address in From, if it is well formed
    plain: bytes  # all text/plain parts, as UTF-8
    html: bytes
    attachments: list[str]  # the name and type of each
    messages: list[bytes]  # the attached messages


def decode_message(raw: bytes) -> tuple[Headers, Content]:
    """Return the selected headers and the decoded content of the message `raw`.

    The content includes the subjects, text and attachments of attached messages.
    """
    headers, content = _decode_single_message(raw)
    for _ in range(MAX_ATTACHED_MESSAGE_COUNT):
        if not content.messages:
            break
        inner_headers, inner = _decode_single_message(content.messages[0])
        content = Content(
            content.sender,
            b"\n".join((content.plain, decode_header(inner_headers.subject), inner.plain)),
            content.html + inner.html,
            (content.attachments + inner.attachments)[:MAX_ATTACHMENT_COUNT],
            content.messages[1:] + inner.messages,
        )
    return headers, content


def _decode_single_message(raw: bytes) -> tuple[Headers, Content]:
    if b"\n" not in raw:
        raw = raw.replace(b"\r", b"\n")
    headers, body = split_headers(truncate_message(raw).lstrip(_LEADING_PADDING))
    raw = _repair_transfer_encodings(headers.mime + b"\n" + body)
    content = _decode_content(raw)
    if _DELSP_PARAMETER.search(raw):
        content = content._replace(plain=_SOFT_LINE_BREAK.sub(b"", content.plain))
    return headers, content


def decode_header(value: bytes) -> bytes:
    """Decode the RFC 2047 encoded words in `value`, and return it as UTF-8."""
    if value.isascii() and b"=?" not in value:
        return value
    value = _LANGUAGE_TAG.sub(rb"\1", value.replace(b"\n", b" "))
    text = parse_email(b"Subject: " + value, mode="metadata").subject
    # Mail clients also decode encoded words that adjoin other text or lack base64 padding.
    return _ENCODED_WORD.sub(_repair_encoded_word, text, MAX_REPAIRED_WORD_COUNT).encode()


def _decode_content(raw: bytes) -> Content:
    try:
        mail = parse_email(raw, mode="lazy")
    except ParseError:
        pass
    else:
        content = _merge_content([mail])
        if (content.plain or content.html or content.attachments) and not _has_unknown_charset(
            mail
        ):
            return content
    return _merge_content(
        [_recover_section(section) for section in _split_sections(raw)[: 2 * MAX_SECTION_COUNT : 2]]
    )


def _split_sections(raw: bytes) -> list[bytes]:
    """Split `raw` at candidate boundary lines, which are returned at the odd indexes."""
    return _BOUNDARY_LINE.split(raw, MAX_SECTION_COUNT) if _MULTIPART.search(raw) else [raw]


def _split_header_and_body(section: bytes) -> tuple[bytes, bytes]:
    blank_line = _BLANK_LINE.search(section)
    body_offset = blank_line.end() if blank_line else len(section)
    return section[:body_offset], section[body_offset:]


def _repair_transfer_encodings(raw: bytes) -> bytes:
    """Rewrite the transfer encodings in `raw` that mail clients accept and the library does not.

    The library ignores an encoding name that has any other text beside it, even a space, and drops
    unescaped 8-bit bytes from quoted-printable text.
    """
    raw = _MALFORMED_ENCODING.sub(lambda match: b": " + match[1], raw)
    if raw.isascii() or not _QUOTED_PRINTABLE.search(raw):
        return raw
    return b"".join(map(_escape_8_bit_bytes, _split_sections(raw)))


def _escape_8_bit_bytes(section: bytes) -> bytes:
    header, body = _split_header_and_body(section)
    if not _QUOTED_PRINTABLE.search(header):
        return section
    return header + body.decode("latin-1").encode("ascii", "backslashreplace").replace(b"\\x", b"=")


def _repair_encoded_word(word: re.Match[str]) -> str:
    charset, encoding, text = word.groups()
    if encoding in "bB":
        text += "=" * (-len(text) % 4)
    return parse_email(f"Subject: =?{charset}?{encoding}?{text}?=", mode="metadata").subject


def _has_unknown_charset(mail: PyLazyMail) -> bool:
    return "charset-fallback" in [warning.kind for warning in mail.warnings]


def _recover_section(section: bytes) -> PyLazyMail:
    """Parse `section`, the bytes between two boundaries, as a single-part message."""
    # The line end before a boundary belongs to the boundary.
    header, body = _split_header_and_body(section.removesuffix(b"\r"))
    header = _MULTIPART.sub(b"text/plain; ", header)
    with contextlib.suppress(ParseError):
        try:
            mail = parse_email(header + body, mode="lazy")
        except DecodeError:
            body = body.partition(b"=")[0].translate(None, _NOT_BASE64)
            body += b"A" * (-len(body) % 4)
            mail = parse_email(header + body, mode="lazy")
        if _has_unknown_charset(mail):
            return parse_email(_CHARSET.sub(b"x", header) + body, mode="lazy")
        return mail
    return parse_email(b"Content-Type: text/plain\n\n" + section, mode="lazy")


def _merge_content(sections: list[PyLazyMail]) -> Content:
    plain: list[str] = []
    html: list[str] = []
    attachments: list[str] = []
    messages: list[bytes] = []
    for section in sections:
        plain += section.text_plain
        html += section.text_html
        for part in section.attachments[: MAX_ATTACHMENT_COUNT - len(attachments)]:
            content_type = part.mimetype
            attachments.append(f"{part.filename} {content_type}")
            if content_type in _MESSAGE_TYPES or part.filename.lower().endswith(".eml"):
                with contextlib.suppress(DecodeError):
                    messages.append(part.content)
            # Mail clients display a part with no filename if its type is text/* or malformed.
            if not part.filename and (content_type.startswith("text") or "/" not in content_type):
                with contextlib.suppress(DecodeError):
                    (html if "html" in content_type else plain).append(
                        part.content.decode(errors="replace")
                    )
    sender = sections[0].from_
    return Content(
        sender.address if sender else "",
        _join_as_utf8(plain),
        _join_as_utf8(html),
        attachments,
        messages,
    )


def _join_as_utf8(texts: list[str]) -> bytes:
    return b"\n".join(map(_repair_charset, texts))


def _repair_charset(text: str) -> bytes:
    """Return `text` as UTF-8, decoded again if its bytes were UTF-8 or in an HTML meta charset.

    This applies to text that was sent with no charset or a Western one.
    """
    if not text.isascii():
        with contextlib.suppress(UnicodeError):
            original = codecs.charmap_encode(text, "strict", _WINDOWS_1252)[0]
            text = _decode_with_meta_charset(original) or original.decode()
    return text.encode()


def _decode_with_meta_charset(original: bytes) -> str | None:
    meta = _META_CHARSET.search(original, 0, META_PRESCAN_BYTES)
    if meta is None or original.decode(errors="ignore").encode() == original:
        return None
    mail = parse_email(
        b"Content-Type: text/plain; charset=%b\n\n%b" % (meta[1], original), mode="lazy"
    )
    text = "".join(mail.text_plain)
    return None if "\ufffd" in text or _has_unknown_charset(mail) else text
