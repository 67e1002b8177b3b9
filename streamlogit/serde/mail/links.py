"""The hosts that a message links to, and detection of link text that names another host."""

import html
import itertools
import re
from urllib.parse import unquote_to_bytes

MAX_LINK_COUNT = 200

_LINK_HOST = re.compile(rb"""://([^\s/\\?"'<>()\[\],]{1,300})""")
_ANCHOR_WITH_HOST_TEXT = re.compile(
    rb"""<[aA]\s([^<>]*+)>(?:\s*+<[^aA/<>][^<>]*+>){0,4}+\s*+"""
    rb"""(?i:https?://)?+([\w-]++(?:\.[\w-]++)*?\.[A-Za-z]{2,24})(?=[/:?]|\s*+<)"""
)


def extract_link_hosts(text: bytes) -> bytes:
    """Return the distinct hosts of the first MAX_LINK_COUNT URLs in `text`, space-separated."""
    hosts = b" ".join(dict.fromkeys(_LINK_HOST.split(text, MAX_LINK_COUNT)[1::2]))
    if b"&" in hosts or b"%" in hosts:
        return unquote_to_bytes(html.unescape(hosts.decode(errors="replace")))
    return hosts


def has_mismatched_link(markup: bytes) -> bool:
    """Return whether the text of a link in `markup` names a domain other than its target's."""
    for anchor in itertools.islice(_ANCHOR_WITH_HOST_TEXT.finditer(markup), MAX_LINK_COUNT):
        target = extract_link_hosts(anchor[1]).partition(b" ")[0]
        if target and _get_domain(target) != _get_domain(anchor[2]):
            return True
    return False


def _get_domain(authority: bytes) -> list[bytes]:
    """Return the last two labels of the host in `authority`, or three under such as `co.uk`."""
    labels = authority.rpartition(b"@")[2].partition(b":")[0].lower().split(b".")
    has_second_level_suffix = len(labels) > 2 and len(labels[-1]) == 2 and len(labels[-2]) <= 3
    return labels[-3 if has_second_level_suffix else -2 :]
