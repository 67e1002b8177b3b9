"""JSON objects. msgspec parses them, with `decode_lenient_json` as the fallback.

A Schema Registry prefix is skipped, since JSON is read without its schema.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.jit.decorators import kernel
from streamlogit.jit.memory import copy_bytes, prefetch_range
from streamlogit.serde.codecs.protocol import Codec, Record, decode_in_chunks
from streamlogit.serde.codecs.schema_registry import GUID_PREFIX_SIZE, ID_PREFIX_SIZE, PREFIX_SIZES
from streamlogit.serde.lenient_json import decode_lenient_json
from streamlogit.serde.parsing.field_extractor import list_parent_paths
from streamlogit.serde.parsing.msgpack_scanner import read_item
from streamlogit.serde.parsing.packing import PackedRecords
from streamlogit.serde.parsing.values import Bytes
from streamlogit.serde.rejects import InvalidRecordError

# msgspec searches a Struct's fields linearly. With more fields than this, that is slower than
# building a dict whenever the keys come in a different order.
_MAX_STRUCT_FIELD_COUNT = 48
_OPENING_BRACE, _CLOSING_BRACE, _NEWLINE = b"{}\n"
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonCodec(Codec):
    def __init__(self, config: Config) -> None:
        self._has_email = bool(config.features.email)
        self._get_decoder = functools.cache(_ProjectingDecoder)

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords:
        return self.decode_labels(values, field_names)

    def decode_labels(self, values: BinaryArray, field_names: tuple[str, ...]) -> PackedRecords:
        decoder = self._get_decoder(field_names)
        return decode_in_chunks(values, decoder.decode_value, decoder.decode_chunk)

    def decode_record(self, value: bytes) -> object:
        return _decode_with_fallback(_strip_schema_prefix(value))

    def encode_event(self, event: Record) -> bytes:
        if self._has_email:
            return json.dumps(event, default=_convert_to_string).encode()
        return msgspec.json.encode(event)

    def encode_label(self, label: Record) -> bytes:
        return msgspec.json.encode(label)


def _convert_to_string(value: object) -> str:
    """Convert `value` for `json.dumps`. Surrogate escapes preserve mail that is not UTF-8."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


class _ProjectingDecoder:
    """Decodes the top-level keys that may contain `field_names`, and skips all others."""

    def __init__(self, field_names: tuple[str, ...]) -> None:
        paths = (path for name in field_names for path in (*list_parent_paths(name), name))
        self._keys = list(dict.fromkeys(paths))
        self._decoder = _create_decoder(self._keys)
        self._has_key_order = False

    def decode_value(self, value: bytes) -> object:
        value = _strip_schema_prefix(value)
        try:
            return self._decoder.decode(value)
        except ValueError, RecursionError:
            return _decode_with_fallback(value)

    def decode_chunk(self, values: BinaryArray, rows: range) -> list[object] | None:
        """Decode `rows` of the framed `values` in one call. Return None unless all are valid.

        In valid JSON, a line break between "}" and "{" can only separate two complete values. So
        every line gives at least one value, and if the count is right then each gives exactly one.
        """
        frame_offsets = values.starts[rows.start : rows.stop, 0]
        lines = np.empty(values.ends[rows.stop - 1, 0] - frame_offsets[0], np.uint8)
        size = _write_lines(values.data, frame_offsets, lines)
        try:
            records: list[object] = self._decoder.decode_lines(lines.data[:size])
        except ValueError, RecursionError:
            return None
        if len(records) != len(rows):
            return None
        if not self._has_key_order:
            self._match_key_order(lines[:size].tobytes().partition(b"\n")[0])
        return records

    def _match_key_order(self, sample: bytes) -> None:
        """Order the decoder's fields like the keys of `sample`, so that no lookup must search."""
        self._has_key_order = True
        try:
            sample_keys = [key for key in _decode_keys(sample) if key in self._keys]
        except ValueError, RecursionError:
            return
        self._decoder = _create_decoder(list(dict.fromkeys([*sample_keys, *self._keys])))


def _create_decoder(keys: list[str]) -> msgspec.json.Decoder[Any]:
    needs_escaping = any(not key.isprintable() or '"' in key or "\\" in key for key in keys)
    if len(keys) > _MAX_STRUCT_FIELD_COUNT or needs_escaping:
        return msgspec.json.Decoder(dict)
    rename = {f"field{index}": key for index, key in enumerate(keys)}
    fields = [(field, Any, None) for field in rename]
    struct = msgspec.defstruct("Record", fields, rename=rename, gc=False, omit_defaults=True)
    return msgspec.json.Decoder(struct)


def _strip_schema_prefix(value: bytes) -> bytes:
    return value[PREFIX_SIZES.get(value[:1], 0) :]


def _decode_with_fallback(value: bytes) -> object:
    """Decode `value` leniently. Return None if it is not an object."""
    try:
        record = decode_lenient_json(value)
    except RecursionError:
        raise InvalidRecordError.from_depth_limit() from None
    except ValueError as error:
        raise InvalidRecordError("malformed", f"not valid JSON: {error}") from None
    return record if isinstance(record, dict) else None


@kernel
def _write_lines(data: Bytes, frame_offsets: NDArray[np.int32], lines: Bytes) -> int:
    """Copy the frames at `frame_offsets` of `data` to `lines`, each followed by a line break.

    Returns the total size, or 0 if any value is not enclosed in braces.
    """
    offset = 0
    for frame_offset in frame_offsets:
        _, start, _, end = read_item(data, np.int64(frame_offset), len(data))  # type: ignore[arg-type]
        prefetch_range(data, start + 2048, min(end, start + 1024) + 2048)
        if end > start and data[start] <= 1:
            start += GUID_PREFIX_SIZE if data[start] else ID_PREFIX_SIZE
        end -= end > start and data[end - 1] == _NEWLINE
        if end - start < 2 or data[start] != _OPENING_BRACE or data[end - 1] != _CLOSING_BRACE:
            return 0
        offset = copy_bytes(lines, offset, data, start, end) + 1
        lines[offset - 1] = _NEWLINE
    return offset
