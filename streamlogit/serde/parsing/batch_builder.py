"""Allocates the arrays of an `EventBatch`, and fills them with the coercion kernel."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import NO_ACTION, NO_LABEL, BinaryArray, EventBatch
from streamlogit.errors import InputError
from streamlogit.serde.parsing.coercion import MAX_ENTITY_BYTES, coerce_events
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.scalars import MAX_INTEGER_BYTES
from streamlogit.serde.parsing.values import Bytes, FieldValues
from streamlogit.serde.text import normalize_texts


class EventBatchBuilder:
    """Has capacity for `row_count` events whose values total up to `data_size` bytes.

    `column_counts` is the number of fields in each role. `events` holds views of the builder's
    buffers, which the next `fill_columns` overwrites.
    """

    def __init__(self, column_counts: Counter[Role], row_count: int, data_size: int) -> None:
        category_count, text_count = column_counts[Role.CATEGORY], column_counts[Role.TEXT]
        id_data = np.empty(data_size + row_count * MAX_INTEGER_BYTES + MAX_ENTITY_BYTES, np.uint8)
        category_data = _allocate_text_buffer(data_size, row_count * category_count)
        text_data = _allocate_text_buffer(data_size, row_count * text_count)
        id_spans = np.empty((2, row_count, 1), np.int32)
        category_spans = np.empty((2, row_count, category_count), np.int32)
        text_spans = np.empty((2, row_count, text_count), np.int32)
        self.numeric_ids = np.empty(row_count, np.bool_)
        self.parsed_mask = np.empty((column_counts.total(), row_count), np.bool_)
        self.events = events = EventBatch(
            ids=BinaryArray(id_data, id_spans[0], id_spans[1]),
            times=np.full(row_count, np.nan),
            amounts=np.full(row_count, np.nan),
            labels=np.full(row_count, NO_LABEL, np.int8),
            numbers=np.empty((row_count, column_counts[Role.NUMBER])),
            categories=BinaryArray(category_data, category_spans[0], category_spans[1]),
            entities=np.empty((row_count, column_counts[Role.ENTITY]), np.uint64),
            texts=BinaryArray(text_data, text_spans[0], text_spans[1]),
            actions=np.full(row_count, NO_ACTION, np.int8),
            arrival_times=np.full(row_count, np.nan),
            rule_operands=np.empty((row_count, 0), np.int64),
        )
        # The output arguments of `coerce_events`, and its last return value.
        self.kernel_outputs: tuple[Any, ...] = (
            *(id_data, id_spans, self.numeric_ids),
            *(events.labels, events.actions, events.times, events.amounts, events.numbers),
            *(category_data, category_spans, events.entities, text_data, text_spans),
            self.parsed_mask,
        )
        self.kernel_result = (0, 0, 0, 0)

    @property
    def unparsed_count(self) -> int:
        return self.kernel_result[0]

    def fill_columns(
        self,
        data: Bytes,
        values: FieldValues,
        bindings: NDArray[np.intp],
        vocabulary: NDArray[np.int64],
    ) -> None:
        kinds, payloads, sizes = values
        self.kernel_result = coerce_events(
            data, kinds, payloads, sizes, bindings, vocabulary, *self.kernel_outputs
        )

    def build_events(self) -> EventBatch:
        """Return the events with their text normalized and their buffers trimmed."""
        _, id_size, category_size, text_size = self.kernel_result
        if max(self.kernel_result) >= 2**31:
            raise InputError("more than 2 GiB of text in one batch: pass fewer rows at a time")
        events = self.events
        texts = events.texts
        return events._replace(
            ids=_trim_data(events.ids, id_size),
            categories=_trim_data(events.categories, category_size),
            texts=normalize_texts(_trim_data(texts, text_size)) if len(texts.data) else texts,
        )


def _allocate_text_buffer(data_size: int, value_count: int) -> Bytes:
    return np.empty(data_size + value_count * MAX_INTEGER_BYTES if value_count else 0, np.uint8)


def _trim_data(array: BinaryArray, size: int) -> BinaryArray:
    return BinaryArray(array.data[:size], array.starts, array.ends)
