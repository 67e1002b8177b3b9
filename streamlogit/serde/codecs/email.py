"""Raw RFC 5322 messages, with the Kafka key as the id. Labels are JSON."""

from collections.abc import Sequence

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.codecs.json import JsonCodec
from streamlogit.serde.codecs.protocol import Record, get_value_bytes
from streamlogit.serde.mail.truncation import KEPT_BYTES, truncate_message
from streamlogit.serde.parsing.packing import PackedRecords, pack_records


class EmailCodec(JsonCodec):
    reads_keys = True
    has_inline_labels = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._id_field, self._email_field = config.events.id, str(config.features.email)

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords:
        # Packing copies each message, so a large one is truncated first.
        messages = (
            truncate_message(message) if len(message) > KEPT_BYTES else message
            for message in get_value_bytes(values, range(len(keys)))
        )
        records = [
            {self._id_field: key, self._email_field: message}
            for key, message in zip(keys, messages, strict=True)
        ]
        return pack_records(records)

    def encode_event(self, event: Record) -> bytes:
        message: str | bytes = event[self._email_field] or b""
        return message.encode() if isinstance(message, str) else message
