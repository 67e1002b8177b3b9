"""Parses events and labels from dicts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamlogit.config import Settings
from streamlogit.jit.decorators import kernel
from streamlogit.jit.struct_pointer import StructPointer, compile_unchecked
from streamlogit.serde.parsing.batch_builder import EventBatchBuilder
from streamlogit.serde.parsing.batch_parser import (
    DecodedEvents,
    DecodedLabels,
    get_event_parser,
    get_label_parser,
)
from streamlogit.serde.parsing.coercion import coerce_events
from streamlogit.serde.parsing.field_extractor import extract_fields
from streamlogit.serde.parsing.key_check import reject_unrecognized_records
from streamlogit.serde.parsing.packing import encode_msgpack, pack_records
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.values import Bytes

type Row = Mapping[str, Any]

_REUSABLE_BUFFER_BYTES = 1 << 16


def parse_event_dicts(
    rows: Sequence[Row], settings: Settings, *, requires_known_key: bool = False
) -> DecodedEvents:
    """Parse `rows`. With `requires_known_key`, reject those that have no configured key."""
    parser = get_event_parser(settings)
    batch = parser.extractor.extract_batch(pack_records(list(rows)))
    if requires_known_key:
        reject_unrecognized_records(batch, parser.source_names, rows.__getitem__)
    return parser.parse_batch(batch)


def parse_label_dicts(rows: Sequence[Row], settings: Settings) -> DecodedLabels:
    parser = get_label_parser(settings)
    return parser.parse_batch(parser.extractor.extract_batch(pack_records(list(rows))))


class _ParserBuffers(NamedTuple):
    data: Bytes
    extraction_arguments: tuple[Any, ...]
    coercion_arguments: tuple[Any, ...]


@kernel
def _parse_in_place(buffers: _ParserBuffers) -> tuple[int, int, int, int]:
    """Run both kernels on `buffers` in one call: passing their arrays costs more than they do."""
    if extract_fields(buffers.data, *buffers.extraction_arguments):
        return 1, 0, 0, 0
    return coerce_events(buffers.data, *buffers.coercion_arguments)


class SingleEventParser:
    """Parses one dict per call, several times faster than `parse_event_dicts`.

    An event on the fast path is written to the arrays of `reused`, which the next `read`
    overwrites.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        parser = get_event_parser(settings)
        extractor, table = parser.extractor, parser.binding_table
        # Mail never takes the fast path, but `reused` must have a column for each of its parts.
        column_counts = table.column_counts.copy()
        column_counts[Role.TEXT] = len(settings.features.text_columns)
        self._builder = builder = EventBatchBuilder(column_counts, 1, _REUSABLE_BUFFER_BYTES)
        events = builder.events._replace(
            rule_operands=np.zeros((1, parser.rule_operand_count), np.int64)
        )
        self.reused = DecodedEvents(events, np.zeros(1, np.int32), builder.numeric_ids, [])
        self._has_text = bool(settings.features.text)
        self._has_fast_path = not (
            parser.email_field or parser.deriver or parser.rule_operand_count
        )
        data, values = np.zeros(_REUSABLE_BUFFER_BYTES, np.uint8), extractor.create_values(1)
        self._data = data.data
        buffers = _ParserBuffers(
            data,
            (extractor.path_table, extractor.create_stack(), *values, np.empty(1, np.uint8)),
            (*values, table.array, parser.vocabulary.table, *builder.kernel_outputs),
        )
        self._buffers = StructPointer(buffers)
        self._parse_in_place = compile_unchecked(_parse_in_place, self._buffers)

    def read(self, row: Row) -> DecodedEvents:
        """Parse the event `row`."""
        if self._has_fast_path:
            try:
                data = encode_msgpack((row,))
                self._data[: len(data)] = data
            except OverflowError, ValueError, RecursionError:  # not serializable, or too large
                return parse_event_dicts([row], self._settings)
            self._builder.kernel_result = result = self._parse_in_place(self._buffers)
            if not result[0]:
                if self._has_text:
                    return self.reused._replace(events=self._builder.build_events())
                return self.reused
        return parse_event_dicts([row], self._settings)
