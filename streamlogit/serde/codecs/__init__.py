"""The wire formats. Each value of `kafka.format` has one module and one entry in `CODECS`."""

from streamlogit.config import Config
from streamlogit.serde.codecs.avro import AvroCodec
from streamlogit.serde.codecs.email import EmailCodec
from streamlogit.serde.codecs.json import JsonCodec
from streamlogit.serde.codecs.msgpack import MsgpackCodec
from streamlogit.serde.codecs.protobuf import ProtobufCodec
from streamlogit.serde.codecs.protocol import Codec

__all__ = ["CODECS", "Codec", "create_codec"]

CODECS: dict[str, type[Codec]] = {
    "json": JsonCodec,
    "msgpack": MsgpackCodec,
    "avro": AvroCodec,
    "protobuf": ProtobufCodec,
    "email": EmailCodec,
}


def create_codec(config: Config) -> Codec:
    return CODECS[config.kafka.format](config)
