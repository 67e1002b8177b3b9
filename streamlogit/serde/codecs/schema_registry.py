"""The Confluent Schema Registry: its client, and the schema reference that prefixes a value."""

import contextlib
import ssl
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

lazy from confluent_kafka.schema_registry import SchemaRegistryClient
lazy from confluent_kafka.schema_registry.error import SchemaRegistryError

from streamlogit.config.service import KafkaConfig
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.serde.rejects import InvalidRecordError

REQUEST_TIMEOUT_SECONDS = 5
# How long an unknown or unusable schema is cached before the registry is asked again.
FAILURE_TTL_SECONDS = 60
# By magic byte: 0 precedes an id of 4 bytes, and 1 a GUID of 16 bytes.
ID_PREFIX_SIZE, GUID_PREFIX_SIZE = 5, 17
PREFIX_SIZES = {b"\0": ID_PREFIX_SIZE, b"\1": GUID_PREFIX_SIZE}
# The record header in which a serializer can put the prefix.
SCHEMA_HEADER = "__value_schema_id"

_MAX_CACHED_FAILURE_COUNT = 10_000
# The error codes for an unknown subject, version and schema. A plain 404 means a wrong URL.
_NOT_FOUND_CODES = 40401, 40402, 40403


class RegistryUnavailableError(StreamlogitError):
    """The registry did not answer. The records are not at fault, and must be decoded again."""


class SchemaSource(NamedTuple):
    name: str  # by which another schema refers to it
    schema_type: str  # "AVRO", "PROTOBUF" or "JSON"
    text: str


class RegistryClient:
    """Fetches schemas from `kafka.schema_registry`, in the registry's `output_format`."""

    def __init__(self, kafka: KafkaConfig, output_format: str | None = None) -> None:
        if not (kafka.schema_registry or "").startswith(("http://", "https://")):
            raise InputError(
                f'format = "{kafka.format}" needs kafka.schema_registry: an http(s):// address'
            )
        options = {
            "url": kafka.schema_registry,
            "timeout": REQUEST_TIMEOUT_SECONDS,
            "max.retries": 0,
        }
        if kafka.schema_registry_username:
            password = kafka.read_secret("schema_registry_password") or ""
            options["basic.auth.user.info"] = f"{kafka.schema_registry_username}:{password}"
        if kafka.schema_registry_ca_file:
            options["ssl.ca.location"] = kafka.schema_registry_ca_file
        try:
            self._client = SchemaRegistryClient(options)
        except OSError as error:
            path = kafka.schema_registry_ca_file
            raise InputError(f"kafka.schema_registry_ca_file: {path}: {error.strerror}") from None
        # Like librdkafka, accept a CA that lacks the key usage extension. The chain and the host
        # name are still verified. The client has no option for its SSL context.
        self._client._rest_client.verify.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._output_format = output_format

    def fetch_sources(self, schema_id: int | uuid.UUID) -> list[SchemaSource]:
        """Return the schema `schema_id` after those that it references, or [] if it is unknown."""
        if isinstance(schema_id, int) and schema_id >= 2**31:
            return []
        with _translate_errors():
            if isinstance(schema_id, int):
                schema = self._client.get_schema(schema_id, fmt=self._output_format)
            else:
                schema = self._client.get_schema_by_guid(str(schema_id), fmt=self._output_format)
            return list(dict.fromkeys(self._resolve_references("", schema)))
        return []

    def fetch_latest_id(self, subject: str) -> int:
        """Return the id of the latest schema of `subject`. Raise `InputError` if it has none."""
        with _translate_errors():
            if (schema_id := self._client.get_latest_version(subject).schema_id) is not None:
                return schema_id
        raise InputError(f'the schema registry has no schema under the subject "{subject}"')

    def _resolve_references(self, name: str, schema: Any) -> list[SchemaSource]:
        sources = []
        for reference in schema.references or ():
            version = self._client.get_version(
                reference.subject, reference.version, deleted=True, fmt=self._output_format
            )
            sources += self._resolve_references(reference.name, version.schema)
        return [*sources, SchemaSource(name, schema.schema_type or "AVRO", schema.schema_str)]


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Suppress "not found" errors, and convert any other to `RegistryUnavailableError`."""
    try:
        yield
        return
    except SchemaRegistryError as error:
        if error.error_code in _NOT_FOUND_CODES:
            return
        message = f"answered HTTP {error.http_status_code}"
    except Exception as error:  # The HTTP library differs between releases of the client.
        message = f"did not answer: {type(error).__name__}: {error}"
    raise RegistryUnavailableError(f"the schema registry {message}")


class SchemaCache[Schema]:
    """Fetches each schema of `schema_type` once, and compiles it with `compile_schema`."""

    def __init__(
        self,
        client: RegistryClient,
        schema_type: str,
        compile_schema: Callable[[list[SchemaSource]], Schema],
    ) -> None:
        self._client = client
        self._schema_type = schema_type
        self._compile_schema = compile_schema
        self._schemas: dict[bytes, Schema] = {}
        self._failures: dict[bytes, tuple[float, str]] = {}  # the expiry time and the message

    def get_writer_schema(self, value: bytes) -> tuple[Schema, int]:
        """Return the schema that the prefix of `value` names, and the size of the prefix."""
        prefix_size = PREFIX_SIZES.get(value[:1], 0)
        prefix = value[:prefix_size]
        if prefix not in self._schemas:
            if not 0 < prefix_size <= len(value):
                raise InvalidRecordError(
                    "malformed",
                    f"not {self._schema_type.title()} in the Confluent wire format: no schema id",
                )
            self._schemas[prefix] = self._load_schema(prefix)
        return self._schemas[prefix], prefix_size

    def fetch_latest_schema(self, subject: str) -> tuple[Schema, bytes]:
        """Return the latest schema of `subject`, and the prefix of the values written with it."""
        prefix = b"\0" + self._client.fetch_latest_id(subject).to_bytes(4)
        try:
            return self.get_writer_schema(prefix)[0], prefix
        except InvalidRecordError as error:
            raise InputError(f'the subject "{subject}": {error.detail}') from None

    def _load_schema(self, prefix: bytes) -> Schema:
        expiry_time, message = self._failures.get(prefix, (0.0, ""))
        if time.monotonic() < expiry_time:
            raise InvalidRecordError("unknown_schema", message)
        schema_id = uuid.UUID(bytes=prefix[1:]) if prefix[0] else int.from_bytes(prefix[1:])
        sources = self._client.fetch_sources(schema_id)
        if not sources:
            message = f"the registry has no schema with id {schema_id}"
        elif (actual_type := sources[-1].schema_type) != self._schema_type:
            message = (
                f"schema {schema_id} has the type {actual_type},"
                f" and kafka.format expects {self._schema_type}"
            )
        else:
            try:
                return self._compile_schema(sources)
            except Exception as error:  # An invalid schema can raise any exception type.
                message = f"schema {schema_id} is invalid: {' '.join(str(error).split())[:200]}"
        if len(self._failures) >= _MAX_CACHED_FAILURE_COUNT:
            self._failures.clear()
        self._failures[prefix] = time.monotonic() + FAILURE_TTL_SECONDS, message
        raise InvalidRecordError("unknown_schema", message)
