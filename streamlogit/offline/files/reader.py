"""Reads the fields that a config names from a file or mailboxes, as typed Arrow batches."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.expressions import parse_event_expressions
from streamlogit.config.files import DEFAULT_FILES_CONFIG, FilesConfig
from streamlogit.config.model import EventsConfig
from streamlogit.errors import InputError
from streamlogit.expressions.tree import Coercion
from streamlogit.offline.files.cleaning import (
    FieldMapping,
    FieldType,
    RowFilter,
    get_label_type,
    read_clean_rows,
)
from streamlogit.offline.files.columns import cast_to_string
from streamlogit.offline.files.json_lines import JsonLinesSource
from streamlogit.offline.files.mail_source import Mailboxes, MailSource
from streamlogit.offline.files.source import RowBatch
from streamlogit.offline.files.source_factory import open_file
from streamlogit.serde.parsing.batch_parser import MAIL_FIELDS, get_event_parser
from streamlogit.serde.parsing.field_extractor import list_parent_paths
from streamlogit.serde.tables import parse_event_table

__all__ = ["FileReader", "Mailboxes"]

DEFAULT_EVENTS_CONFIG = EventsConfig()


class FileReader:
    """Reads the fields of `settings` from `source`, and with `every_column` all other columns too.

    The id and label columns are optional under their default names; row numbers replace missing
    ids. A label column with another name is required only if `needs_label`.
    """

    def __init__(
        self,
        source: Path | Mailboxes,
        settings: Settings,
        files: FilesConfig = DEFAULT_FILES_CONFIG,
        *,
        every_column: bool = False,
        needs_label: bool = False,
    ) -> None:
        events, field_types = settings.events, _get_field_types(settings)
        optional = {events.id} & {DEFAULT_EVENTS_CONFIG.id}
        if not needs_label or events.label == DEFAULT_EVENTS_CONFIG.label:
            optional.add(events.label)
        self._settings, self._operands = settings, get_event_parser(settings).operands
        # The member columns of each operand that is an object, which a file stores flattened.
        self._object_members: dict[str, list[str]] = {}
        if not needs_label:
            optional |= self._operands.keys() - get_event_parser(settings).required_operands
        time_columns = files.time_columns if events.time else ()
        expected_columns = {*field_types, *time_columns} - {events.time if time_columns else ""}
        # In sum(cart.price), "cart.price" is not a column.
        list_names = {name for name in self._operands if self._operands[name] == {Coercion.IS_LIST}}
        expected_columns -= {
            name for name in list_names if name.rpartition(".")[0] in self._operands
        }
        self.source = (
            MailSource(source, files, settings)
            if isinstance(source, Mailboxes)
            else open_file(source, files, expected_columns)
        )
        self.fields: dict[str, FieldMapping] = {}
        for name, field_type in field_types.items():
            if name == events.time and time_columns:
                first, *others = map(self.source.require_column, time_columns)
                self.fields[name] = FieldMapping(first, field_type, tuple(others))
            elif column := self.source.find_column(name):
                self.fields[name] = FieldMapping(column, field_type)
            elif not self._map_nested_operand(name) and name not in optional:
                raise InputError(self.source.format_missing_column(name))
        if every_column:
            mapped = {field.column for field in self.fields.values() if not field.extra_columns}
            unmapped = [
                name for name in self.source.column_names if name not in {*mapped, *self.fields}
            ]
            self.fields |= {name: FieldMapping(name, "text") for name in unmapped}
        self._id_name = events.id

    def has_field(self, name: str) -> bool:
        return name in self.fields or name in self._settings.features.derived

    @property
    def progress(self) -> float:
        return self.source.progress

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return (rows.batch for rows in self.read_rows())

    def read_rows(self) -> Iterator[RowBatch]:
        row_count = 0
        row_filter = self._create_row_filter()
        for batch, positions in read_clean_rows(self.source, self.fields, row_filter):
            batch = self._append_object_columns(batch)
            if self._id_name not in self.fields:
                row_numbers = np.arange(len(batch)) + row_count + 1
                batch = batch.append_column(self._id_name, pa.array(row_numbers))
                row_count += len(batch)
            yield RowBatch(batch, positions)

    def unify_schema(self, batch: pa.RecordBatch, ids: pa.Array) -> pa.RecordBatch:
        """Cast `batch`, whose ids are `ids`, to one schema. In JSON, types vary between batches."""
        if not isinstance(self.source, JsonLinesSource):
            return batch
        columns = {
            name: batch[name].cast(pa.float64(), safe=False)
            if field.type in ("number", "time")
            else cast_to_string(batch[name])
            for name, field in self.fields.items()
        }
        objects = {name: batch[name] for name in self._object_members}
        return pa.record_batch(columns | objects | {self._id_name: ids})

    def _map_nested_operand(self, name: str) -> bool:
        """Return whether `name` is an operand that is an object, or is inside a list column.

        The members of an object are added to `fields`.
        """
        if name not in self._operands:
            return False
        members = [column for column in self.source.column_names if column.startswith(f"{name}.")]
        if self._operands[name] == {Coercion.IS_LIST}:
            return bool(members) or any(map(self.source.find_column, list_parent_paths(name)))
        if members:
            self._object_members[name] = members
            self.fields = {
                column: FieldMapping(column, "string") for column in members
            } | self.fields
        return bool(members)

    def _append_object_columns(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Add a column for each object operand: true if it has any member, and otherwise null."""
        for name, members in self._object_members.items():
            is_present = functools.reduce(pc.or_, (batch[member].is_valid() for member in members))
            batch = batch.append_column(name, pc.if_else(is_present, True, None))
        return batch

    def _create_row_filter(self) -> RowFilter | None:
        settings = self._settings
        if not settings.events.filter:
            return None

        def find_filtered_rows(batch: pa.RecordBatch) -> NDArray[np.intp]:
            return parse_event_table(self._append_object_columns(batch), settings).filtered

        expressions = parse_event_expressions(settings.events, settings.features)
        return RowFilter(expressions.list_operands(()), find_filtered_rows)


def _get_field_types(settings: Settings) -> dict[str, FieldType]:
    """Return the type of each field in `settings`. Of two roles, the later, less lossy one wins."""
    events, features = settings.events, settings.features
    roles: list[tuple[FieldType, tuple[str | None, ...]]] = [
        ("number", (*features.number_columns, events.amount)),
        (get_label_type(settings), (events.label,)),
        ("string", (events.action, *features.categories)),
        ("key", (events.id, *features.entities)),
        ("time", (events.time,)),
        ("text", features.text),
        ("mail", (features.email,)),
    ]
    field_types = {
        name: field_type
        for field_type, names in roles
        for name in names
        if name and name not in features.derived
    }
    for name, coercions in get_event_parser(settings).operands.items():
        field_types.setdefault(name, _get_operand_type(coercions))
    mail_fields = {f"{features.email}.{field}" for field in MAIL_FIELDS if features.email}
    return {name: field_types[name] for name in field_types if name not in mail_fields}


def _get_operand_type(coercions: set[Coercion]) -> FieldType:
    """Return the type of a field that only expressions read, with `coercions`."""
    value_coercions = coercions - {Coercion.TRUTH, Coercion.IS_PRESENT}
    if value_coercions and value_coercions <= {Coercion.NUMBER, Coercion.TIME}:
        return "number_or_time"
    return "string"
