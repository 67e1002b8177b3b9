"""Atomic file replacement."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from streamlogit.errors import InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def open_atomically(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a stream that replaces `path` on success. A `private` file has mode 0600."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666)
    try:
        # The descriptor outlives the stream, since some writers close what they are given.
        with open(descriptor, "wb", closefd=False) as stream:
            yield stream
        os.fsync(descriptor)
        partial.replace(path)
    finally:
        os.close(descriptor)
        partial.unlink(missing_ok=True)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
