"""Separation of an HTML part's text into what is visible and what is hidden, in linear time.

Comments and inline tags do not split a word, and block tags produce a space. Scripts and style
sheets produce nothing. This approximates HTML5 tree construction with a bounded stack, because
conforming parsers take quadratic time on deep nesting (lexbor: 3 s for 200 KB of `<div>`).
"""

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal, kernel
from streamlogit.serde.characters import SPACE, write_character
from streamlogit.serde.mail import css
from streamlogit.serde.mail.html_lexer import (
    AMPERSAND,
    BANG,
    EQUALS,
    GREATER,
    LESS,
    QUESTION,
    SLASH,
    find_attribute_value,
    find_tag,
    hash_names,
    is_letter,
    parse_entity,
    parse_name,
    peek_byte,
    skip_comment,
    skip_whitespace,
)

MAX_DEPTH = 256  # a deeper element replaces the top of the stack
_TAG = css.PROPERTY_COUNT  # a row of the stack is a computed style followed by its tag

_BLOCK_TAGS = hash_names(
    "p br div td tr th table li ul ol dd dt dl h1 h2 h3 h4 h5 h6 hr center blockquote pre body "
    "form option button caption address article aside section header footer nav main figure"
)
_NON_TEXT_TAGS = hash_names("script style title")
_VOID_TAGS = hash_names("img br hr input meta link area base col embed source wbr")
_CLOSED_BY_SIBLING_TAGS = hash_names("li td th tr dd dt option")
_COLOR_ATTRIBUTES = hash_names("color text")
_P, _A, _STYLE, _HIDDEN, _CLASS, _ID, _BGCOLOR, _BACKGROUND = hash_names(
    "p a style hidden class id bgcolor background"
)


def extract_text(html: bytes) -> tuple[bytes, bytes]:
    """Return the visible text and the hidden text of `html`. All are UTF-8."""
    visible, hidden = bytearray(len(html)), bytearray(len(html))
    stack = np.zeros((MAX_DEPTH + 2, css.PROPERTY_COUNT + 1), np.int64)
    visible_size, hidden_size = _strip_markup(
        html, visible, hidden, css.create_style_sheet(), stack
    )
    return bytes(visible[:visible_size]), bytes(hidden[:hidden_size])


@kernel
def _strip_markup(
    html: bytes,
    visible: bytearray,
    hidden: bytearray,
    style_sheet: NDArray[np.int64],
    stack: NDArray[np.int64],
) -> tuple[int, int]:
    """Write the text of `html` to `visible` and `hidden`, and return their lengths.

    Neither exceeds `len(html)`. `style_sheet` and `stack` are zeroed scratch space.
    """
    style, inline_style = stack[MAX_DEPTH], stack[MAX_DEPTH + 1]
    offset = visible_size = hidden_size = depth = 0
    while offset < len(html):
        start = find_tag(html, offset, _STYLE, False)
        offset = find_tag(html, start, _STYLE, True)
        css.parse_rules(html, start + len("<style"), offset, style_sheet, style)
    stack[0, css.COLOR], stack[0, css.BACKGROUND] = css.RGB, css.RGB | 0xFFFFFF
    offset = 0
    while offset < len(html):
        if not _is_markup_start(html, offset):
            if css.is_hidden(stack[depth]):
                offset, hidden_size = _copy_text(html, offset, hidden, hidden_size)
            else:
                offset, visible_size = _copy_text(html, offset, visible, visible_size)
            continue
        if html[offset + 1] in (BANG, QUESTION):
            offset = skip_comment(html, offset)
            continue
        is_end_tag = html[offset + 1] == SLASH
        tag, offset = parse_name(html, offset + 1 + is_end_tag)
        offset = _parse_attributes(html, offset, tag, style_sheet, style, inline_style)
        is_block = tag in _BLOCK_TAGS
        if is_end_tag:
            is_displayed = stack[depth, css.DISPLAY] != css.HIDDEN
            depth = _pop_element(stack, depth, tag)
        elif tag in _NON_TEXT_TAGS:
            offset = find_tag(html, offset, tag, True)
            continue
        else:
            depth = _push_element(stack, depth, tag, is_block, style)
            is_displayed = stack[depth, css.DISPLAY] != css.HIDDEN
            depth -= tag in _VOID_TAGS
        if is_block:
            hidden_size = write_character(SPACE, hidden, hidden_size)
            if is_displayed:
                visible_size = write_character(SPACE, visible, visible_size)
    return visible_size, hidden_size


@jit_inline
def _is_markup_start(html: bytes, offset: int) -> bool:
    if html[np.uintp(offset)] != LESS:
        return False
    byte = peek_byte(html, offset + 1)
    return is_letter(byte) or byte in (SLASH, BANG, QUESTION)


@jit_internal
def _copy_text(html: bytes, offset: int, output: bytearray, size: int) -> tuple[int, int]:
    """Append the text from `offset` to the next markup to `output[:size]`. Return both ends."""
    while offset < len(html) and not _is_markup_start(html, offset):
        if html[np.uintp(offset)] == AMPERSAND:
            code_point, offset = parse_entity(html, offset)
            size = write_character(code_point, output, size)
        else:
            output[np.uintp(size)] = html[np.uintp(offset)]
            offset, size = offset + 1, size + 1
    return offset, size


@jit_inline
def _push_element(
    stack: NDArray[np.int64], depth: int, tag: int, is_block: bool, style: css.Style
) -> int:
    """Push `tag` with its own `style` on top of `stack[depth]`, and return the new depth."""
    parent_tag = stack[depth, _TAG]
    is_parent_closed = (parent_tag == _P and is_block and tag not in _VOID_TAGS) or (
        parent_tag == tag and tag in _CLOSED_BY_SIBLING_TAGS
    )
    depth = min(depth + 1 - is_parent_closed, MAX_DEPTH - 1)
    for index in range(css.PROPERTY_COUNT):
        stack[depth, index] = style[index] if style[index] else stack[depth - 1, index]
    if stack[depth - 1, css.DISPLAY] == css.HIDDEN:
        stack[depth, css.DISPLAY] = css.HIDDEN
    stack[depth, _TAG] = tag
    return depth


@jit_inline
def _pop_element(stack: NDArray[np.int64], depth: int, tag: int) -> int:
    """Return the depth after closing the innermost open `tag`, or `depth` if none is open."""
    for index in range(depth, 0, -1):
        if stack[index, _TAG] == tag:
            return index - 1
    return depth


@jit_internal
def _parse_attributes(
    html: bytes,
    offset: int,
    tag: int,
    style_sheet: NDArray[np.int64],
    style: css.Style,
    inline_style: css.Style,
) -> int:
    """Set `style` from the attributes of `tag` at `offset`, and return the offset past the tag."""
    style[:], inline_style[:] = css.UNSET, css.UNSET
    if tag == _A:
        style[css.COLOR] = css.UNKNOWN_COLOR
    css.apply_rule(style_sheet, tag, style)
    while offset < len(html) and html[offset] != GREATER:
        name, end = parse_name(html, offset)
        offset = skip_whitespace(html, max(end, offset + 1))
        if name == _HIDDEN:
            style[css.DISPLAY] = css.HIDDEN
        if peek_byte(html, offset) != EQUALS:
            continue
        start, end, offset = find_attribute_value(html, skip_whitespace(html, offset + 1))
        if name == _STYLE:
            css.parse_declarations(html, start, end, inline_style)
        elif name in _COLOR_ATTRIBUTES:
            style[css.COLOR] = css.parse_color(html, start)
        elif name == _BGCOLOR and style[css.BACKGROUND] != css.UNKNOWN_COLOR:
            color = css.parse_color(html, start)
            style[css.BACKGROUND] = css.UNSET if color == css.TRANSPARENT else color
        elif name == _BACKGROUND:
            style[css.BACKGROUND] = css.UNKNOWN_COLOR
        elif name in (_CLASS, _ID):
            kind = css.CLASS_SELECTOR if name == _CLASS else css.ID_SELECTOR
            while start < end:
                key, name_end = parse_name(html, start)
                css.apply_rule(style_sheet, kind | key, style)
                start = name_end + 1
    css.override_style(style, inline_style)
    return offset + 1
