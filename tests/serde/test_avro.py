import base64
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.harness.registry import SchemaRegistry, build_record_schema
from streamlogit.errors import InputError
from streamlogit.serde.codecs import create_codec, schema_registry
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import REJECTION_CAUSES, RecordDecoder, RegistryUnavailableError
from tests.support.serde import (
    create_config,
    describe_events,
    hash_key,
    parse_via_dicts,
    run_decoder,
)

PAYMENT = build_record_schema(
    "Payment",
    id="long",
    time={"type": "long", "logicalType": "timestamp-millis"},
    amount={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
    n=["null", "double"],
    c={"type": "enum", "name": "Channel", "symbols": ["web", "shop"]},
    t="string",
)
ROW = {
    "id": 7,
    "time": datetime(2026, 3, 4, 5, 6, 7, 123000, UTC),
    "amount": Decimal("12.30"),
    "n": None,
    "c": "shop",
    "t": "Hello",
}
PLAIN_ROW = {"id": 7, "time": 1772600767123, "amount": 12.3, "c": "shop", "t": "hello"}


@pytest.fixture
def registry():
    with SchemaRegistry() as registry:
        yield registry


def create_decoder(registry, **kafka):
    return RecordDecoder(create_config("avro", kafka={"schema_registry": registry.url, **kafka}))


def test_schemas_are_cached_and_can_evolve(registry):
    old = registry.register_schema(PAYMENT)
    new = registry.register_schema(
        build_record_schema("Payment", e="string", unused="int", id="string")
    )
    added = {"e": "card", "unused": 1, "id": "x"}
    values = [registry.encode_value(old, ROW), registry.encode_value(new, added)] * 3
    decoder = create_decoder(registry)
    assert describe_events(run_decoder(decoder, values)) == parse_via_dicts([PLAIN_ROW, added] * 3)
    assert registry.request_count == 2
    registry.stop()
    assert not run_decoder(decoder, values).rejects


def test_union_of_referenced_schemas_is_decoded(registry):
    refund = build_record_schema("Refund", id="string")
    references = [registry.register_schema(PAYMENT), registry.register_schema(refund)]
    union = registry.register_schema(["Payment", "Refund"], references)
    values = [registry.encode_value(union, row, [PAYMENT, refund]) for row in (ROW, {"id": "r"})]
    assert describe_events(run_decoder(create_decoder(registry), values)) == parse_via_dicts(
        [PLAIN_ROW, {"id": "r"}]
    )


def test_encoder_uses_the_latest_schema_of_the_subject(registry):
    inner = build_record_schema("Inner", n="int")
    outer = build_record_schema("Outer", id="string", inner="Inner")
    registry.register_schema(outer, [registry.register_schema(inner)], subject="events-value")
    kafka = {"schema_registry": registry.url, "events": "events", "labels": "other"}
    codec = create_codec(create_config("avro", kafka=kafka, labels={"unlabelled": "ignore"}))
    value = codec.encode_event({"id": "x", "inner": {"n": 1}})
    decoded = describe_events(run_decoder(create_decoder(registry), [value]))
    assert decoded == parse_via_dicts([{"id": "x"}])
    with pytest.raises(InputError, match="other-value"):
        codec.encode_label({"id": "x"})


def test_labels_are_parsed(registry):
    schema = registry.register_schema(build_record_schema("Label", id="long", label="boolean"))
    labels = (
        create_decoder(registry)
        .decode_labels(
            build_framed_array([registry.encode_value(schema, {"id": 7, "label": True})])
        )
        .labels
    )
    assert (labels.ids.tolist(), labels.labels.tolist()) == ([hash_key(b"7")], [1])


@pytest.mark.parametrize("status", [401, 404, 429, 500, 503])
def test_registry_error_rejects_no_record(registry, status):
    values = [registry.encode_value(registry.register_schema(PAYMENT), ROW)]
    decoder = create_decoder(registry)
    registry.error_status = status
    with pytest.raises(RegistryUnavailableError, match=f"HTTP {status}"):
        run_decoder(decoder, values)
    registry.error_status = None
    assert describe_events(run_decoder(decoder, values)) == parse_via_dicts([PLAIN_ROW])


def test_unreachable_registry_rejects_no_record(registry):
    values = [registry.encode_value(registry.register_schema(PAYMENT), ROW)]
    registry.stop()
    with pytest.raises(RegistryUnavailableError, match="did not answer"):
        run_decoder(create_decoder(registry), values)


def test_credentials_are_sent(registry):
    values = [registry.encode_value(registry.register_schema(PAYMENT), ROW)]
    registry.authorization = "Basic " + base64.b64encode(b"ann:se:cret").decode()
    credentials = {"schema_registry_username": "ann", "schema_registry_password": "se:cret"}
    assert not run_decoder(create_decoder(registry, **credentials), values).rejects


def test_errors_name_the_invalid_setting(registry, tmp_path):
    with pytest.raises(InputError, match="schema_registry"):
        RecordDecoder(create_config("avro", kafka={"schema_registry": "registry:8081"}))
    with pytest.raises(InputError, match="schema_registry_ca_file"):
        create_decoder(registry, schema_registry_ca_file=str(tmp_path / "absent.pem"))


def test_unknown_schema_is_cached_until_its_ttl(registry, monkeypatch):
    value = registry.encode_value(1, ROW, PAYMENT)
    decoder = create_decoder(registry)
    assert describe_events(run_decoder(decoder, [value] * 50)) == ["unknown_schema"] * 50
    assert registry.request_count == 1

    monkeypatch.setattr(schema_registry, "FAILURE_TTL_SECONDS", 0)
    decoder = create_decoder(registry)
    assert run_decoder(decoder, [value]).rejects
    registry.register_schema(PAYMENT)
    assert not run_decoder(decoder, [value]).rejects


def test_invalid_records_report_their_cause(registry):
    complete = registry.encode_value(registry.register_schema(PAYMENT), ROW)
    chain = registry.register_schema(build_record_schema("Link", next=["null", "Link"]))
    registry.responses["/schemas/ids/9"] = {"schema": "message A {}", "schemaType": "PROTOBUF"}
    causes = {
        b"": "malformed",
        b'{"id": 1}': "malformed",
        complete[:-2]: "malformed",
        complete + b"\0": "malformed",
        registry.encode_value(registry.register_schema("string"), "text"): "not_an_object",
        b"\0\0\0\0\x09": "unknown_schema",
        b"\0" + chain.to_bytes(4) + b"\2" * 1_000_000 + b"\0": "too_deep",
    }
    assert describe_events(run_decoder(create_decoder(registry), list(causes))) == list(
        causes.values()
    )


@pytest.mark.parametrize("items", ["null", build_record_schema("Nulls", a="null")])
def test_unbounded_array_of_empty_items_is_rejected(registry, items):
    lists = ["null", {"type": "array", "items": items}]
    schema = registry.register_schema(build_record_schema("Event", id="long", unused=lists))
    empty = registry.encode_value(schema, {"id": 7, "unused": []})
    unbounded = empty[:-1] + b"\xfe" + b"\xff" * 8 + b"\1\0"
    decoded = describe_events(run_decoder(create_decoder(registry), [unbounded, empty]))
    assert decoded == ["malformed", *parse_via_dicts([{"id": 7}])]


def test_oversized_decimal_is_rejected(registry):
    schema = registry.register_schema(
        build_record_schema("Event", amount=PAYMENT["fields"][2]["type"])
    )
    value = registry.encode_value(schema, {"amount": b"\1" * 900_000})
    assert describe_events(run_decoder(create_decoder(registry), [value])) == ["bad_number"]


def test_recursive_types_are_read(registry):
    color = {"type": "enum", "name": "Color", "symbols": ["red"]}
    children = {"type": "array", "items": "Tree"}
    tree = build_record_schema("Tree", c=color, left=["null", "Tree"], more=children, e="Color")
    schema = registry.register_schema(tree | {"namespace": "com.example"})
    row = None
    for _ in range(60):
        row = {"c": "red", "left": row, "more": [], "e": "red"}
    decoded = describe_events(
        run_decoder(create_decoder(registry), [registry.encode_value(schema, row)])
    )
    assert decoded == parse_via_dicts([{"c": "red", "e": "red"}])


def test_corruption_affects_only_its_own_record(registry):
    complete = registry.encode_value(registry.register_schema(PAYMENT), ROW)
    decoder = create_decoder(registry)

    @given(st.integers(5, len(complete)), st.integers(0, 4), st.binary(max_size=10))
    def check_corruption(index, length, replacement):
        corrupted = complete[:index] + replacement + complete[index + length :]
        result, after = describe_events(run_decoder(decoder, [corrupted, complete]))
        assert isinstance(result, dict) or result in REJECTION_CAUSES
        assert [after] == parse_via_dicts([PLAIN_ROW])

    check_corruption()


def encode_with_schema(registry, field_types, row):
    """Encode `row` with the underlying types of `field_types`, which the registry is given."""
    schema_id = registry.register_schema(build_record_schema("Event", **field_types))
    plain_types = {name: field_type["type"] for name, field_type in field_types.items()}
    return registry.encode_value(schema_id, row, build_record_schema("Event", **plain_types))


def test_invalid_default_is_ignored(registry):
    schema = build_record_schema("Event", id="long", c="string")
    value = registry.encode_value(1, {"id": 7, "c": "x"}, schema)
    schema["fields"][1]["default"] = None
    registry.register_schema(schema)
    decoded = describe_events(run_decoder(create_decoder(registry), [value]))
    assert decoded == parse_via_dicts([{"id": 7, "c": "x"}])


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        ({"type": "bytes", "logicalType": "decimal", "precision": 1, "scale": 5}, b"\1"),
        ({"type": "bytes", "logicalType": "decimal", "scale": "two"}, b"\1"),
        ({"type": "string", "logicalType": "decimal"}, "1.5"),
        ({"type": "string", "logicalType": 7}, "text"),
        ({"type": "long", "logicalType": "timestamp-millis"}, 2**63 - 1),
        ({"type": "long", "logicalType": "local-timestamp-micros"}, -(2**63)),
        ({"type": "int", "logicalType": "date"}, 2**31 - 1),
        ({"type": "int", "logicalType": "time-millis"}, -1),
        ({"type": "string", "logicalType": "uuid"}, ""),
    ],
)
def test_invalid_logical_value_in_an_unused_field_is_ignored(registry, field_type, value):
    field_types = {"id": {"type": "long"}, "unused": field_type}
    encoded = encode_with_schema(registry, field_types, {"id": 7, "unused": value})
    decoded = describe_events(run_decoder(create_decoder(registry), [encoded]))
    assert decoded == parse_via_dicts([{"id": 7}])


def test_debezium_dates_and_decimals_are_converted(registry):
    amount = build_record_schema("VariableScaleDecimal", scale="int", value="bytes")
    amount["connect.name"] = "io.debezium.data.VariableScaleDecimal"
    date = {"type": "int", "connect.name": "io.debezium.time.Date"}
    schema_id = registry.register_schema(
        build_record_schema("Row", time=["null", date], n=date, amount=amount)
    )
    row = {"time": 20516, "n": 20516, "amount": {"scale": 2, "value": b"\xfb\x2e"}}
    decoded = run_decoder(create_decoder(registry), [registry.encode_value(schema_id, row)])
    expected = {"time": "2026-03-04", "n": 20516, "amount": -12.34}
    assert describe_events(decoded) == parse_via_dicts([expected])
