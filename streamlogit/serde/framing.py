"""Stores byte strings as consecutive msgpack items, called frames, in one buffer.

Keys, values and decisions are queued in this form. As Python objects they would be scattered over
the heap, and each access would miss the cache. One msgspec call converts a chunk of frames to
objects just before they are needed.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.columns import gather_spans
from streamlogit.jit.decorators import kernel
from streamlogit.jit.memory import prefetch_range
from streamlogit.serde.parsing.msgpack_scanner import read_item
from streamlogit.serde.parsing.values import Bytes

OBJECT_CHUNK_SIZE = 512
_ARRAY_32_TAG = b"\xdd"

_encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_byte_strings = msgspec.msgpack.Decoder(list[bytes | None]).decode


def strip_array_header(array: bytes, item_count: int) -> memoryview:
    """Return the items of the msgpack `array`, which has `item_count` of them."""
    return memoryview(array)[1 if item_count < 16 else 3 if item_count < 1 << 16 else 5 :]


def add_array_header(chunks: Sequence[bytes | memoryview], item_count: int) -> bytes:
    """Join `chunks`, which hold `item_count` msgpack items in total, into a msgpack array."""
    return b"".join([_ARRAY_32_TAG, item_count.to_bytes(4), *chunks])


def encode_frames(strings: Sequence[bytes | None]) -> memoryview:
    return strip_array_header(_encode_msgpack(strings), len(strings))


def index_frames(chunks: Sequence[memoryview], frame_count: int) -> BinaryArray:
    """Join `chunks` from `encode_frames` into an array of one column and `frame_count` rows."""
    data = np.frombuffer(bytearray().join(chunks), np.uint8)
    offsets = np.empty(frame_count + 1, np.int32)
    _find_frame_offsets(data, offsets)
    return BinaryArray(data, offsets[:-1, None], offsets[1:, None])


def build_framed_array(strings: Sequence[bytes | None]) -> BinaryArray:
    return index_frames([encode_frames(strings)], len(strings))


def decode_frames(
    frames: BinaryArray, row_indexes: Sequence[int] | NDArray[np.intp]
) -> list[bytes | None]:
    """Return the byte strings at `row_indexes` of `frames`."""
    starts, ends = frames.starts.take(row_indexes), frames.ends.take(row_indexes)
    header = add_array_header([], len(row_indexes))
    return _decode_byte_strings(gather_spans(frames.data, starts, ends, header).data)


def find_nulls(frames: BinaryArray) -> NDArray[np.bool_]:
    """Return a mask of the rows of `frames` that hold None, the only frame of one byte."""
    return np.asarray((frames.ends - frames.starts)[:, 0] == 1)


def warm_up() -> None:
    """Compile or load the kernels."""
    decode_frames(build_framed_array([None]), [0])


@kernel
def _find_frame_offsets(data: Bytes, offsets: NDArray[np.int32]) -> None:
    offset = 0
    for index in range(len(offsets)):
        offsets[index] = offset
        prefetch_range(data, offset + 2048, offset + 2304)
        offset = read_item(data, offset, len(data))[3]
