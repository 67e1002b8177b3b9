"""Values from confluent-kafka's serializers, in each format that uses the Schema Registry."""

import ssl
import subprocess
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness.registry import SchemaRegistry
from streamlogit.errors import InputError
from streamlogit.serde.codecs import create_codec
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import (
    REJECTION_CAUSES,
    SCHEMA_HEADER,
    RecordDecoder,
    RegistryUnavailableError,
)
from tests.support.serde import (
    create_config,
    describe_events,
    hash_key,
    parse_via_dicts,
    run_decoder,
)
from tests.support.serializers import Payment, serialize_records

ROWS = [{"id": "a", "amount": 1.5, "label": True}, {"id": "b", "amount": 0.0, "label": False}]
FEATURES = {
    "numbers": ["n", "total", "extra.risk"],
    "categories": ["c", "tags.shop"],
    "entities": ["card.number"],
    "derived": {"total": "sum(prices)"},
}
PAYMENT = {
    "id": 7,
    "time": datetime(2026, 3, 4, 5, 6, 7, 250_000, UTC),
    "amount": {"value": b"\x04\xd2", "scale": 2},
    "n": {"value": 0.0},
    "c": "SHOP",
    "card": {"number": "4000"},
    "prices": [1, 2.5],
    "extra": {"risk": 3, "notes": [None, {"a": True}]},
    "tags": {"shop": "s1"},
}
PLAIN_PAYMENT = PAYMENT | {"time": 1772600767.25, "amount": 12.34, "n": 0}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def create_registry_config(registry, wire_format, **options):
    kafka = {"schema_registry": registry.url, "events": "events"} | options.pop("kafka", {})
    return create_config(wire_format, kafka=kafka, **options)


@pytest.mark.parametrize("wire_format", ["avro", "protobuf", "json"])
@pytest.mark.parametrize("location", ["id prefix", "guid prefix", "header"])
def test_events_and_labels_are_decoded_wherever_the_schema_id_is(registry, wire_format, location):
    decoder = RecordDecoder(create_registry_config(registry, wire_format))
    records = serialize_records(registry, wire_format, "events", ROWS, location != "id prefix")
    values = [value for value, _ in records]
    headers = {row: dict(pairs)[SCHEMA_HEADER] for row, (_, pairs) in enumerate(records) if pairs}
    if location == "guid prefix":
        values = [headers.pop(row) + value for row, value in enumerate(values)]
    headers = headers if decoder.reads_schema_header else {}
    frames = build_framed_array(values)
    decoded = decoder.decode_events(frames, [], np.full(2, np.nan), headers)
    assert describe_events(decoded) == parse_via_dicts(ROWS)
    labels = decoder.decode_labels(frames, headers).labels
    assert labels.ids.tolist() == [hash_key(b"a"), hash_key(b"b")]
    assert labels.labels.tolist() == [1, 0]


def test_framed_json_is_decoded_beside_an_invalid_record():
    values = [b'\0\0\0\0\1{"id": 1, "n": NaN}', b"\0\0\0", b"\1" + b"{" * 16 + b'{"id": 2}']
    first, second = parse_via_dicts([{"id": 1}, {"id": 2}])
    decoded = run_decoder(RecordDecoder(create_config()), values)
    assert describe_events(decoded) == [first, "malformed", second]


def test_protobuf_types_are_converted(registry):
    records = serialize_records(registry, "protobuf", "events", [Payment(**PAYMENT), Payment()])
    decoder = RecordDecoder(create_registry_config(registry, "protobuf", features=FEATURES))
    expected = [PLAIN_PAYMENT, {"id": 0, "c": "WEB", "prices": []}]
    decoded = run_decoder(decoder, [value for value, _ in records])
    assert describe_events(decoded) == parse_via_dicts(expected, features=FEATURES)


def test_protobuf_encoder_writes_what_the_serializer_writes(registry):
    ((expected, _),) = serialize_records(registry, "protobuf", "events", [Payment(**PAYMENT)])
    codec = create_codec(create_registry_config(registry, "protobuf"))
    row = PLAIN_PAYMENT | {"id": "7", "card": None, "card.number": 4000, "unknown": 1}
    value = codec.encode_event(row)
    assert value[:6] == expected[:6]
    assert Payment.FromString(value[6:]) == Payment(**PAYMENT)
    with pytest.raises(InputError, match="does not fit the schema of events-value"):
        codec.encode_event({"id": "seven"})


def test_invalid_protobuf_values_report_their_cause(registry):
    ((value, _),) = serialize_records(registry, "protobuf", "events", [Payment(**PAYMENT)])
    ((avro_value, _),) = serialize_records(registry, "avro", "other", ROWS[:1])
    decoder = RecordDecoder(create_registry_config(registry, "protobuf"))
    values = [b"{}", value[:5], value[:5] + b"\2\x10", value[:-3], avro_value]
    rejects = run_decoder(decoder, values).rejects
    assert [reject.cause for reject in rejects] == ["malformed"] * 4 + ["unknown_schema"]
    assert rejects[-1].detail.endswith("has the type AVRO, and kafka.format expects PROTOBUF")

    @given(st.integers(5, len(value)), st.integers(0, 4), st.binary(max_size=10))
    def check_corruption(offset, size, replacement):
        corrupted = value[:offset] + replacement + value[offset + size :]
        result, neighbor = describe_events(run_decoder(decoder, [corrupted, value]))
        assert isinstance(result, dict) or result in REJECTION_CAUSES
        assert neighbor["amount"] == 12.34

    check_corruption()


def test_ca_without_key_usage_is_accepted_and_the_host_name_is_verified(tmp_path):
    (tmp_path / "extensions").write_text("subjectAltName = IP:127.0.0.1")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem",
        f"req {new_key} -subj /CN=registry -keyout key.pem -out request.pem",
        "x509 -req -in request.pem -CA ca.pem -CAkey ca.key -extfile extensions -out server.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "key.pem")
    trusted = {"schema_registry_ca_file": str(tmp_path / "ca.pem")}
    with SchemaRegistry(context) as registry:

        def decode_value(kafka):
            decoder = RecordDecoder(create_registry_config(registry, "avro", kafka=kafka))
            return describe_events(run_decoder(decoder, [b"\0\0\0\0\1"]))

        assert decode_value(trusted) == ["unknown_schema"]
        wrong_host = {"schema_registry": registry.url.replace("127.0.0.1", "localhost")}
        for kafka in {}, trusted | wrong_host:
            with pytest.raises(RegistryUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
                decode_value(kafka)
