"""Converts a file to engine batches in time order, with late labels between the events.

Most files need no reordering, so the first pass reads the rows as they are. If they prove to be out
of time order, or sorted by label, processing restarts on a sorted or shuffled copy.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from streamlogit.config import Settings, format_duration
from streamlogit.config.files import DEFAULT_FILES_CONFIG, FilesConfig
from streamlogit.config.model import LabelsConfig
from streamlogit.engine.batch import BLOCK, NO_LABEL, EventBatch, LabelBatch
from streamlogit.engine.columns import take_rows
from streamlogit.errors import InputError
from streamlogit.offline.files.cleaning import reject_rows
from streamlogit.offline.files.columns import cast_to_string
from streamlogit.offline.files.disk_sort import DiskSort
from streamlogit.offline.files.label_file import LabelFile
from streamlogit.offline.files.reader import FileReader, Mailboxes
from streamlogit.offline.files.source import RowBatch
from streamlogit.offline.formatting import format_time
from streamlogit.offline.prefetch import mark_last_item, prefetch_items
from streamlogit.offline.progress import open_progress_bar
from streamlogit.offline.row_order import LabelOrderDetector
from streamlogit.offline.time_range import TimeRange
from streamlogit.serde.tables import build_id_column, parse_event_table

UNLIMITED_WAIT = "36500d"
OUTLIER_MARGIN_SECONDS = 7 * 86400  # a time this far past the end of the file is an outlier
SHUFFLE_SEED = 0


class StreamBatch(NamedTuple):
    labels: LabelBatch | None  # to apply before the events
    events: EventBatch
    truth: NDArray[np.int8]  # each event's final label, or NO_LABEL
    assumed: NDArray[np.bool_]  # the truth is negative only because no label arrived
    blocked: NDArray[np.bool_]  # the event's final action is "block"
    ids: pa.Array  # in the file's type
    positions: NDArray[np.int64]  # in the file


class _ParsedRows(NamedTuple):
    rows: RowBatch
    events: EventBatch
    sort_times: NDArray[np.float64]  # a missing or outlying time is that of the previous row


class _RestartError(Exception):
    pass


class EventStream:
    """The events of `source`, with inline labels or those of the file `labels`.

    Inline labels arrive `label_delay` seconds after their event; None means that the user gave no
    delay. `keep_order` disables reordering. Without `learning`, labels are optional and the rows
    keep their order.
    """

    def __init__(
        self,
        source: Path | Mailboxes,
        settings: Settings,
        files: FilesConfig = DEFAULT_FILES_CONFIG,
        *,
        labels: Path | None = None,
        label_delay: float | None = None,
        keep_order: bool = False,
        learning: bool = True,
    ) -> None:
        self.label_delay = label_delay or 0.0
        self.settings = _extend_label_wait(settings, self.label_delay, labels is not None)
        self._reader = reader = FileReader(
            source, settings, files, needs_label=learning and not labels
        )
        if labels and not reader.has_field(settings.events.id):
            cause = reader.source.format_missing_column(settings.events.id)
            raise InputError(f"--labels needs ids, but {cause}")
        self._labels = LabelFile(labels, settings, files) if labels else None
        self._is_labelled = bool(labels) or reader.has_field(settings.events.label)
        self._has_late_labels = bool(
            label_delay or (self._labels and self._labels.has_timed_labels)
        )
        self._learning, self._keep_order = learning, keep_order or not learning
        self._assumes_negative = bool(
            learning and self.settings.labels and self.settings.labels.unlabelled == "negative"
        )
        # Profiles benefit from an immediate label far more than weights do.
        self._has_immediate_profile_labels = (
            bool(learning and self._is_labelled and settings.features.entities)
            and not self._has_late_labels
        )
        self.needs_label_delay = bool(
            self._has_immediate_profile_labels and settings.events.time and label_delay is None
        )
        self._is_out_of_order = self._is_sorted_by_label = False
        self._max_valid_time, self._outlier_count = math.inf, 0
        self._time_range = TimeRange()
        self._id_type: pa.DataType | None = None
        self._filtered_count = 0
        self._progress = 0.0

    def run[Result](self, consume: Callable[[Iterator[StreamBatch]], Result]) -> Result:
        """Return `consume(batches)`. A restart aborts `consume` and calls it again."""
        while True:
            batches = self._generate_batches()
            with contextlib.suppress(_RestartError), contextlib.closing(batches):
                return consume(batches)

    @property
    def reordered(self) -> bool:
        return self._is_out_of_order or (self._is_sorted_by_label and not self._keep_order)

    @property
    def notes(self) -> list[str]:
        source, notes = self._reader.source, self._reader.source.get_notes()
        events = self.settings.events
        if self._learning and not self._is_labelled:
            effect = (
                "Every event was assumed negative"
                if self._assumes_negative
                else "Nothing was learned"
            )
            notes.append(f"{effect}: {source.format_missing_column(events.label)}.")
        if self._filtered_count:
            notes.append(f"Rows that events.filter skipped: {self._filtered_count:,}.")
        if self._is_out_of_order:
            notes.append(
                f"{source.path} is not in time order, so its rows were sorted by"
                f' "{events.time}": no label reached an earlier event.'
            )
        if self._outlier_count:
            notes.append(
                f"Rows dated after {format_time(self._max_valid_time)} UTC, far past the rest:"
                f" {self._outlier_count:,}. They kept their position in the file."
            )
        if self._is_sorted_by_label:
            scope = " with equal times" if events.time else ""
            effect = (
                "With --keep-order, that leaks the label and inflates every metric."
                if self._keep_order
                else "They were shuffled with a fixed seed, because that order leaks the label."
            )
            notes.append(f"The rows of {source.path}{scope} are sorted by label. {effect}")
        if self._has_immediate_profile_labels:
            notes.append(
                "Each label was assumed to be known right after its event, and entity profiles used"
                " it at once. If labels will arrive later, the metrics are too high: set"
                f" {'' if events.time else 'events.time and '}--label-delay."
            )
        return notes + (self._labels.get_notes(self.label_delay) if self._labels else [])

    def compute_maturity_cutoff(self) -> float:
        """Return the latest event time whose label was due when the files end, after a full pass.

        Returns infinity if every label is known to be final.
        """
        start, end = self._time_range.estimate_bounds()
        waiting, label_file = self.settings.labels, self._labels
        if not (self._learning and waiting) or math.isnan(end):
            return math.inf
        if label_file and label_file.has_timed_labels:
            end = max(end, label_file.estimate_end_time())
            # A file shorter than the wait cannot show the longest delays.
            if not self._assumes_negative or end - start >= waiting.wait_seconds:
                return end - min(waiting.wait_seconds, label_file.estimate_max_delay())
        elif not self._assumes_negative:
            return math.inf
        return end - (self.label_delay or waiting.wait_seconds)

    def _generate_batches(self) -> Generator[StreamBatch]:
        parsed = (
            self._read_reordered() if self.reordered else self._validate_order(self._read_rows())
        )
        with open_progress_bar(sys.stderr) as update_progress:
            for batch in prefetch_items(self._attach_labels(parsed)):
                yield batch
                update_progress(batch.events.row_count, self._progress)

    def _read_rows(self) -> Iterator[_ParsedRows]:
        """Parse the rows in the file's order, and track their time range."""
        self._time_range, self._outlier_count, previous_time = TimeRange(), 0, -math.inf
        self._filtered_count = 0
        for rows in self._reader.read_rows():
            decoded = parse_event_table(rows.batch, self.settings)
            self._filtered_count += len(decoded.filtered)
            errors = {reject.index: reject.detail for reject in decoded.rejects}
            reject_rows(rows, errors, self._reader.source)
            if len(decoded.indexes) < len(rows.positions):
                rows = RowBatch(rows.batch.take(decoded.indexes), rows.positions[decoded.indexes])
            self._progress = self._reader.progress
            if len(times := decoded.events.times):
                self._time_range.add_times(times)
                self._outlier_count += int(np.count_nonzero(times > self._max_valid_time))
                sort_times = _fill_forward(times, times <= self._max_valid_time, previous_time)
                previous_time = sort_times[-1]
                yield _ParsedRows(rows, decoded.events, sort_times)

    def _validate_order(self, batches: Iterator[_ParsedRows]) -> Iterator[_ParsedRows]:
        """Yield `batches`, and request a restart at the first row that is out of time order."""
        if not self._is_labelled or (self._keep_order and not self._has_late_labels):
            yield from batches
            return
        previous_time = -math.inf
        for batch in batches:
            is_early = batch.sort_times < np.append(previous_time, batch.sort_times[:-1])
            previous_time = batch.sort_times[-1]
            if is_early.any() and self._keep_order:
                raise self._reader.source.create_error(
                    batch.rows.positions[is_early.argmax()],
                    "this row is earlier than the previous one, so it could be scored with labels"
                    " from its future: omit --keep-order",
                )
            if is_early.any():
                self._is_out_of_order = True
                raise _RestartError
            yield batch

    def _read_reordered(self) -> Iterator[_ParsedRows]:
        """Yield the rows by time, with ties shuffled if the file is sorted by label."""
        keyed: Iterator[pa.RecordBatch] = map(self._prepend_sort_keys, self._read_rows())
        if self._is_sorted_by_label:
            keyed = _shuffle_batches(keyed)
        sort = _sort_batches(keyed)
        # Sorting would gather scattered wrong timestamps into one run, which moves the engine's
        # clock as a real pause does.
        max_valid_time = self._time_range.estimate_bounds()[1] + OUTLIER_MARGIN_SECONDS
        if self._time_range.maximum > max_valid_time and self._max_valid_time == math.inf:
            self._max_valid_time = max_valid_time
            raise _RestartError
        row_count = 0
        for ordered in sort.read_sorted():
            batch = ordered.select(range(2, ordered.num_columns))
            row_count += len(batch)
            self._progress = row_count / sort.row_count
            rows = RowBatch(batch, np.asarray(ordered.column(1)))
            events = parse_event_table(batch, self.settings).events
            yield _ParsedRows(rows, events, np.asarray(ordered.column(0)))

    def _prepend_sort_keys(self, parsed: _ParsedRows) -> pa.RecordBatch:
        batch, positions = parsed.rows
        batch = self._reader.unify_schema(batch, self._normalize_ids(batch))
        columns = [parsed.sort_times, positions, *batch.columns]
        return pa.record_batch(columns, ["", "", *batch.schema.names])

    def _attach_labels(self, batches: Iterator[_ParsedRows]) -> Iterator[StreamBatch]:
        """Add the due labels and the ground truth to `batches`, and check their label order."""
        label_file, delivered_count = self._labels, 0
        detector = LabelOrderDetector(len(self.settings.model.classes) or 2)
        checks_order = self._learning and not (self._has_late_labels or self._is_sorted_by_label)
        for (rows, events, sort_times), is_last in mark_last_item(batches):
            truth, actions, due_labels = events.labels, events.actions, None
            if label_file:
                events, truth, actions = label_file.match_events(events)
                # Labels dated after the last event stay buffered in the saved model.
                latest = np.inf if is_last else sort_times.max()
                due_count = int(label_file.timed.times.searchsorted(latest, "right"))
                if due_count > delivered_count:
                    due_labels = take_rows(label_file.timed, slice(delivered_count, due_count))
                    delivered_count = due_count
            blocked = actions == BLOCK
            assumed = (
                (truth == NO_LABEL) & ~blocked & (self._is_labelled and self._assumes_negative)
            )
            truth = np.where(assumed, np.int8(self.settings.model.negative_label or 0), truth)
            if checks_order:
                detector.add_labels(sort_times, truth)
            is_id_derived = self.settings.events.id in self.settings.features.derived
            ids = build_id_column(events.ids) if is_id_derived else self._normalize_ids(rows.batch)
            yield StreamBatch(due_labels, events, truth, assumed, blocked, ids, rows.positions)
        if detector.is_sorted_by_label():
            self._is_sorted_by_label = True
            if not self._keep_order:
                raise _RestartError

    def _normalize_ids(self, batch: pa.RecordBatch) -> pa.Array:
        """Return the ids of `batch` in one type for the whole file: integers or else strings."""
        ids = batch[self.settings.events.id]
        if self._id_type is None:
            self._id_type = ids.type if pa.types.is_integer(ids.type) else pa.string()
        if self._id_type == pa.string():
            return cast_to_string(ids)
        if ids.type != self._id_type:
            self._id_type = pa.string()
            raise _RestartError
        return ids


def _fill_forward(
    values: NDArray[np.float64], is_valid: NDArray[np.bool_], initial: float
) -> NDArray[np.float64]:
    """Replace each invalid one of `values` by the last valid one before it, or by `initial`."""
    if is_valid.all():
        return values
    source_indexes = np.maximum.accumulate(np.arange(1, len(values) + 1) * is_valid)
    return np.append(initial, values).take(source_indexes)


def _sort_batches(batches: Iterable[pa.RecordBatch]) -> DiskSort:
    sort = DiskSort()
    for batch in batches:
        sort.add_batch(batch)
    return sort


def _shuffle_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rng = np.random.default_rng(SHUFFLE_SEED)
    keyed = (batch.add_column(0, "", pa.array(rng.random(len(batch)))) for batch in batches)
    return (batch.remove_column(0) for batch in _sort_batches(keyed).read_sorted())


def _extend_label_wait(settings: Settings, delay: float, has_label_file: bool) -> Settings:
    """Return `settings` with a `labels.wait` that covers `delay` and a label file."""
    if delay and not settings.events.time:
        raise InputError("--label-delay needs events.time, the field that holds each event's time")
    labels, minimum_wait = settings.labels, f"{math.ceil(delay)}s"
    if labels is None and (delay or has_label_file):
        labels = LabelsConfig(UNLIMITED_WAIT if has_label_file else minimum_wait, "ignore")
    elif labels and delay > labels.wait_seconds:
        if labels.wait:
            raise InputError(
                f"--label-delay {format_duration(delay)} is longer than labels.wait"
                f' ("{labels.wait}"), so every label would come too late'
            )
        labels = replace(labels, wait=minimum_wait)
    return replace(settings, labels=labels)
