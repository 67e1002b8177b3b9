"""An index from an id to the newest entry of a queue.

Entries get sequence numbers as they are added, and leave oldest first. Each links to the previous
one in its bucket, so a search finds the newest first and nothing is deleted: a chain ends where it
passes the oldest entry. Only 32 bits of an id are kept, so callers must confirm a match.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import cast_to_int64, jit_inline, kernel
from streamlogit.jit.memory import prefetch
from streamlogit.jit.structs import Struct, StructArray, UInt32

LOW_32_BITS = 0xFFFFFFFF
NOT_FOUND = -1


class IndexLink(Struct):
    tag: UInt32
    distance: UInt32  # to the previous entry in the bucket


class IdIndex(NamedTuple):
    heads: NDArray[np.uint32]  # the low bits of the newest sequence number in each bucket
    links: StructArray[IndexLink]  # a ring


def create_id_index(capacity: int) -> IdIndex:
    return IdIndex(np.zeros(capacity // 2, np.uint32), IndexLink.create_array(capacity))


def grow_id_index(index: IdIndex, oldest: int, end: int) -> IdIndex:
    """Return an index of twice the capacity, with the entries from `oldest` to `end`."""
    larger = create_id_index(2 * len(index.links))
    _copy_entries(index, larger, oldest, end)
    return larger


@jit_inline
def get_tag(key: np.uint64) -> int:
    return cast_to_int64(key >> np.uint64(32))


@jit_inline
def _get_link(index: IdIndex, sequence_number: int) -> IndexLink:
    return index.links[sequence_number & (len(index.links) - 1)]


@jit_inline
def prefetch_bucket(index: IdIndex, tag: int) -> None:
    prefetch(index.heads, tag & (len(index.heads) - 1))


@jit_inline
def prefetch_link(index: IdIndex, tag: int, depth: int) -> None:
    """Prefetch the link at `depth` in the chain of `tag`. Earlier ones should be in the cache."""
    sequence_number = cast_to_int64(index.heads[tag & (len(index.heads) - 1)])
    for _ in range(depth):
        sequence_number -= cast_to_int64(_get_link(index, sequence_number).distance)
    prefetch(index.links, sequence_number & (len(index.links) - 1))


@jit_inline
def add_entry(index: IdIndex, tag: int, sequence_number: int) -> None:
    bucket, link = tag & (len(index.heads) - 1), _get_link(index, sequence_number)
    link.tag = tag
    link.distance = (sequence_number - cast_to_int64(index.heads[bucket])) & LOW_32_BITS
    index.heads[bucket] = sequence_number & LOW_32_BITS


@jit_inline
def find_newest(index: IdIndex, tag: int, oldest: int, end: int) -> int:
    """Return the newest sequence number from `oldest` to `end` that has `tag`, or NOT_FOUND."""
    head = cast_to_int64(index.heads[tag & (len(index.heads) - 1)])
    return _search_chain(index, tag, oldest, end - 1 - ((end - 1 - head) & LOW_32_BITS))


@jit_inline
def find_previous(index: IdIndex, tag: int, oldest: int, sequence_number: int) -> int:
    """Return the entry with `tag` that precedes `sequence_number`, or NOT_FOUND."""
    distance = cast_to_int64(_get_link(index, sequence_number).distance)
    return _search_chain(index, tag, oldest, sequence_number - distance) if distance else NOT_FOUND


@jit_inline
def _search_chain(index: IdIndex, tag: int, oldest: int, sequence_number: int) -> int:
    while sequence_number >= oldest:
        link = _get_link(index, sequence_number)
        if link.tag == tag:
            return sequence_number
        if link.distance == 0:
            break
        sequence_number -= cast_to_int64(link.distance)
    return NOT_FOUND


@kernel
def _copy_entries(source: IdIndex, target: IdIndex, oldest: int, end: int) -> None:
    for sequence_number in range(oldest, end):
        add_entry(target, cast_to_int64(_get_link(source, sequence_number).tag), sequence_number)
