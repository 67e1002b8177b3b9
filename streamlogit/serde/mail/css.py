"""The subset of CSS that decides whether text is visible.

A style is an array of PROPERTY_COUNT integers, where 0 means unset. A style sheet is a hash table
from a simple selector (a tag, class or id) to a style. A compound selector is reduced to its last
simple selector, and rules inside at-rules or with pseudo-classes are ignored.
"""

import numpy as np
import webcolors
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.serde.mail.html_lexer import (
    COLON,
    DOT,
    HASH,
    NINE,
    SEMICOLON,
    SLASH,
    ZERO,
    build_name_table,
    hash_names,
    look_up_name,
    parse_hex_digit,
    parse_name,
    peek_byte,
    skip_whitespace,
)

type Style = NDArray[np.int64]

PROPERTY_COUNT = 5
# DISPLAY applies to all descendants; the others are inherited and can be overridden.
DISPLAY, VISIBILITY, FONT_SIZE, COLOR, BACKGROUND = range(PROPERTY_COUNT)
UNSET, VISIBLE, HIDDEN = range(3)
# A colour is RGB | 0xRRGGBB, or one of the next two.
UNKNOWN_COLOR, TRANSPARENT, RGB = 1, 2, 1 << 24
MIN_CHANNEL_DIFFERENCE = 32  # between visible text and its background
MIN_OPACITY = 0.1
MAX_HIDDEN_PIXELS = 2  # of a font size, width or height
MIN_OFFSCREEN_PIXELS = 500
RULE_SLOT_COUNT = 1021  # a prime; a rule replaces an earlier one in the same slot
TAG_SELECTOR, CLASS_SELECTOR, ID_SELECTOR = 0, 1 << 56, 2 << 56

OPEN_BRACE, CLOSE_BRACE, COMMA, AT_SIGN, ASTERISK, MINUS, OPEN_BRACKET = b"{},@*-["
_DISPLAY, _VISIBILITY, _OPACITY, _COLOR, _NONE, _VISIBLE, _OVERFLOW = hash_names(
    "display visibility opacity color none visible overflow"
)
_FONTS = hash_names("font-size font")
_BACKGROUNDS = hash_names("background background-color background-image")
_SIZES = hash_names("height max-height width max-width")
_POSITIONS = hash_names("left top margin-left margin-top text-indent")
_RGB_FUNCTIONS = hash_names("rgb rgba")
_RELATIVE_UNITS = hash_names("em rem")
_NAMED_COLORS = build_name_table(
    {name: RGB | int(webcolors.name_to_hex(name)[1:], 16) for name in webcolors.names()}
    | {"transparent": TRANSPARENT}
)


def create_style_sheet() -> NDArray[np.int64]:
    """Create an empty table whose rows hold a style followed by its selector."""
    return np.zeros((RULE_SLOT_COUNT, PROPERTY_COUNT + 1), np.int64)


@jit_inline
def is_hidden(style: Style) -> bool:
    """Return whether text with the computed `style` is invisible."""
    color, background = style[COLOR], style[BACKGROUND]
    if HIDDEN in (style[DISPLAY], style[VISIBILITY], style[FONT_SIZE]) or color == TRANSPARENT:
        return True
    difference = 0
    for shift in (0, 8, 16):
        difference = max(difference, abs((color >> shift & 255) - (background >> shift & 255)))
    return bool(color & background & RGB) and difference < MIN_CHANNEL_DIFFERENCE


@jit_internal
def override_style(style: Style, overrides: Style) -> None:
    """Copy the properties that are set in `overrides` to `style`."""
    for index in range(PROPERTY_COUNT):
        if overrides[index] != UNSET:
            style[index] = overrides[index]


@jit_internal
def apply_rule(style_sheet: NDArray[np.int64], selector: int, style: Style) -> None:
    """Override `style` with the rule for `selector` in `style_sheet`, if there is one."""
    rule = style_sheet[selector % RULE_SLOT_COUNT]
    if rule[PROPERTY_COUNT] == selector:
        override_style(style, rule)


@jit_internal
def parse_rules(
    html: bytes, start: int, end: int, style_sheet: NDArray[np.int64], scratch: Style
) -> None:
    """Add the rules in `html[start:end]` to `style_sheet`."""
    offset, depth = start, 0
    prelude_start = block_start = start
    while offset < end:
        byte = html[offset]
        if byte == SLASH and peek_byte(html, offset + 1) == ASTERISK:
            offset = _skip_css_comment(html, offset, end) - 1
            prelude_start = prelude_start if depth else offset + 1
        elif byte == SEMICOLON and not depth:
            prelude_start = offset + 1
        elif byte == OPEN_BRACE:
            block_start = block_start if depth else offset
            depth += 1
        elif byte == CLOSE_BRACE and depth:
            depth -= 1
            if not depth:
                scratch[:] = UNSET
                parse_declarations(html, block_start + 1, offset, scratch)
                _add_rule(html, prelude_start, block_start, scratch, style_sheet)
                prelude_start = offset + 1
        offset += 1


@jit_inline
def _skip_css_comment(html: bytes, start: int, end: int) -> int:
    for offset in range(start + 3, end):
        if html[offset] == SLASH and html[offset - 1] == ASTERISK:
            return offset + 1
    return end


@jit_internal
def _add_rule(
    html: bytes, offset: int, end: int, style: Style, style_sheet: NDArray[np.int64]
) -> None:
    """Store `style` for each selector in the list at `html[offset:end]`."""
    selector, is_supported = 0, True
    while offset <= end and html[offset] != AT_SIGN:
        byte = html[offset]
        if byte == COMMA or offset == end:
            if selector and is_supported:
                rule = style_sheet[selector % RULE_SLOT_COUNT]
                if rule[PROPERTY_COUNT] != selector:
                    rule[:] = UNSET
                    rule[PROPERTY_COUNT] = selector
                override_style(rule, style)
            selector, is_supported = 0, True
        is_supported &= byte not in (COLON, OPEN_BRACKET, ASTERISK)
        kind = CLASS_SELECTOR if byte == DOT else ID_SELECTOR if byte == HASH else TAG_SELECTOR
        name, name_end = parse_name(html, offset + (kind != TAG_SELECTOR))
        selector = kind | name if name else selector
        offset = max(name_end, offset + 1)


@jit_internal
def parse_declarations(html: bytes, offset: int, end: int, style: Style) -> None:
    """Override `style` with the declarations in `html[offset:end]`."""
    has_zero_size = clips_overflow = False
    while offset < end:
        name, name_end = parse_name(html, offset)
        offset = skip_whitespace(html, max(name_end, offset + 1))
        if offset >= end or html[offset] != COLON:
            continue
        offset = skip_whitespace(html, offset + 1)
        keyword = parse_name(html, offset)[0]
        number, number_end = _parse_number(html, offset)
        is_number = number_end > offset
        pixels = number * (16 if parse_name(html, number_end)[0] in _RELATIVE_UNITS else 1)
        if name == _DISPLAY:
            style[DISPLAY] = HIDDEN if keyword == _NONE else VISIBLE
        elif name == _VISIBILITY:
            style[VISIBILITY] = VISIBLE if keyword == _VISIBLE else HIDDEN
        elif name in _FONTS:
            style[FONT_SIZE] = HIDDEN if is_number and pixels <= MAX_HIDDEN_PIXELS else VISIBLE
        elif name == _COLOR:
            style[COLOR] = parse_color(html, offset)
        elif name in _BACKGROUNDS and keyword != _NONE:
            color = parse_color(html, offset)
            style[BACKGROUND] = UNSET if color == TRANSPARENT else color
        elif is_number and (
            (name == _OPACITY and number < MIN_OPACITY)
            or (name in _POSITIONS and pixels <= -MIN_OFFSCREEN_PIXELS)
        ):
            style[DISPLAY] = HIDDEN
        has_zero_size |= name in _SIZES and is_number and pixels <= MAX_HIDDEN_PIXELS
        clips_overflow |= name == _OVERFLOW and keyword != _VISIBLE
        while offset < end and html[offset] != SEMICOLON:
            if html[offset] == ord("(") and name in _BACKGROUNDS and keyword not in _RGB_FUNCTIONS:
                style[BACKGROUND] = UNKNOWN_COLOR  # an image or a gradient
            offset += 1
    if has_zero_size and clips_overflow:
        style[DISPLAY] = HIDDEN


@jit_internal
def parse_color(html: bytes, start: int) -> int:
    """Return the named, hexadecimal or `rgb()` colour at `start`, or UNKNOWN_COLOR."""
    name, offset = parse_name(html, start)
    if name in _RGB_FUNCTIONS:
        color = 0
        for _ in range(3):
            channel, offset = _parse_number(html, skip_whitespace(html, offset + 1))
            color = color << 8 | int(min(max(channel, 0.0), 255.0))
        alpha_start = skip_whitespace(html, skip_whitespace(html, offset) + 1)
        alpha, alpha_end = _parse_number(html, alpha_start)
        return TRANSPARENT if alpha_end > alpha_start and alpha < MIN_OPACITY else RGB | color
    offset = digits_start = start + (peek_byte(html, start) == HASH)
    color = 0
    while offset < digits_start + 8 and parse_hex_digit(peek_byte(html, offset)) < 16:
        color = color << 4 | parse_hex_digit(html[offset])
        offset += 1
    if offset - digits_start == 6:
        return RGB | color
    if offset - digits_start == 3 and digits_start > start:
        return RGB | 0x11 * ((color & 0xF00) << 8 | (color & 0xF0) << 4 | color & 0xF)
    return look_up_name(_NAMED_COLORS, name, UNKNOWN_COLOR)


@jit_internal
def _parse_number(html: bytes, start: int) -> tuple[float, int]:
    """Return the decimal number at `start` and its end offset, which is `start` if none."""
    is_negative = peek_byte(html, start) == MINUS
    offset, number, scale = start + is_negative, 0.0, 0.0
    while True:
        byte = peek_byte(html, offset)
        if byte == DOT:
            scale = 1.0
        elif ZERO <= byte <= NINE:
            number, scale = 10 * number + (byte - ZERO), 10 * scale
        else:
            break
        offset += 1
    number /= max(scale, 1.0)
    return -number if is_negative else number, offset if offset > start + is_negative else start
