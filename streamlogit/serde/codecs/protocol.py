"""The interface of a wire format, and the helpers that its implementations share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, cast

import numpy as np

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.decision_serializer import JSON_DECISIONS, DecisionFormat
from streamlogit.serde.framing import (
    OBJECT_CHUNK_SIZE,
    add_array_header,
    decode_frames,
    strip_array_header,
)
from streamlogit.serde.parsing.packing import PackedRecords, pack_records
from streamlogit.serde.rejects import InvalidRecordError, RowErrors

type Record = Mapping[str, Any]


class Codec(Protocol):
    """Decodes and encodes the values of Kafka records in one wire format.

    Decoding converts framed `values`, none of them null, to `PackedRecords`. A codec may leave out
    the fields that are not in `field_names`. It reports an invalid record in the result's errors.
    """

    decision_format: ClassVar[DecisionFormat] = JSON_DECISIONS
    reads_keys: ClassVar[bool] = False  # `decode_events` needs the Kafka keys
    reads_schema_header: ClassVar[bool] = False  # a header may replace the schema id prefix
    may_block: ClassVar[bool] = False  # decoding may wait for the Schema Registry
    has_inline_labels: ClassVar[bool] = True  # an encoded event can contain its label

    def __init__(self, config: Config) -> None: ...

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords: ...

    def decode_labels(self, values: BinaryArray, field_names: tuple[str, ...]) -> PackedRecords: ...

    def decode_record(self, value: bytes) -> object:
        """Decode all the fields of one valid `value`, for an error message."""
        ...

    def encode_event(self, event: Record) -> bytes: ...

    def encode_label(self, label: Record) -> bytes: ...


def get_value_bytes(values: BinaryArray, rows: range) -> list[bytes]:
    """Return `rows` of the framed `values`, none of which is null."""
    return cast(list[bytes], decode_frames(values, np.arange(rows.start, rows.stop)))


def decode_in_chunks(
    values: BinaryArray,
    decode_value: Callable[[bytes], object],
    decode_chunk: Callable[[BinaryArray, range], list[object] | None] | None = None,
) -> PackedRecords:
    """Decode the framed `values` to objects and pack them, a cache-sized chunk at a time.

    `decode_value` decodes one value or raises `InvalidRecordError`. `decode_chunk` is an optional
    fast path for a range of rows, which returns None to fall back to `decode_value`.
    """
    row_count, chunks = len(values.starts), []
    errors: RowErrors = {}
    for start in range(0, row_count, OBJECT_CHUNK_SIZE):
        rows = range(start, min(start + OBJECT_CHUNK_SIZE, row_count))
        records = decode_chunk(values, rows) if decode_chunk else None
        if records is None:
            records = _decode_values(decode_value, get_value_bytes(values, rows), start, errors)
        packed = pack_records(records)
        chunks.append(strip_array_header(packed.data, packed.row_count))
        for index, error in packed.errors.items():
            errors[start + index] = error
    return PackedRecords(add_array_header(chunks, row_count), row_count, errors)


def _decode_values(
    decode_value: Callable[[bytes], object], values: list[bytes], start_row: int, errors: RowErrors
) -> list[object]:
    """Decode `values`, the rows from `start_row`. An invalid one is None and goes in `errors`."""
    records: list[object] = []
    # After an exception the list keeps its items, and the iterator resumes at the next value.
    remaining = map(decode_value, values)
    while len(records) < len(values):
        try:
            records.extend(remaining)
        except InvalidRecordError as error:
            errors[start_row + len(records)] = error.copy_without_traceback()
            records.append(None)
    return records
