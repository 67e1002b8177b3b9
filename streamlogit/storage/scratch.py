"""A disk-backed store for the rows of stored events."""

import mmap
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

GROWTH_BYTES = 16 << 20


class ScratchFile:
    """An anonymous memory-mapped file, which is deleted when its process exits."""

    def __init__(self, directory: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._map: mmap.mmap | None = None
        weakref.finalize(self, self._file.close)

    def grow(self, size: int) -> NDArray[np.uint8]:
        old_size = len(self._map) if self._map else 0
        size = max(size, old_size + GROWTH_BYTES)
        # Allocate the blocks now: a full disk is then an error here, not a signal on a later write.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), old_size, size - old_size)
        else:
            self._file.seek(old_size)
            self._file.write(bytes(size - old_size))
            self._file.flush()
        self._map = mmap.mmap(self._file.fileno(), size)
        return np.frombuffer(self._map, np.uint8)

    def release(self) -> None:
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)
