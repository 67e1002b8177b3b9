"""Writes records with confluent-kafka's serializers, as a producer would."""

import json

from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from benchmarks.harness.registry import build_record_schema

# In the text format of a file descriptor, since the tests do not depend on protoc.
CARD_FILE = """
name: "shop/card.proto" package: "shop" syntax: "proto3"
message_type { name: "Card" field { name: "number" number: 1 type: TYPE_STRING } }
"""
PAYMENT_FILE = """
name: "shop/payment.proto" package: "shop" syntax: "proto3"
dependency: ["shop/card.proto", "google/protobuf/timestamp.proto", "google/protobuf/struct.proto",
             "google/protobuf/wrappers.proto", "confluent/type/decimal.proto"]
enum_type { name: "Channel" value { name: "WEB" number: 0 } value { name: "SHOP" number: 1 } }
message_type {
  name: "Payment"
  field { name: "id" number: 1 type: TYPE_INT64 }
  field { name: "time" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "amount" number: 3 type_name: ".confluent.type.Decimal" }
  field { name: "n" number: 4 type_name: ".google.protobuf.DoubleValue" }
  field { name: "c" number: 5 type_name: ".shop.Channel" }
  field { name: "card" number: 6 type_name: ".shop.Card" }
  field { name: "prices" number: 7 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "extra" number: 8 type_name: ".google.protobuf.Struct" }
  field { name: "tags" number: 9 type_name: ".shop.Payment.TagsEntry" label: LABEL_REPEATED }
  nested_type {
    name: "TagsEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_STRING }
  }
}
message_type {
  name: "Messages"
  nested_type {
    name: "Simple"
    field { name: "id" number: 1 type: TYPE_STRING }
    field { name: "amount" number: 2 type: TYPE_DOUBLE }
    field { name: "label" number: 3 type: TYPE_BOOL }
  }
}
"""
SIMPLE_AVRO_SCHEMA = build_record_schema("Simple", id="string", amount="double", label="boolean")


def _build_message_classes():
    pool = descriptor_pool.Default()
    for text in CARD_FILE, PAYMENT_FILE:
        file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
        pool.AddSerializedFile(file.SerializeToString())
    names = "shop.Payment", "shop.Messages.Simple"
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


Payment, Simple = _build_message_classes()


def serialize_records(registry, wire_format, topic, records, use_header=False):
    """Return the value and the headers of each of `records`, whose schema goes to `registry`.

    A record is a Protobuf message, or a dict with an id, an amount and a label.
    """
    client = SchemaRegistryClient({"url": registry.url})
    options = {"subject.name.strategy.type": "TOPIC"}
    if use_header:
        options["schema.id.serializer"] = header_schema_id_serializer
    if wire_format == "protobuf":
        records = [Simple(**record) if isinstance(record, dict) else record for record in records]
        serialize = ProtobufSerializer(type(records[0]), client, options)
    elif wire_format == "avro":
        serialize = AvroSerializer(client, json.dumps(SIMPLE_AVRO_SCHEMA), conf=options)
    else:
        serialize = JSONSerializer('{"title": "Simple", "type": "object"}', client, conf=options)
    contexts = [SerializationContext(topic, MessageField.VALUE, []) for _ in records]
    return [
        (serialize(record, context), context.headers)
        for record, context in zip(records, contexts, strict=True)
    ]
