"""Rejects records that have none of the configured keys, as when a producer adds an envelope."""

import json
from collections.abc import Callable, Sequence

import numpy as np

from streamlogit.serde.parsing.field_extractor import RawBatch, list_parent_paths
from streamlogit.serde.rejects import InvalidRecordError

_MAX_LISTED_KEY_COUNT = 12
_MAX_LISTED_KEY_LENGTH = 40


def reject_unrecognized_records(
    batch: RawBatch, field_names: Sequence[str], get_record: Callable[[int], object]
) -> None:
    """Add an error to `batch` for each record that has none of `field_names` as a key.

    `get_record` returns the whole record of a row. It is called only for rows with no values.
    """
    for row_index in np.flatnonzero(~batch.values.kinds.any(axis=0)).tolist():
        if row_index in batch.errors:
            continue
        record = get_record(row_index)
        if not any(_has_path(record, name) for name in field_names):
            keys = list(record) if isinstance(record, dict) else []
            batch.errors[row_index] = InvalidRecordError(
                "no_fields",
                f"has the keys {_format_keys(keys)} and none of the configured fields,"
                f" {_format_keys(field_names)}",
            )


def _has_path(record: object, path: str) -> bool:
    """Test whether `record` has the dotted `path`, even with a null value."""
    return isinstance(record, dict) and (
        path in record
        or any(
            _has_path(record.get(parent), path[len(parent) + 1 :])
            for parent in list_parent_paths(path)
        )
    )


def _format_keys(keys: Sequence[object]) -> str:
    listed = [str(key)[:_MAX_LISTED_KEY_LENGTH] for key in keys[:_MAX_LISTED_KEY_COUNT]]
    return json.dumps(listed + ["..."] * (len(keys) > len(listed)), ensure_ascii=False)
