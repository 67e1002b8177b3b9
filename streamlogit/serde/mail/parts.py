"""Conversion of a raw message to the text parts and fields that the model uses."""

import re
from typing import NamedTuple

from streamlogit.engine.batch import (
    HIDDEN_TEXT_SEPARATOR,
    MAX_BODY_BYTES,
    MAX_CATEGORY_BYTES,
    MAX_TEXT_BYTES,
)
from streamlogit.serde.mail.confusables import fold_confusables
from streamlogit.serde.mail.html_text import extract_text
from streamlogit.serde.mail.links import extract_link_hosts, has_mismatched_link
from streamlogit.serde.mail.mime import decode_header, decode_message
from streamlogit.serde.mail.truncation import MAX_UNSCANNED_BYTES
from streamlogit.serde.text import normalize_utf8

BODY_HEAD_BYTES, BODY_TAIL_BYTES = 96 << 10, 24 << 10  # with hidden text, within MAX_BODY_BYTES
# Tokens that are added to the `links` part. Stored models have weights for them.
HIDDEN_TEXT_TOKEN, MISMATCHED_LINK_TOKEN = b" hiddentext", b" mismatchedlink"

# The verdict of an earlier filter, in a normalized subject: "***spam***", "[possible spam: 7.1]".
_VERDICT = rb"(?:(?:possible|probable|probably|suspected|likely) )?(?:spam|junk|bulk|phishing)"
_SUBJECT_TAG = re.compile(
    rb"(?:[\[{(<]|\*{1,9}) ?%b[ ?!:=(\d.,/)-]{0,16}(?:[\]})>]|\*{1,9}) ?|^%b[?!]?: ?"
    % (_VERDICT, _VERDICT)
)
_ADDRESS = re.compile(rb"[^\s<>@\"]{1,64}@[\w.-]+")


class Mail(NamedTuple):
    parts: tuple[bytes, ...]  # normalized text, one for each of MAIL_PARTS
    fields: dict[str, bytes]  # MAIL_KEYS, and values that may be categories or entities


def parse_mail(raw: bytes) -> Mail:
    """Parse the message `raw`. Any bytes are accepted, and unreadable parts are empty."""
    headers, content = decode_message(raw)
    body, links = content.plain, extract_link_hosts(content.html + b" " + content.plain)
    hidden = b""
    if content.html:
        visible, hidden = extract_text(content.html)
        # Mail clients prefer the HTML alternative, so it comes first and is truncated last.
        body = visible + b" " + body
        hidden = normalize_utf8(fold_confusables(hidden))
        links += HIDDEN_TEXT_TOKEN * bool(hidden)
        links += MISMATCHED_LINK_TOKEN * has_mismatched_link(content.html)
    subject = normalize_utf8(fold_confusables(decode_header(headers.subject)))
    parts = (
        _SUBJECT_TAG.sub(b"", subject).rstrip(),
        normalize_utf8(fold_confusables(decode_header(headers.sender))),
        normalize_utf8(decode_header(headers.routing + headers.received)),
        _build_body(body, hidden),
        normalize_utf8(links),
        normalize_utf8(decode_header(" ".join(content.attachments)[:MAX_TEXT_BYTES].encode())),
    )
    address = content.sender.encode() if "@" in content.sender else _find_address(headers.sender)
    address = normalize_utf8(address, MAX_CATEGORY_BYTES)
    fields = {
        "sender_address": address,
        "sender_domain": address.rpartition(b"@")[2],
        "recipient": headers.recipient.strip().lower(),
    }
    return Mail(parts, fields)


def warm_up() -> None:
    """Compile or load every kernel that `parse_mail` may need."""
    parse_mail(b"Content-Type: text/html\n\n" + b"x" * MAX_UNSCANNED_BYTES)


def _build_body(visible: bytes, normalized_hidden: bytes) -> bytes:
    """Return the body part: the normalized head and tail of `visible`, then the hidden text."""
    body = normalize_utf8(fold_confusables(visible), max(len(visible), MAX_BODY_BYTES))
    if len(body) > BODY_HEAD_BYTES + BODY_TAIL_BYTES:
        ends = body[:BODY_HEAD_BYTES], body[-BODY_TAIL_BYTES:]
        body = b" ".join(text.decode(errors="ignore").strip().encode() for text in ends)
    return (
        b"%b%c%b" % (body, HIDDEN_TEXT_SEPARATOR, normalized_hidden) if normalized_hidden else body
    )


def _find_address(sender_lines: bytes) -> bytes:
    """Return the last address in the first of `sender_lines`; a display name may imitate one."""
    addresses: list[bytes] = _ADDRESS.findall(sender_lines.partition(b"\n")[0])
    return addresses[-1] if addresses else b""
