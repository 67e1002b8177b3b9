"""Converts a `RawBatch` to an `EventBatch` or a `LabelBatch`, and lists the rejected records."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.expressions import parse_event_expressions
from streamlogit.config.mail import MAIL_KEYS, MAIL_PARTS
from streamlogit.engine.batch import (
    NO_ACTION,
    NO_LABEL,
    RETRACTION,
    BinaryArray,
    EventBatch,
    LabelBatch,
)
from streamlogit.engine.columns import concatenate_binary_arrays, take_rows
from streamlogit.engine.policy.rules import parse_rules
from streamlogit.expressions.tree import Coercion
from streamlogit.serde.mail.parts import Mail, parse_mail
from streamlogit.serde.parsing.batch_builder import EventBatchBuilder
from streamlogit.serde.parsing.coercion_fallback import ValueErrors, coerce_with_fallback
from streamlogit.serde.parsing.evaluator import ExpressionEvaluator, FieldDeriver
from streamlogit.serde.parsing.field_extractor import FieldExtractor, RawBatch
from streamlogit.serde.parsing.label_vocabulary import Vocabulary
from streamlogit.serde.parsing.roles import BindingTable, Role, bind_fields
from streamlogit.serde.parsing.values import LIST, OTHER, VALIDATED_TEXT, FieldValues
from streamlogit.serde.rejects import InvalidRecordError, RejectedRecord, RowErrors

MAIL_FIELDS = ("sender_address", "sender_domain")

_EMPTY_MAIL = Mail((b"",) * len(MAIL_PARTS), {})
_DATE_WORDS = frozenset(["date", "day", "days"])
_NO_INDEXES = np.zeros(0, np.intp)


class DecodedEvents(NamedTuple):
    events: EventBatch  # the valid records, in order
    indexes: NDArray[np.int32]  # the index of the record that each row came from
    numeric_ids: NDArray[np.bool_]  # the id was an integer, so the decision has it as one
    rejects: list[RejectedRecord]  # the invalid records, in order
    filtered: NDArray[np.intp] = _NO_INDEXES  # the records that `events.filter` skips


class DecodedLabels(NamedTuple):
    labels: LabelBatch
    indexes: NDArray[np.int32]
    rejects: list[RejectedRecord]


class BatchParser:
    """Coerces the fields that `field_names` lists by role. `other_names` are only extracted."""

    def __init__(
        self,
        field_names: Mapping[Role, Sequence[str | None]],
        other_names: Iterable[str | None],
        classes: Sequence[str],
    ) -> None:
        bindings = bind_fields(field_names)
        names = [*(binding.field_name for binding in bindings), *other_names]
        self.extractor = FieldExtractor(list(filter(None, names)))
        self.binding_table = BindingTable(bindings, self.extractor.field_indexes)
        self.vocabulary = Vocabulary(classes)
        # The fields that expressions read, and how.
        self.operands: Mapping[str, set[Coercion]] = {}

    def _coerce_batch(self, batch: RawBatch) -> tuple[EventBatchBuilder, ValueErrors]:
        return coerce_with_fallback(
            self._run_kernel, batch.data, batch.values, self.binding_table, self.vocabulary
        )

    def _run_kernel(
        self, data: bytes, values: FieldValues, bindings: NDArray[np.intp]
    ) -> EventBatchBuilder:
        builder = EventBatchBuilder(self.binding_table.column_counts, values.row_count, len(data))
        builder.fill_columns(np.frombuffer(data, np.uint8), values, bindings, self.vocabulary.table)
        return builder


class EventParser(BatchParser):
    def __init__(self, settings: Settings) -> None:
        events, features = settings.events, settings.features
        field_names: dict[Role, Sequence[str | None]] = {
            Role.ID: [events.id],
            Role.LABEL: [events.label],
            Role.ACTION: [events.action] if events.action else [],
            _get_time_role(settings): [events.time] if events.time else [],
            Role.AMOUNT: [events.amount] if events.amount else [],
            Role.NUMBER: features.number_columns,
            Role.CATEGORY: features.categories,
            Role.ENTITY: features.entities,
            Role.TEXT: features.text,
        }
        self.email_field = features.email
        bound_names = {name for names in field_names.values() for name in names}
        expressions = parse_event_expressions(events, features)
        derived = {name: tree for name, tree in expressions.derived.items() if name in bound_names}
        rule_trees = parse_rules(settings).operands
        operands = expressions.list_operands(bound_names, rule_trees)
        super().__init__(field_names, [self.email_field, *operands], settings.model.classes)
        self.operands = operands
        # An event is scored without its label, so the label's own operands are optional.
        self.required_operands = set(
            expressions.list_operands(bound_names - {events.label}, rule_trees)
        )
        # The fields that are read from a record, which excludes those that are only derived.
        self.source_names = [
            name for name in self.extractor.names if name in operands or name not in derived
        ]
        self.deriver = None
        if expressions.filter or derived:
            self.deriver = FieldDeriver(expressions.filter, derived, self.extractor.field_indexes)
        self.rule_operand_count = len(rule_trees)
        self._rule_evaluator = None
        if rule_trees:
            field_indexes = self.extractor.field_indexes
            self._rule_evaluator = ExpressionEvaluator(rule_trees, field_indexes, is_lenient=True)
        self._mail_field_indexes = {
            field: self.extractor.field_indexes[name]
            for field in MAIL_FIELDS
            if self.email_field and (name := f"{self.email_field}.{field}") in self.source_names
        }

    def parse_batch(self, batch: RawBatch) -> DecodedEvents:
        mail_parts = None
        if self.email_field:
            batch, mail_parts = self._parse_mails(batch)
        filtered, rule_cells = _NO_INDEXES, None
        if self._rule_evaluator:  # before derived fields replace the record's
            rule_cells = self._rule_evaluator.evaluate_batch(batch.data, batch.values).results
        if self.deriver:
            batch, is_filtered = self.deriver.derive_fields(batch)
            filtered = np.flatnonzero(is_filtered)
        builder, value_errors = self._coerce_batch(batch)
        for (_, row_index), error in value_errors.items():
            batch.errors.setdefault(row_index, error)
        events, numeric_ids = builder.build_events(), builder.numeric_ids
        if rule_cells is not None:
            events = events._replace(rule_operands=rule_cells.T.copy())
        if mail_parts is not None:
            if events.texts.starts.shape[1]:
                mail_parts = concatenate_binary_arrays([events.texts, mail_parts], axis=1)
            events = events._replace(texts=mail_parts)
        indexes, rejects = _partition_rows(events.row_count, batch.errors)
        if len(filtered):
            indexes = indexes[~is_filtered[indexes]]
        if len(indexes) < events.row_count:
            events, numeric_ids = take_rows(events, indexes.astype(np.intp)), numeric_ids[indexes]
        return DecodedEvents(events, indexes, numeric_ids, rejects, filtered)

    def _parse_mails(self, batch: RawBatch) -> tuple[RawBatch, BinaryArray]:
        """Return `batch` with the fields that come from its mails, and the mails' text parts."""
        data, values, errors = batch
        row_indexes = np.arange(values.row_count)
        messages = values.get_values(
            data, self.extractor.field_indexes[self.email_field], row_indexes
        )
        mails = []
        for row_index, (kind, message) in enumerate(messages):
            if kind in (OTHER, LIST):
                error = InvalidRecordError("bad_text", f'"{self.email_field}" is not text or bytes')
                errors.setdefault(row_index, error)
                message = b""
            mails.append(
                parse_mail(message) if message and isinstance(message, bytes) else _EMPTY_MAIL
            )
        for field, field_index in self._mail_field_indexes.items():
            field_values = [(VALIDATED_TEXT, mail.fields.get(field, b"")) for mail in mails]
            data = values.set_values(data, field_index, row_indexes, field_values)
        parts = [
            part
            for mail in mails
            for part in (*mail.parts, *(mail.fields.get(key, b"") for key in MAIL_KEYS))
        ]
        texts = BinaryArray.from_values(parts, len(mails), len(MAIL_PARTS) + len(MAIL_KEYS))
        return RawBatch(data, values, errors), texts


def _get_time_role(settings: Settings) -> Role:
    """Return DATE if `events.time` is a record's field with a name like "txn_date", else TIME."""
    name = settings.events.time or ""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition(".")[2])
    is_date = name not in settings.features.derived and _DATE_WORDS & set(map(str.lower, words))
    return Role.DATE if is_date else Role.TIME


class LabelParser(BatchParser):
    """Reads each field of a label record from the first of its `candidate_names` with a value.

    A name in `[labels]` is the only candidate, unless `has_standard_names` is true.
    """

    def __init__(self, settings: Settings, has_standard_names: bool = False) -> None:
        events = settings.events
        self.candidate_names: dict[Role, tuple[str, ...]] = {
            Role.ID: (events.id, "id"),
            Role.LABEL: (events.label, "label"),
            Role.ACTION: (events.action or "action", "action"),
            Role.TIME: ("time",),
        }
        overrides = (
            settings.labels.field_names if settings.labels and not has_standard_names else {}
        )
        for role, names in self.candidate_names.items():
            if names[-1] in overrides:
                self.candidate_names[role] = (overrides[names[-1]],)
        if settings.features.email:
            self.candidate_names |= {Role.ENTITY: ("reporter",), Role.NUMBER: ("retract",)}
        self._is_action_configured = bool(events.action) or "action" in overrides
        super().__init__(
            {role: names[:1] for role, names in self.candidate_names.items()},
            [name for names in self.candidate_names.values() for name in names],
            settings.model.classes,
        )

    def parse_batch(self, batch: RawBatch) -> DecodedLabels:
        field_indexes = self.extractor.field_indexes
        for name, *fallback_names in self.candidate_names.values():
            for fallback_name in set(fallback_names) - {name}:
                batch.values.fill_missing(field_indexes[name], field_indexes[fallback_name])
        builder, value_errors = self._coerce_batch(batch)
        columns = builder.build_events()
        id_hashes = columns.ids.compute_hashes()[:, 0]
        reporters = np.zeros_like(id_hashes)
        if Role.ENTITY in self.candidate_names:
            reporters = columns.entities[:, 0]
            columns.labels[columns.numbers[:, 0] == 1] = RETRACTION
        labels = LabelBatch(id_hashes, columns.times, columns.labels, columns.actions, reporters)
        has_label = labels.labels != NO_LABEL
        for (_, row_index), error in value_errors.items():
            # Unless the config names an action field, "action" beside a label may be unrelated.
            is_ignored = error.cause == "bad_action" and not self._is_action_configured
            if not (is_ignored and has_label[row_index]):
                batch.errors.setdefault(row_index, error)
        for role, cause, is_missing in (
            (Role.ID, "bad_id", id_hashes == 0),
            (Role.LABEL, "bad_label", ~has_label & (labels.actions == NO_ACTION)),
        ):
            error = InvalidRecordError(cause, f'"{self.candidate_names[role][-1]}" is missing')
            for row_index in np.flatnonzero(is_missing).tolist():
                batch.errors.setdefault(row_index, error)
        indexes, rejects = _partition_rows(labels.row_count, batch.errors)
        if rejects:
            labels = take_rows(labels, indexes.astype(np.intp))
        return DecodedLabels(labels, indexes, rejects)


def rename_label_fields(label: Mapping[str, object], settings: Settings) -> dict[str, object]:
    """Replace the standard keys of `label` with the field names that `[labels]` sets."""
    names = settings.labels.field_names if settings.labels else {}
    return {names.get(key, key): value for key, value in label.items()}


get_event_parser = functools.lru_cache(maxsize=16)(EventParser)
get_label_parser = functools.lru_cache(maxsize=16)(LabelParser)


def _partition_rows(
    row_count: int, errors: RowErrors
) -> tuple[NDArray[np.int32], list[RejectedRecord]]:
    """Return the indexes of the rows that have no entry in `errors`, and the others' rejections."""
    indexes = np.arange(row_count, dtype=np.int32)
    if not errors:
        return indexes, []
    rejects = [RejectedRecord(row, errors[row].cause, errors[row].detail) for row in sorted(errors)]
    return np.delete(indexes, list(errors)), rejects
