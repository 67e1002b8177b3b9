"""Combines the inferences about each column into a config."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from streamlogit.config.files import FilesConfig
from streamlogit.config.model import MAX_FIELDS
from streamlogit.errors import InputError
from streamlogit.offline.files.columns import cast_to_string
from streamlogit.offline.files.source import FileSource
from streamlogit.offline.files.source_factory import open_file
from streamlogit.offline.files.time_parser import join_time_parts
from streamlogit.offline.leakage import MAX_CLASS_SIZE
from streamlogit.offline.schema_inference import derived_fields, proposals, roles
from streamlogit.offline.schema_inference.classes import infer_classes
from streamlogit.offline.schema_inference.currency import (
    CONVERTED_WORDS,
    find_currency,
    has_mixed_symbols,
)
from streamlogit.offline.schema_inference.envelope import detect_envelope
from streamlogit.offline.schema_inference.feature_kinds import ExcludedColumn, infer_feature_kind
from streamlogit.offline.schema_inference.inferred_config import InferredConfig
from streamlogit.offline.schema_inference.leaks import find_leaks
from streamlogit.offline.schema_inference.sample import SampledColumn, read_sample
from streamlogit.offline.schema_inference.split_time import find_time_parts

MAX_LISTED_VALUE_COUNT = 5


def infer_mail_config(files: FilesConfig) -> InferredConfig:
    return InferredConfig(
        "mail", files, events={"id": "id", "label": "label"}, features={"email": ["raw"]}
    )


def infer_file_config(path: Path, files: FilesConfig) -> InferredConfig:
    """Infer a config from a sample of the file at `path`, read under the `files` settings."""
    return _ConfigBuilder(open_file(path, files), files).build_config()


class _ConfigBuilder:
    def __init__(self, source: FileSource, files: FilesConfig) -> None:
        self._source = source
        self._envelope = envelope = detect_envelope(source.column_names)
        self._columns = read_sample(source, envelope.payload_prefix)
        name = re.sub(r"[^a-z0-9]+", "-", source.path.name.lower().partition(".")[0])
        self._config = InferredConfig(name.strip("-")[:100] or "detector", files)
        self._filter_event_types()
        self._config.row_count = len(self._columns[0].strings)
        self._metadata = [c for c in self._columns if c.name in envelope.metadata_columns]
        self._unassigned = [column for column in self._columns if column not in self._metadata]

    def build_config(self) -> InferredConfig:
        config, source = self._config, self._source
        label = self._assign_role("label", roles.find_label(self._unassigned))
        _require_header(source.path, self._columns, label)
        time = self._assign_time()
        self._assign_id()
        self._assign_role("action", roles.find_action(self._unassigned))
        self._request_decimal_scales()

        leaks, positive = {}, None
        if label:
            self._assign_classes(label)
            positive = config.classes.find_positives(config.classes.encode_labels(label.strings))
            leaks = self._find_leaks(label, float(positive.mean()))
        self._assign_features(leaks, positive, time)
        if leaks and not config.features:
            self._assign_features({}, positive, time)
            config.questions.append(
                "Every usable column separates the classes almost perfectly. Is each known when an"
                " event is scored?"
            )
        if time:
            columns = [column for column in self._unassigned if column.name not in leaks]
            proposals.add_time_differences(config, columns, time, source.column_names)
        proposals.add_relations(config, self._columns)
        if not config.features:
            reasons = "".join(f'; "{name}": {reason}' for name, reason in config.excluded.items())
            raise InputError(f"{source.path} has no column to learn from{reasons}")
        numbers = [c for c in self._columns if c.name in config.features.get("numbers", ())]
        config.columns_with_errors += [c.name for c in (*numbers, time) if c and c.error_count]
        return config

    def _assign_role(self, key: str, column: SampledColumn | None) -> SampledColumn | None:
        """Make `column`, unless it is None, the field `events.<key>`, and return it."""
        if column:
            self._config.events[key] = column.name
            self._config.evidence[key] = roles.describe_values(key, column)
            self._remove_columns(column)
        return column

    def _remove_columns(self, *columns: SampledColumn) -> None:
        self._unassigned = [column for column in self._unassigned if column not in columns]
        self._metadata = [column for column in self._metadata if column not in columns]

    def _assign_time(self) -> SampledColumn | None:
        time = roles.find_time(self._unassigned)
        if parts := find_time_parts(self._unassigned, time):
            name = "event_time"
            while self._source.find_column(name):
                name = f"joined_{name}"
            strings = join_time_parts([part.strings for part in parts])
            joined = SampledColumn(self._source, name, strings, pa.string())
            joined.source_columns = tuple(part.name for part in parts)
            if roles.find_time([joined]) and not parts[0].has_name_word(roles.OTHER_TIME_WORDS):
                self._config.files = replace(self._config.files, time_columns=joined.source_columns)
                self._remove_columns(*parts)
                time = joined
        time = time or roles.find_time(self._metadata)
        if time and time.source_type == pa.string():
            time.parse_as("time")
        if time and roles.has_epoch_days(time):
            self._config.derived[time.name] = derived_fields.format_days_conversion(time)
        return self._assign_role("time", time)

    def _assign_id(self) -> None:
        column = self._assign_role(
            "id", roles.find_id(self._unassigned) or roles.find_id(self._metadata)
        )
        if column and (error := column.rounding_error):
            raise InputError(f"{self._source.path}, {column.name}: {error}")
        if column and not roles.is_mostly_unique(column):
            self._config.questions.append(
                f'Is "{column.name}" the id of an event? Its values repeat, and an event supersedes'
                " an earlier one with its id. If it is not, rename the column or set events.id."
            )

    def _filter_event_types(self) -> None:
        """Set `events.filter` if the envelope has several event types, and sample the matches."""
        name = self._envelope.type_column
        column = next((column for column in self._columns if column.name == name), None)
        if column is None or len(column.distinct_values) < 2:
            return
        types = derived_fields.select_event_types(column)
        self._config.filter = derived_fields.format_filter(column.name, types)
        self._config.questions.append(
            f'Does events.filter select the events to score? "{name}" has'
            f" {_list_values(column.distinct_values.to_pylist())}."
        )
        self._columns = read_sample(
            self._source,
            self._envelope.payload_prefix,
            lambda batch: pc.is_in(cast_to_string(batch[name]), pa.array(types)),
        )

    def _request_decimal_scales(self) -> None:
        for column in filter(roles.has_base64_decimals, self._unassigned):
            self._remove_columns(column)
            self._config.templates.append(derived_fields.format_decimal_template(column))
            self._config.questions.append(
                f'What is the scale of "{column.name}"? It holds Kafka Connect decimals in base64.'
                " Complete it in [features.derived], and add it to features.numbers."
            )

    def _assign_classes(self, label: SampledColumn) -> None:
        config = self._config
        config.classes = classes = infer_classes(self._source, label)
        counts = sorted(classes.counts.items(), key=lambda item: -item[1])
        config.evidence["label"] = _list_values([f"{name} ({count:,})" for name, count in counts])
        if not roles.is_certain_label(label):
            config.questions.append(
                f'Is "{label.name}" the label? Neither its name nor its values say so.'
            )
        if classes.invalid_labels:
            config.columns_with_errors.append(label.name)
            config.questions.append(
                f'"{label.name}" also has {_list_values(classes.invalid_labels)}. Those rows are'
                " skipped as bad rows: empty the cells to score them as unlabelled events."
            )
        if classes.names and not classes.flag_names:
            config.questions.append(
                "Which classes should raise a flag? None does until model.flag_classes names it."
            )

    def _find_leaks(self, label: SampledColumn, sample_positive_rate: float) -> dict[str, str]:
        """Return how each leaking column leaks `label`, by name.

        If the file is sorted by label, `sample_positive_rate` is skewed, and it is sampled again.
        """
        classes, columns = self._config.classes, self._unassigned
        rate, label_count = classes.compute_positive_rate(), sum(classes.counts.values())
        is_skewed = sample_positive_rate < rate / 10 or 1 - sample_positive_rate < (1 - rate) / 10
        if is_skewed and label_count > len(label.strings):
            rng = np.random.default_rng(0)

            def select_rows(batch: pa.RecordBatch) -> pa.Array:
                positive = classes.find_positives(classes.encode_labels(batch[label.name]))
                class_sizes = label_count * np.where(positive, rate, 1 - rate)
                return pa.array(rng.random(len(batch)) * class_sizes < MAX_CLASS_SIZE)

            sample = read_sample(self._source, self._envelope.payload_prefix, select_rows)
            by_name = {column.name: column for column in sample}
            label, columns = by_name[label.name], [by_name[column.name] for column in columns]
        labels = classes.encode_labels(label.strings)
        return find_leaks(columns, labels, classes.find_positives(labels), rate)

    def _assign_features(
        self, leaks: dict[str, str], positive: NDArray[np.bool_] | None, time: SampledColumn | None
    ) -> None:
        """Give each unassigned column, except `leaks`, a feature kind or a reason to exclude it."""
        config, names = self._config, self._source.column_names
        config.excluded = leaks | {c.name: "it is envelope metadata" for c in self._metadata}
        config.excluded |= {
            n: "several columns have this name" for n in names if names.count(n) > 1
        }
        columns = [column for column in self._unassigned if column.name not in leaks]
        if amount := roles.find_amount(columns):
            self._assign_amount(amount)
        for column in columns:
            kind = "numbers" if column is amount else infer_feature_kind(column, positive, time)
            if kind == "email" and kind in config.features:
                kind = "text"
            if sum(map(len, config.features.values())) == MAX_FIELDS:
                kind = ExcludedColumn(f"a model takes at most {MAX_FIELDS} fields")
            if isinstance(kind, ExcludedColumn):
                config.excluded[column.name] = kind.reason
            else:
                config.features.setdefault(kind, []).append(column.name)

    def _assign_amount(self, amount: SampledColumn) -> None:
        """Make `amount` the field `events.amount`, unless it mixes currencies."""
        currency = None if amount.has_name_word(CONVERTED_WORDS) else find_currency(self._columns)
        if not (currency or has_mixed_symbols(amount)):
            self._config.events["amount"] = amount.name
            self._config.evidence["amount"] = roles.describe_values("amount", amount)
            return
        if currency:
            self._config.templates.append(
                derived_fields.format_conversion_template(amount, currency)
            )
        self._config.questions.append(
            f'What are the exchange rates? "{amount.name}" is in several currencies, so it is not'
            " events.amount. Convert it to one currency in [features.derived], and use the result"
            " in events.amount and features.numbers."
        )


def _list_values(values: list[str]) -> str:
    omitted_count = len(values) - MAX_LISTED_VALUE_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(values[:MAX_LISTED_VALUE_COUNT]) + suffix


def _require_header(path: Path, columns: list[SampledColumn], label: SampledColumn | None) -> None:
    """Raise InputError if the names of `columns` are the values of the first row of `path`."""
    decimal_count = sum(bool(re.fullmatch(r"-?\d+[.,]\d+", column.name)) for column in columns)
    if decimal_count > len(columns) / 2 or (
        label and label.name in label.distinct_values[:100].to_pylist()
    ):
        raise InputError(f"{path} has no header: add a first line that names its columns")
