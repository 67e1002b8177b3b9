"""Extraction of the header lines that features are computed from.

Headers are selected by an allowlist, because filters and mail stores write their verdicts under too
many names for a denylist. Selecting them first also saves most of the MIME library's work.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal, kernel

MAX_RECEIVED_COUNT = 10


class Headers(NamedTuple):
    """The selected header lines, unfolded but not decoded."""

    mime: bytes  # the header lines that the MIME library needs
    routing: bytes
    subject: bytes  # this and the following fields hold values without header names
    sender: bytes
    recipient: bytes
    received: bytes


MIME, ROUTING, SUBJECT, SENDER, RECIPIENT, RECEIVED = range(6)
# For each field of Headers: the maximum length of a value, and the header names. The topmost
# occurrence of a name is used, which is the receiving server's if that server adds one.
_GROUPS = (
    (1000, "from content-type content-transfer-encoding content-disposition"),
    (
        200,
        "content-type content-transfer-encoding mime-version x-mailer user-agent x-priority "
        "importance precedence auto-submitted organization message-id in-reply-to list-id "
        "list-unsubscribe to cc x-originating-ip authentication-results",
    ),
    (4000, "subject"),
    (1000, "from reply-to sender return-path"),
    (200, "delivered-to"),
    (200, "received " * MAX_RECEIVED_COUNT),
)
_SELECTED_HEADERS = [
    (name.encode(), group_index, max_bytes)
    for group_index, (max_bytes, names) in enumerate(_GROUPS)
    for name in names.split()
]
_NAMES = (
    np.array([name for name, _, _ in _SELECTED_HEADERS])
    .view(np.uint8)
    .reshape(len(_SELECTED_HEADERS), -1)
)
_NAME_LENGTHS, _GROUP_INDEXES, _MAX_VALUE_BYTES = np.array(
    [(len(name), *rest) for name, *rest in _SELECTED_HEADERS]
).T.copy()
_OUTPUT_CAPACITY = int(_MAX_VALUE_BYTES.sum() + _NAME_LENGTHS.sum()) + 3 * len(_SELECTED_HEADERS)

SEPARATOR, NEWLINE, RETURN, TAB, SPACE, COLON, SEMICOLON = b"\0\n\r\t :;"


def split_headers(raw: bytes) -> tuple[Headers, bytes]:
    """Return the selected headers and the body of the message `raw`."""
    output = bytearray(_OUTPUT_CAPACITY)
    output_size, body_offset = _extract_headers(
        raw, np.zeros((len(_SELECTED_HEADERS), 2), np.int64), output
    )
    return Headers._make(bytes(output[:output_size]).split(b"\0")), raw[body_offset:]


@kernel
def _extract_headers(raw: bytes, spans: NDArray[np.int64], output: bytearray) -> tuple[int, int]:
    """Write the fields of `Headers` from `raw` to `output`, separated by NUL bytes.

    Return the number of bytes written and the offset of the body. `spans` is zeroed scratch space.
    """
    body_offset = _locate_headers(raw, spans)
    output_offset = 0
    for header_index in range(len(spans)):
        if header_index and _GROUP_INDEXES[header_index] != _GROUP_INDEXES[header_index - 1]:
            output[output_offset] = SEPARATOR
            output_offset += 1
        start, end = spans[header_index, 0], spans[header_index, 1]
        if end and _GROUP_INDEXES[header_index] < SUBJECT:
            for byte_index in range(_NAME_LENGTHS[header_index]):
                output[output_offset + byte_index] = _NAMES[header_index, byte_index]
            output[output_offset + _NAME_LENGTHS[header_index]] = COLON
            output_offset += _NAME_LENGTHS[header_index] + 1
        for offset in range(start, min(end, start + _MAX_VALUE_BYTES[header_index])):
            byte = raw[np.uintp(offset)]
            if byte == SEMICOLON and _GROUP_INDEXES[header_index] == RECEIVED:
                break  # the date follows, which does not generalize to later mail
            if byte >= SPACE or byte not in (SEPARATOR, NEWLINE, RETURN):
                output[np.uintp(output_offset)] = byte
                output_offset += 1
        if end:
            output[output_offset] = NEWLINE
            output_offset += 1
    return output_offset, body_offset


@jit_internal
def _locate_headers(raw: bytes, spans: NDArray[np.int64]) -> int:
    """Store the span of each selected header's value in `spans`, and return the body's offset.

    The body of `raw` starts after the blank line, or at the first line that is not a header if no
    selected header follows it.
    """
    offset, first_text_offset = 0, len(raw)
    while offset < len(raw):
        end = _skip_line(raw, offset)
        if raw[offset] == NEWLINE or (raw[offset] == RETURN and end == offset + 2):
            return min(first_text_offset, end)
        name_end = offset
        while name_end < end and raw[name_end] > SPACE and raw[name_end] != COLON:
            name_end += 1
        colon_offset = name_end
        while colon_offset < end - 1 and raw[colon_offset] in (SPACE, TAB):
            colon_offset += 1
        if colon_offset == end or raw[colon_offset] != COLON:
            first_text_offset = min(first_text_offset, offset)
        else:
            while end < len(raw) and raw[end] in (SPACE, TAB):
                end = _skip_line(raw, end)
            if _record_span(raw, offset, name_end, colon_offset, end, spans):
                first_text_offset = len(raw)
        offset = end
    return first_text_offset


@jit_inline
def _record_span(
    raw: bytes, start: int, name_end: int, colon_offset: int, end: int, spans: NDArray[np.int64]
) -> bool:
    """Record the header at `raw[start:end]` in the first unset matching span of each group.

    Return whether any group selected it.
    """
    group_index = -1
    for header_index in range(len(spans)):
        is_candidate = (
            _NAME_LENGTHS[header_index] == name_end - start
            and not spans[header_index, 1]
            and _GROUP_INDEXES[header_index] != group_index
        )
        if is_candidate and _has_name(raw, start, header_index):
            group_index = _GROUP_INDEXES[header_index]
            spans[header_index, 0], spans[header_index, 1] = colon_offset + 1, end
    return group_index >= 0


@jit_inline
def _skip_line(raw: bytes, offset: int) -> int:
    while offset < len(raw) and raw[np.uintp(offset)] != NEWLINE:
        offset += 1
    return min(offset + 1, len(raw))


@jit_inline
def _has_name(raw: bytes, offset: int, header_index: int) -> bool:
    matched_count = 0
    while (
        matched_count < _NAME_LENGTHS[header_index]
        and raw[offset + matched_count] | 0x20 == _NAMES[header_index, matched_count]
    ):
        matched_count += 1
    return bool(matched_count == _NAME_LENGTHS[header_index])
