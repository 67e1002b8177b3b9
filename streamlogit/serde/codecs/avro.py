"""Avro records in the Confluent wire format. Each is read with the schema that wrote it."""

import functools
import io
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.errors import InputError
from streamlogit.serde.codecs.avro_schema import import_fastavro, parse_lenient_schema, parse_schema
from streamlogit.serde.codecs.protocol import Codec, Record, decode_in_chunks
from streamlogit.serde.codecs.schema_registry import RegistryClient, SchemaCache, SchemaSource
from streamlogit.serde.parsing.packing import PackedRecords
from streamlogit.serde.rejects import InvalidRecordError


class _AvroSchema:
    def __init__(self, time_field: str | None, sources: list[SchemaSource]) -> None:
        self.texts = [source.text for source in sources]
        self.lenient_schema = parse_lenient_schema(self.texts, time_field)


class AvroCodec(Codec):
    may_block = True
    reads_schema_header = True

    def __init__(self, config: Config) -> None:
        self._kafka = config.kafka
        client = RegistryClient(config.kafka)
        self._schemas = SchemaCache(
            client, "AVRO", functools.partial(_AvroSchema, config.events.time)
        )
        self._get_writer = functools.cache(functools.partial(_RecordWriter, self._schemas))

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords:
        return decode_in_chunks(values, self.decode_record)

    def decode_labels(self, values: BinaryArray, field_names: tuple[str, ...]) -> PackedRecords:
        return decode_in_chunks(values, self.decode_record)

    def encode_event(self, event: Record) -> bytes:
        return self._get_writer(f"{self._kafka.events}-value").encode(event)

    def encode_label(self, label: Record) -> bytes:
        return self._get_writer(f"{self._kafka.labels}-value").encode(label)

    def decode_record(self, value: bytes) -> object:
        schema, prefix_size = self._schemas.get_writer_schema(value)
        stream = io.BytesIO(value)
        stream.seek(prefix_size)
        try:
            record = import_fastavro().schemaless_reader(
                stream, schema.lenient_schema, handle_unicode_errors="surrogateescape"
            )["value"]
        except RecursionError:
            raise InvalidRecordError.from_depth_limit() from None
        except Exception:  # A corrupt value can raise any exception type.
            raise InvalidRecordError("malformed", "does not match its Avro schema") from None
        if stream.tell() != len(value):
            raise InvalidRecordError("malformed", "has bytes after the end of its Avro record")
        return record if isinstance(record, dict) else None


class _RecordWriter:
    """Encodes records with the latest schema of `subject`, which the topic's owner registers."""

    def __init__(self, schemas: SchemaCache[_AvroSchema], subject: str) -> None:
        self._subject = subject
        schema, self._prefix = schemas.fetch_latest_schema(subject)
        try:
            self._schema = parse_schema(list(map(json.loads, schema.texts)))
        except import_fastavro().schema.SchemaParseException as error:
            raise InputError(f"cannot write with the schema of {subject}: {error}") from None
        record_schema = self._schema["fields"][0]["type"]
        if not isinstance(record_schema, dict) or "fields" not in record_schema:
            raise InputError(f'the latest schema of the subject "{subject}" is not an Avro record')
        self._field_types = {field["name"]: field["type"] for field in record_schema["fields"]}

    def encode(self, record: Record) -> bytes:
        stream = io.BytesIO()
        stream.write(self._prefix)
        try:
            fields = {
                name: _cast_to_type(value, self._field_types.get(name))
                for name, value in record.items()
            }
            import_fastavro().schemaless_writer(stream, self._schema, {"value": fields})
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"a row does not fit the schema of {self._subject}: {error}") from None
        return stream.getvalue()


def _cast_to_type(value: object, avro_type: Any) -> object:
    """Cast `value` to `avro_type`, since a file does not distinguish 7, 7.0 and "7"."""
    if isinstance(avro_type, list):
        avro_type = next((branch for branch in avro_type if branch != "null"), None)
    if not isinstance(value, str | int | float):
        return value
    match avro_type:
        case {"logicalType": "timestamp-millis" | "timestamp-micros"} if 0 < float(value) < 1e11:
            return datetime.fromtimestamp(float(value), UTC)
        case {"type": underlying_type}:
            return _cast_to_type(value, underlying_type)
        case "int" | "long":
            return int(value) if float(value).is_integer() else value
        case "float" | "double":
            return float(value)
        case "boolean":
            return bool(msgspec.convert(value, bool, strict=False))
        case "string":
            return str(value)
    return value
