"""msgpack maps. The field extractor reads them directly, so decoding only joins the frames."""

from collections.abc import Sequence

import msgspec

from streamlogit.config import Config
from streamlogit.engine.batch import BinaryArray
from streamlogit.serde.codecs.protocol import Codec, Record
from streamlogit.serde.decision_serializer import MSGPACK_DECISIONS
from streamlogit.serde.framing import add_array_header
from streamlogit.serde.parsing.packing import PackedRecords


class MsgpackCodec(Codec):
    decision_format = MSGPACK_DECISIONS

    def __init__(self, config: Config) -> None:
        pass

    def decode_events(
        self, values: BinaryArray, keys: Sequence[bytes | None], field_names: tuple[str, ...]
    ) -> PackedRecords:
        return self.decode_labels(values, field_names)

    def decode_labels(self, values: BinaryArray, field_names: tuple[str, ...]) -> PackedRecords:
        row_count = len(values.starts)
        return PackedRecords(add_array_header([values.data.data], row_count), row_count, {})

    def decode_record(self, value: bytes) -> object:
        return msgspec.msgpack.decode(value)

    def encode_event(self, event: Record) -> bytes:
        return msgspec.msgpack.encode(event)

    def encode_label(self, label: Record) -> bytes:
        return msgspec.msgpack.encode(label)
