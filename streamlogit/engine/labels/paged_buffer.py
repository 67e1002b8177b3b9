"""An append-only byte sequence whose start can be discarded. It holds the rows of stored events.

Positions only grow. Each page of positions maps to a page of a `BackingStore`, which is reused once
the page is discarded, so a month of events never needs more than a month of space.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

PAGE_BYTES = 1 << 20
MAX_PAGE_COUNT = 1 << 17
# After this many pages have been accessed, they are released to the operating system.
MAX_RESIDENT_PAGES = 48


class BackingStore(Protocol):
    def grow(self, size: int) -> NDArray[np.uint8]:
        """Extend the store to at least `size` bytes, and return all of it."""

    def release(self) -> None:
        """Drop the bytes from RAM, if they are also on disk."""


class InMemoryStore:
    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def grow(self, size: int) -> NDArray[np.uint8]:
        larger = np.zeros(max(size, 2 * len(self._bytes)), np.uint8)
        larger[: len(self._bytes)] = self._bytes
        self._bytes = larger
        return larger

    def release(self) -> None:
        """Do nothing: the bytes are only in RAM."""


class PagedBuffer:
    def __init__(self, backing_store: BackingStore) -> None:
        self.backing_store = backing_store
        self.bytes = np.zeros(0, np.uint8)
        self.page_offsets = np.zeros(MAX_PAGE_COUNT, np.int64)  # a ring of offsets into `bytes`
        self._pages = range(0)
        self._free_offsets: list[int] = []
        self._pinned_position: int | None = None

    @property
    def limit(self) -> int:
        """The position up to which pages are allocated."""
        return self._pages.stop * PAGE_BYTES

    def set_start(self, position: int) -> None:
        """Make an empty buffer start at `position`."""
        self._pages = range(position // PAGE_BYTES, position // PAGE_BYTES)

    def add_page(self, needed_from: int) -> None:
        """Allocate one more page, reusing one that lies before the position `needed_from`."""
        if self._pinned_position is not None:
            needed_from = min(needed_from, self._pinned_position)
        while self._pages and self._pages.start < needed_from // PAGE_BYTES:
            self._free_offsets.append(int(self.page_offsets[self._pages.start % MAX_PAGE_COUNT]))
            self._pages = self._pages[1:]
        if not self._free_offsets:
            size = len(self.bytes)
            self.bytes = self.backing_store.grow(size + PAGE_BYTES)
            self._free_offsets = list(reversed(range(size, len(self.bytes), PAGE_BYTES)))
        self.page_offsets[self._pages.stop % MAX_PAGE_COUNT] = self._free_offsets.pop()
        self._pages = range(self._pages.start, self._pages.stop + 1)

    def pin(self, position: int | None) -> None:
        """Keep the bytes from `position` on, so that another thread can read them."""
        self._pinned_position = position

    def read(self, start: int, stop: int) -> Iterator[memoryview]:
        """Yield views from `start` to `stop`, which are valid until their pages are reused."""
        while start < stop:
            page, page_offset = divmod(start, PAGE_BYTES)
            size = min(stop - start, PAGE_BYTES - page_offset)
            offset = int(self.page_offsets[page % MAX_PAGE_COUNT]) + page_offset
            yield self.bytes[offset : offset + size].data
            start += size
            if start == stop or page % MAX_RESIDENT_PAGES == 0:
                self.backing_store.release()
