"""Reads the `--labels` file. It is held in memory, at about 50 bytes per label."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.files import FilesConfig
from streamlogit.engine.batch import (
    NO_ACTION,
    NO_LABEL,
    EventBatch,
    create_empty_labels,
)
from streamlogit.engine.columns import concatenate_rows, take_rows
from streamlogit.errors import InputError
from streamlogit.offline.files.cleaning import (
    FieldMapping,
    get_label_type,
    read_clean_rows,
    reject_rows,
)
from streamlogit.offline.files.columns import cast_to_string, to_mask
from streamlogit.offline.files.source import FileSource, RowBatch
from streamlogit.offline.files.source_factory import open_file
from streamlogit.offline.time_range import TimeRange
from streamlogit.serde.parsing.batch_parser import get_label_parser
from streamlogit.serde.parsing.coercion_fallback import MISSING_WORDS
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.tables import parse_label_table

TIME_COLUMN_NAME = re.compile(r"time|date|(^|[ _])(at|on|ts|when)$|reported|known", re.IGNORECASE)
DELAY_QUANTILE = 0.99


class IdLookup:
    """Maps each of `ids` to the last of its `values` that is not `missing`."""

    def __init__(self, ids: NDArray[np.uint64], values: NDArray[np.int8], missing: int) -> None:
        row_indexes = np.flatnonzero(values != missing)[::-1]
        self._ids, first_indexes = np.unique(ids[row_indexes], return_index=True)
        self.row_indexes = row_indexes[first_indexes]
        self.values = values[self.row_indexes]

    def find_ids(self, ids: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indexes of the `ids` that have a value, and the indexes of their entries."""
        entry_indexes = np.minimum(self._ids.searchsorted(ids), len(self._ids) - 1)
        found = np.flatnonzero(len(self._ids) and self._ids[entry_indexes] == ids)
        return found, entry_indexes[found]

    def get_values(self, ids: NDArray[np.uint64], defaults: NDArray[np.int8]) -> NDArray[np.int8]:
        """Return the value of each of `ids`, or its entry in `defaults` if it has none."""
        found, entry_indexes = self.find_ids(ids)
        values = defaults.copy()
        values[found] = self.values[entry_indexes]
        return values


class LabelFile:
    """The labels and actions in the file at `path`. One without a time is treated as inline."""

    def __init__(self, path: Path, settings: Settings, files: FilesConfig) -> None:
        self._source, batches = read_label_rows(path, settings, files)
        self._label_name = settings.events.label
        parts = [create_empty_labels()]
        for rows in batches:
            decoded = parse_label_table(rows.batch, settings, has_standard_names=True)
            errors = {reject.index: reject.detail for reject in decoded.rejects}
            reject_rows(rows, errors, self._source)
            parts.append(decoded.labels)
        records = concatenate_rows(parts)
        records = take_rows(
            records, np.argsort(np.nan_to_num(records.times, nan=-np.inf), kind="stable")
        )
        untimed = take_rows(records, np.isnan(records.times))
        self.timed = take_rows(records, slice(untimed.row_count, None))
        if self.timed.row_count and not settings.events.time:
            raise InputError(f"{path} has label times, so the config needs events.time")
        self._inline_labels = IdLookup(untimed.ids, untimed.labels, NO_LABEL)
        self._inline_actions = IdLookup(untimed.ids, untimed.actions, NO_ACTION)
        self._final_labels = IdLookup(records.ids, records.labels, NO_LABEL)
        self._final_actions = IdLookup(records.ids, records.actions, NO_ACTION)
        self._label_times = records.times[self._final_labels.row_indexes]
        self._is_matched = np.zeros(len(self._label_times), np.bool_)
        self._delays = np.full(len(self._label_times), np.nan, np.float32)

    @property
    def has_timed_labels(self) -> bool:
        return bool((self.timed.labels != NO_LABEL).any())

    def match_events(
        self, events: EventBatch
    ) -> tuple[EventBatch, NDArray[np.int8], NDArray[np.int8]]:
        """Return `events` with their untimed labels and actions, and the final ones of each."""
        ids = events.ids.compute_hashes()[:, 0]
        found, entry_indexes = self._final_labels.find_ids(ids)
        self._is_matched[entry_indexes] = True
        self._delays[entry_indexes] = self._label_times[entry_indexes] - events.times[found]
        return (
            events._replace(
                labels=self._inline_labels.get_values(ids, events.labels),
                actions=self._inline_actions.get_values(ids, events.actions),
            ),
            self._final_labels.get_values(ids, events.labels),
            self._final_actions.get_values(ids, events.actions),
        )

    def estimate_end_time(self) -> float:
        """Return the time of the last label, ignoring outliers."""
        time_range = TimeRange()
        time_range.add_times(self.timed.times)
        return time_range.estimate_bounds()[1]

    def estimate_max_delay(self) -> float:
        """Return the seconds within which nearly all matched labels of each class arrived."""
        is_known = ~np.isnan(self._delays)
        delays, labels = self._delays[is_known], self._final_labels.values[is_known]
        quantiles = (
            np.quantile(delays[labels == label], DELAY_QUANTILE, method="higher")
            for label in np.unique(labels)
        )
        return float(max(quantiles, default=0.0))

    def get_notes(self, label_delay: float) -> list[str]:
        """Return the summary's notes on this file, for a run with `label_delay` seconds."""
        path, notes = self._source.path, self._source.get_notes()
        if (untimed_count := len(self._inline_labels.values)) and not label_delay:
            notes.append(
                f"Labels in {path} with no time: {untimed_count:,}. Each was learned right"
                " after its event, which inflates the metrics; --label-delay delays them."
            )
        if not len(self._final_labels.values):
            notes.append(f'{path} has no labels in a column "{self._label_name}".')
        if unmatched_count := np.count_nonzero(~self._is_matched):
            notes.append(f"Ids in {path} that match no event: {unmatched_count:,}.")
        return notes


def read_label_rows(
    path: Path, settings: Settings, files: FilesConfig
) -> tuple[FileSource, Iterator[RowBatch]]:
    """Open `path`, and return it with the rows that have a label or an action.

    The columns are id and, where the file has them, label, action and time.
    """
    names = get_label_parser(settings).candidate_names
    source = open_file(path, files, (*names[Role.ID], *names[Role.LABEL], *names[Role.TIME]))
    id_column = _find_column(source, names[Role.ID]) or source.require_column(names[Role.ID][0])
    fields = {"id": FieldMapping(id_column, "key")}
    if action_column := _find_column(source, names[Role.ACTION]):
        fields["action"] = FieldMapping(action_column, "string")
    if label_column := _find_column(source, names[Role.LABEL]):
        fields["label"] = FieldMapping(label_column, get_label_type(settings))
    elif not action_column:
        raise InputError(source.format_missing_column(names[Role.LABEL][0]))
    feedback_names = fields.keys() - {"id"}
    if time_column := _find_column(source, names[Role.TIME]) or _infer_time_column(source, fields):
        fields["time"] = FieldMapping(time_column, "time")
    return source, (
        rows.filter(np.any([_is_present(rows.batch[name]) for name in feedback_names], axis=0))
        for rows in read_clean_rows(source, fields)
    )


def _is_present(column: pa.Array) -> NDArray[np.bool_]:
    words = pc.utf8_lower(cast_to_string(column)).fill_null("")
    return ~to_mask(pc.is_in(words, pa.array(["", *MISSING_WORDS])))


def _find_column(source: FileSource, names: Sequence[str]) -> str | None:
    return next(filter(None, map(source.find_column, names)), None)


def _infer_time_column(source: FileSource, fields: dict[str, FieldMapping]) -> str | None:
    unused = set(source.column_names) - {field.column for field in fields.values()}
    candidates = sorted(filter(TIME_COLUMN_NAME.search, unused))
    if len(candidates) > 1:
        raise InputError(
            f"{source.path}: each of {', '.join(candidates)} may be the time at which the label"
            ' became known; rename that column to "time"'
        )
    return candidates[0] if candidates else None
