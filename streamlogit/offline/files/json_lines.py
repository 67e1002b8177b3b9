"""Reads JSON Lines. Arrow's reader is not used, because it rejects a field whose type varies."""

import io
from collections.abc import Collection, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.files.source import MAX_ROW_BYTES, FileSource, RowBatch
from streamlogit.serde.lenient_json import decode_lenient_json
from streamlogit.serde.names import normalize_column_name
from streamlogit.serde.parsing.field_extractor import list_parent_paths

type JsonObject = dict[str, Any]

BATCH_BYTES = 1 << 20
MAX_DEPTH = 32
_ARROW_TYPES = {  # An explicit type saves Arrow a pass over the values.
    frozenset([str]): pa.string(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
}
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class JsonLinesSource(FileSource):
    """A JSON Lines file. A row's position is its line index."""

    def __init__(self, path: Path, files: FilesConfig, expected_columns: Collection[str]) -> None:
        super().__init__(path, files)
        self._apply_byte_order_mark()
        # A line may omit a field, so scan until every expected column has occurred.
        self._key_paths: dict[str, tuple[str, ...]] = {}
        expected = set(map(normalize_column_name, expected_columns))
        for objects, _ in self._read_objects():
            self._collect_key_paths(objects, ())
            columns = set(map(normalize_column_name, self._key_paths))
            if expected <= columns.union(*map(list_parent_paths, columns)):
                break
        if not self._key_paths:
            raise InputError(f"{path} is empty")
        self.column_names = list(self._key_paths)

    def read(self, names: Sequence[str]) -> Iterator[RowBatch]:
        for objects, positions in self._read_objects():
            columns = [_build_column(_get_values(objects, self._key_paths[name])) for name in names]
            yield RowBatch(pa.record_batch(columns, list(names)), positions)

    def format_locations(self, positions: Sequence[int]) -> list[str]:
        return [f"line {position + 1}" for position in positions]

    def _collect_key_paths(self, objects: list[JsonObject], prefix: tuple[str, ...]) -> None:
        values_by_key: dict[str, list[Any]] = {}
        for json_object in objects:
            for key, value in json_object.items():
                values_by_key.setdefault(key, []).append(value)
        for key, values in values_by_key.items():
            nested = [value for value in values if isinstance(value, dict)]
            if nested and len(prefix) < MAX_DEPTH:
                self._collect_key_paths(nested, (*prefix, key))
            else:
                self._key_paths[".".join((*prefix, key))] = (*prefix, key)

    def _read_objects(self) -> Iterator[tuple[list[JsonObject], NDArray[np.int64]]]:
        with self._open_streams() as (file, stream):
            text, line_count = io.TextIOWrapper(stream, self.files.encoding), 0
            while block := text.read(BATCH_BYTES):
                lines = (block + text.readline(MAX_ROW_BYTES)).removesuffix("\n").split("\n")
                if len(lines[-1]) >= MAX_ROW_BYTES:
                    message = f"the line is longer than {MAX_ROW_BYTES >> 20} MB"
                    raise self.create_error(line_count + len(lines) - 1, message)
                objects, positions = self._decode_lines(lines, line_count)
                self.progress, line_count = file.tell() / file.size(), line_count + len(lines)
                if objects:
                    yield objects, positions

    def _decode_lines(
        self, lines: list[str], first_position: int
    ) -> tuple[list[JsonObject], NDArray[np.int64]]:
        """Return the objects in `lines` and their positions, counted from `first_position`."""
        objects: list[JsonObject] = []
        skipped: list[int] = []
        # After an error, `extend` keeps the items so far, and `map` resumes at the next line.
        remaining = map(_decode_object, lines)
        while len(objects) + len(skipped) < len(lines):
            try:
                objects.extend(remaining)
            except msgspec.DecodeError, RecursionError:
                index = len(objects) + len(skipped)
                if (
                    decoded := self._decode_leniently(first_position + index, lines[index])
                ) is None:
                    skipped.append(index)
                else:
                    objects.append(decoded)
        return objects, np.delete(np.arange(len(lines)) + first_position, skipped)

    def _decode_leniently(self, position: int, line: str) -> JsonObject | None:
        """Decode a `line` that may contain NaN, or reject the row at `position` and return None."""
        line = line.lstrip("\ufeff")
        if not line.strip():
            return None
        try:
            decoded = decode_lenient_json(line)
            if isinstance(decoded, dict):
                return decoded
            cause = "not an object"
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
        self.reject_row(position, f"JSON Lines needs one whole JSON object on each line: {cause}")
        return None


def _get_values(objects: list[JsonObject], key_path: tuple[str, ...]) -> list[Any]:
    values: list[Any] = list(map(dict.get, objects, repeat(key_path[0])))
    for key in key_path[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values


def _build_column(values: list[Any]) -> pa.Array:
    """Build a typed array if `values` have one type, and a string array otherwise."""
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 or types == {int, float}:
        try:
            return pa.array(values, _ARROW_TYPES.get(frozenset(types)))
        except pa.ArrowException, OverflowError, UnicodeError:
            pass
    encoded = [None if value is None else _encode_value(value) for value in values]
    return pa.array(encoded, pa.string())


def _encode_value(value: object) -> bytes:
    return value.encode(errors="replace") if isinstance(value, str) else msgspec.json.encode(value)
