"""An immutable set of string keys, sorted by their hashes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.columns import gather_spans
from streamlogit.errors import InputError

MAX_KEY_BYTES = 1000
MAX_LIST_BYTES = 1 << 30


class KeyList(NamedTuple):
    """Key i is `data[starts[i]:ends[i]]`. Snapshots share these arrays, so edits copy them."""

    hashes: NDArray[np.int64]
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]
    data: NDArray[np.uint8]

    @classmethod
    def from_keys(cls, keys: Iterable[str | int]) -> KeyList:
        """Build a list of the distinct `keys`. Raises InputError if one is empty or too long."""
        encoded = [str(key).encode(errors="replace") for key in keys]
        for size in (min(map(len, encoded), default=1), max(map(len, encoded), default=1)):
            if not 0 < size <= MAX_KEY_BYTES:
                raise InputError(
                    f"a list's key has {size:,} bytes; expected 1 to {MAX_KEY_BYTES:,}"
                )
        array = BinaryArray.from_values(encoded, len(encoded), 1)
        hashes, indexes = np.unique(array.compute_hashes().view(np.int64), return_index=True)
        return cls(hashes, array.starts[indexes, 0], array.ends[indexes, 0], array.data)._compact()

    def add_keys(self, other: KeyList) -> KeyList:
        """Return the union with `other`, or this list if that would exceed MAX_LIST_BYTES."""
        indexes, is_member = self._find_hashes(other.hashes)
        new = other._select_keys(~is_member)._compact()
        offset, indexes = len(self.data), indexes[~is_member]
        if not len(indexes) or offset + len(new.data) > MAX_LIST_BYTES:
            return self
        return KeyList(
            np.insert(self.hashes, indexes, new.hashes),
            np.insert(self.starts, indexes, new.starts + offset),
            np.insert(self.ends, indexes, new.ends + offset),
            np.concatenate([self.data, new.data]),
        )

    def remove_keys(self, other: KeyList) -> KeyList:
        indexes, is_member = self._find_hashes(other.hashes)
        if not is_member.any():
            return self
        is_kept = np.ones(len(self.hashes), np.bool_)
        is_kept[indexes[is_member]] = False
        return self._select_keys(is_kept)._compact()

    def get_keys(self) -> list[str]:
        data, spans = (
            self.data.tobytes(),
            zip(self.starts.tolist(), self.ends.tolist(), strict=True),
        )
        return sorted(data[start:end].decode() for start, end in spans)

    def _find_hashes(self, hashes: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Return the insertion index of each of `hashes`, and whether it is a member."""
        indexes = self.hashes.searchsorted(hashes)
        return indexes, self.hashes.searchsorted(hashes, "right") > indexes

    def _select_keys(self, mask: NDArray[np.bool_]) -> KeyList:
        return KeyList(self.hashes[mask], self.starts[mask], self.ends[mask], self.data)

    def _compact(self) -> KeyList:
        """Drop the bytes that no key uses. It rewrites `starts` and `ends` in place."""
        return self._replace(data=gather_spans(self.data, self.starts, self.ends))
