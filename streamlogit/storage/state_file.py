"""An engine's state as a stream of bytes: the format of model files and snapshots.

After the magic and the version come frames: a length, a CRC-32 and a zstd-compressed body. The
first is a JSON header, with the settings and each array's dtype and shape. Each array's bytes
follow, then the rows of waiting events if the stream carries them, and an empty frame ends it.
"""

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from streamlogit.config import Settings
from streamlogit.engine.results import STATE_VERSION, EngineSnapshot
from streamlogit.errors import StreamlogitError

MAGIC = b"streamlogit state\n"
# Small, since the thread that saves a snapshot holds the GIL while it copies a frame.
FRAME_BYTES = 1 << 19
MAX_BODY_BYTES = 1 << 23
VERSION_FORMAT = struct.Struct("<I")
FRAME_HEADER = struct.Struct("<II")


class CorruptStateError(StreamlogitError):
    """Stored state is truncated, corrupt, or not in a known format."""


class _Header(msgspec.Struct):
    settings: Settings = msgspec.field(name="settings")
    arrays: dict[str, tuple[Any, tuple[int, ...]]] = msgspec.field(name="arrays")
    waiting: tuple[int, int] = msgspec.field(name="waiting")


def encode_state(snapshot: EngineSnapshot, waiting: Iterable[memoryview] = ()) -> Iterator[bytes]:
    arrays = {name: (dtype_to_descr(a.dtype), a.shape) for name, a in snapshot.arrays.items()}
    header = _Header(snapshot.settings, arrays, (snapshot.waiting.start, snapshot.waiting.stop))
    contents = (array.reshape(-1).view(np.uint8).data for array in snapshot.arrays.values())
    yield MAGIC + VERSION_FORMAT.pack(snapshot.version)
    yield _encode_frame(msgspec.json.encode(header))
    for chunk in itertools.chain(contents, waiting):
        for start in range(0, len(chunk), FRAME_BYTES):
            yield _encode_frame(chunk[start : start + FRAME_BYTES])
    yield FRAME_HEADER.pack(0, 0)


def read_state(stream: BinaryIO) -> tuple[EngineSnapshot, Iterator[bytes]]:
    """Return the snapshot in `stream`, and a lazy iterator over the bytes of its stored rows."""
    if stream.read(len(MAGIC)) != MAGIC:
        raise CorruptStateError("it is not a streamlogit model or snapshot")
    (version,) = VERSION_FORMAT.unpack(_read_exactly(stream, VERSION_FORMAT.size))
    if not 1 <= version <= STATE_VERSION:
        raise CorruptStateError(f"it has format version {version}; upgrade streamlogit to open it")
    frames = _read_frames(stream)
    try:
        header = msgspec.json.decode(next(frames), type=_Header)
        arrays = {}
        for name, (descr, shape) in header.arrays.items():
            arrays[name] = np.empty(shape, descr_to_dtype(descr))
            unfilled = arrays[name].reshape(-1).view(np.uint8)
            while len(unfilled):
                frame = np.frombuffer(next(frames), np.uint8)
                unfilled[: len(frame)], unfilled = frame, unfilled[len(frame) :]
    except (StopIteration, ValueError, TypeError) as error:
        raise CorruptStateError("its contents do not match its header") from error
    return EngineSnapshot(header.settings, arrays, range(*header.waiting), version), frames


def _encode_frame(data: bytes | memoryview) -> bytes:
    body = zstd.compress(data, level=1)
    return FRAME_HEADER.pack(len(body), zlib.crc32(body)) + body


def _read_frames(stream: BinaryIO) -> Iterator[bytes]:
    while True:
        size, checksum = FRAME_HEADER.unpack(_read_exactly(stream, FRAME_HEADER.size))
        body = _read_exactly(stream, min(size, MAX_BODY_BYTES))
        if zlib.crc32(body) != checksum:
            raise CorruptStateError("it is damaged: a checksum does not match")
        if not body:
            return
        yield zstd.decompress(body)


def _read_exactly(stream: BinaryIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise CorruptStateError("it is cut short")
    return data
