"""Protobuf messages in the Confluent wire format. Each is read with the schema that wrote it.

After the schema id, a value has the path of its message type within the schema: a count and that
many indexes, as zigzag varints. The path [0] is abbreviated to one zero byte.
"""

import base64
import functools
import importlib
from collections.abc import Sequence
from typing import Any

lazy from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
lazy from google.protobuf.message import DecodeError

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.errors import InputError
from streamlogit.serde.codecs.protocol import Codec, Record, decode_in_chunks
from streamlogit.serde.codecs.schema_registry import RegistryClient, SchemaCache, SchemaSource
from streamlogit.serde.parsing.packing import PackedRecords
from streamlogit.serde.rejects import InvalidRecordError
lazy from streamlogit.serde.codecs.protobuf_values import convert_message, convert_record

_FIRST_MESSAGE_PATH = b"\0"
_MAX_PATH_BYTES = 256


class ProtobufCodec(Codec):
    may_block = True
    reads_schema_header = True

    def __init__(self, config: Config) -> None:
        self._kafka = config.kafka
        client = RegistryClient(config.kafka, output_format="serialized")
        self._schemas = SchemaCache(client, "PROTOBUF", _ProtobufSchema)
        self._fetch_latest_schema = functools.cache(self._schemas.fetch_latest_schema)

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords:
        return self.decode_labels(values, field_names)

    def decode_labels(self, values: BinaryArray, field_names: tuple[str, ...]) -> PackedRecords:
        root_names = frozenset(name.partition(".")[0] for name in field_names)
        return decode_in_chunks(
            values, lambda value: convert_message(self._parse_message(value), root_names)
        )

    def decode_record(self, value: bytes) -> object:
        return convert_message(self._parse_message(value))

    def encode_event(self, event: Record) -> bytes:
        return self._encode_record(event, f"{self._kafka.events}-value")

    def encode_label(self, label: Record) -> bytes:
        return self._encode_record(label, f"{self._kafka.labels}-value")

    def _parse_message(self, value: bytes) -> Any:
        schema, prefix_size = self._schemas.get_writer_schema(value)
        path, body_offset = _read_message_path(value, prefix_size)
        try:
            return schema.get_message_class(path).FromString(value[body_offset:])
        except DecodeError:
            raise InvalidRecordError("malformed", "does not match its Protobuf schema") from None

    def _encode_record(self, record: Record, subject: str) -> bytes:
        """Encode `record` as the first message type in the latest schema of `subject`."""
        schema, prefix = self._fetch_latest_schema(subject)
        try:
            message = schema.get_message_class((0,))()
            json_format.ParseDict(convert_record(record, message.DESCRIPTOR), message)
            body: bytes = message.SerializePartialToString()
        except (json_format.ParseError, InvalidRecordError, ValueError, ArithmeticError) as error:
            raise InputError(f"a row does not fit the schema of {subject}: {error}") from None
        return prefix + _FIRST_MESSAGE_PATH + body


class _ProtobufSchema:
    """The message types of the last of `sources`, which are base64 file descriptors."""

    def __init__(self, sources: list[SchemaSource]) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._file_names: set[str] = set()
        self._classes: dict[tuple[int, ...], Any] = {}
        for source in sources:
            serialized = base64.b64decode(source.text, validate=True)
            self._file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
            self._file.name = source.name or "<root>"
            self._add_file(self._file)

    def get_message_class(self, path: tuple[int, ...]) -> Any:
        """Return the class of the message type at `path`, a list of indexes of nested types."""
        if path not in self._classes:
            names, message_types = [self._file.package], self._file.message_type
            for index in path:
                if not 0 <= index < len(message_types):
                    detail = f"its Protobuf schema has no message type at {list(path)}"
                    raise InvalidRecordError("malformed", detail)
                names.append(message_types[index].name)
                message_types = message_types[index].nested_type
            descriptor = self._pool.FindMessageTypeByName(".".join(filter(None, names)))
            self._classes[path] = message_factory.GetMessageClass(descriptor)
        return self._classes[path]

    def _add_file(self, file: Any) -> None:
        """Add the descriptor `file` to the pool, after the standard files that it imports."""
        if file.name in self._file_names:
            return
        self._file_names.add(file.name)
        for name in set(file.dependency) - self._file_names:
            self._add_file(_load_standard_file(name))
        self._pool.Add(file)


def _load_standard_file(name: str) -> Any:
    """Return the descriptor of the file `name`, which a schema may import without a reference."""
    # Importing the serializers registers Google's and Confluent's standard files.
    importlib.import_module("confluent_kafka.schema_registry.protobuf")
    serialized = descriptor_pool.Default().FindFileByName(name).serialized_pb
    return descriptor_pb2.FileDescriptorProto.FromString(serialized)


def _read_message_path(value: bytes, offset: int) -> tuple[tuple[int, ...], int]:
    """Return the message path at `offset` of `value`, and the offset after it."""
    if value.startswith(_FIRST_MESSAGE_PATH, offset):
        return (0,), offset + 1
    numbers, number, shift = [], 0, 0
    for end_offset, byte in enumerate(value[offset : offset + _MAX_PATH_BYTES], offset + 1):
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            numbers.append(number >> 1 ^ -(number & 1))
            number = shift = 0
            if len(numbers) - 1 == numbers[0]:
                return tuple(numbers[1:]) or (0,), end_offset
    raise InvalidRecordError("malformed", "has no Protobuf message path after its schema id")
