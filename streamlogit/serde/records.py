"""Decodes events and labels from the values of Kafka records."""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.codecs import create_codec
from streamlogit.serde.codecs.protocol import get_value_bytes
from streamlogit.serde.codecs.schema_registry import SCHEMA_HEADER, RegistryUnavailableError
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.mail import parts as mail
from streamlogit.serde.parsing.batch_parser import (
    DecodedEvents,
    DecodedLabels,
    EventParser,
    LabelParser,
)
from streamlogit.serde.parsing.key_check import reject_unrecognized_records
from streamlogit.serde.parsing.packing import pack_records
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.rejects import (
    MAX_RECORD_BYTES,
    REJECTION_CAUSES,
    InvalidRecordError,
    RejectedRecord,
    RowErrors,
)
from streamlogit.serde.text import normalize_text

__all__ = [
    "REJECTION_CAUSES",
    "SCHEMA_HEADER",
    "DecodedEvents",
    "DecodedLabels",
    "RecordDecoder",
    "RegistryUnavailableError",
    "RejectedRecord",
]

_TOO_LARGE_ERROR = InvalidRecordError("too_large", f"larger than {MAX_RECORD_BYTES >> 20} MiB")


class RecordDecoder:
    """Decodes batches in `kafka.format`. Invalid records are returned as rejects.

    The only exception is `RegistryUnavailableError`, and only if `may_block` is true.
    """

    def __init__(self, config: Config) -> None:
        self._codec = create_codec(config)
        self.reads_keys, self.may_block = self._codec.reads_keys, self._codec.may_block
        self.reads_schema_header = self._codec.reads_schema_header
        self._event_parser = EventParser(config.settings)
        self._label_parser = LabelParser(config.settings)

    def warm_up(self) -> None:
        """Compile or load the kernels."""
        parser = self._event_parser
        parser.parse_batch(parser.extractor.extract_batch(pack_records([{}])))
        self.decode_labels(build_framed_array([b""]))
        if parser.binding_table.column_counts[Role.TEXT]:
            normalize_text("text")
        if parser.email_field:
            mail.warm_up()

    def decode_events(
        self,
        values: BinaryArray,
        keys: list[bytes | None],
        timestamps: NDArray[np.float64],
        schema_headers: Mapping[int, bytes] = frozendict(),
    ) -> DecodedEvents:
        """Decode the framed `values`, none of which is null.

        `keys` may be empty unless `reads_keys`. `timestamps` are Kafka's, in seconds.
        If `reads_schema_header`, `schema_headers` has the `SCHEMA_HEADER` of each row with one.
        """
        extractor = self._event_parser.extractor
        values, errors = _prepare_values(values, schema_headers)
        records = self._codec.decode_events(values, keys, extractor.names)
        records.errors.update(errors)
        batch = extractor.extract_batch(records)
        get_record = functools.partial(self._decode_all_fields, values)
        reject_unrecognized_records(batch, self._event_parser.source_names, get_record)
        decoded = self._event_parser.parse_batch(batch)
        if len(decoded.indexes) < len(timestamps):
            timestamps = timestamps[decoded.indexes]
        decoded.events.arrival_times[:] = timestamps
        return decoded

    def decode_labels(
        self, values: BinaryArray, schema_headers: Mapping[int, bytes] = frozendict()
    ) -> DecodedLabels:
        """Decode the framed `values`, none of which is null. See `decode_events`."""
        extractor = self._label_parser.extractor
        values, errors = _prepare_values(values, schema_headers)
        records = self._codec.decode_labels(values, extractor.names)
        records.errors.update(errors)
        return self._label_parser.parse_batch(extractor.extract_batch(records))

    def _decode_all_fields(self, values: BinaryArray, row_index: int) -> object:
        """Decode row `row_index` of `values`. Return None if any of its fields is invalid."""
        (value,) = get_value_bytes(values, range(row_index, row_index + 1))
        try:
            return self._codec.decode_record(value)
        except InvalidRecordError, ValueError, TypeError, RecursionError:
            return None


def _prepare_values(
    values: BinaryArray, schema_headers: Mapping[int, bytes]
) -> tuple[BinaryArray, RowErrors]:
    """Prefix `values` with their `schema_headers`, and empty and reject the oversized ones."""
    errors: RowErrors = {}
    if len(values.data) <= MAX_RECORD_BYTES and not schema_headers:
        return values, errors
    strings = get_value_bytes(values, range(len(values.starts)))
    for row_index, header in schema_headers.items():
        strings[row_index] = header + strings[row_index]
    for row_index, string in enumerate(strings):
        if len(string) > MAX_RECORD_BYTES:
            strings[row_index], errors[row_index] = b"", _TOO_LARGE_ERROR
    return build_framed_array(strings), errors
