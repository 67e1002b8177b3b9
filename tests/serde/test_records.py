import gc
import json
import math
import struct
import tomllib
import weakref
from datetime import datetime
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamlogit import Detector
from streamlogit.config.service import KafkaConfig
from streamlogit.serde.codecs import CODECS
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import REJECTION_CAUSES, RecordDecoder
from streamlogit.serde.rejects import MAX_DEPTH, MAX_RECORD_BYTES
from tests.support.serde import (
    create_config,
    decode_values,
    describe_events,
    encode_json,
    hash_key,
    parse_via_dicts,
    parse_via_json,
    parse_via_msgpack,
    run_decoder,
)

ENCODERS = {"json": encode_json, "msgpack": msgspec.msgpack.encode}
VALID_EVENT = {
    "id": "a",
    "n": 1.5,
    "c": "x",
    "e": 70000,
    "t": "Hi",
    "time": "2026-03-04T05:06:07.5+01:00",
}
for_each_format = pytest.mark.parametrize("format", ENCODERS)


def decode_between_valid_records(value, format):
    """Decode `value` between two valid records, and assert that those are unaffected."""
    valid = ENCODERS[format](VALID_EVENT)
    before, result, after = describe_events(
        decode_values([valid, value, valid], create_config(format))
    )
    assert [before, after] == parse_via_dicts([VALID_EVENT, VALID_EVENT])
    return result


@for_each_format
def test_invalid_records_report_their_cause(format):
    complete = ENCODERS[format](VALID_EVENT)
    for value in b"\xc1", b"", complete[:20], complete[:-1], complete + complete:
        assert decode_between_valid_records(value, format) == "malformed"
    for record in [1, 2], "text", 7, None:
        assert decode_between_valid_records(ENCODERS[format](record), format) == "not_an_object"
    assert decode_between_valid_records(bytes(MAX_RECORD_BYTES + 1), format) == "too_large"


def test_nesting_limit_is_enforced():
    nested = 1
    for _ in range(MAX_DEPTH - 1):
        nested = {"x": nested}
    assert (
        decode_between_valid_records(encode_json({"id": 2**70, "x": nested}), "json")["id"]
        == b"%d" % 2**70
    )
    for key in b"x", b"n":
        deep = b'{"%s":%s}' % (key, b"[" * 1_000_000 + b"]" * 1_000_000)
        assert decode_between_valid_records(deep, "json") == "too_deep"
    deep_field = b"\xa1x" + b"\x91" * 100_000 + b"\x01"
    assert decode_between_valid_records(b"\x82\xa2id\x07" + deep_field, "msgpack")["id"] == b"7"
    assert decode_between_valid_records(b"\x81" + deep_field, "msgpack") == "no_fields"


@pytest.mark.parametrize("tag", [b"\xdf", b"\xdd", b"\xdb", b"\xc6", b"\xc9"])
def test_length_beyond_the_record_is_rejected(tag):
    for prefix in b"", b"\x81\xa1n", b"\x81":
        assert decode_between_valid_records(prefix + tag + b"\xff" * 4, "msgpack") == "malformed"


def test_nonstandard_json_is_accepted():
    for number in b"NaN", b"Infinity", b"-Infinity", b"1e999":
        assert decode_between_valid_records(b'{"id":1,"n":%s}' % number, "json")["numbers"] == [
            None
        ]
    assert decode_between_valid_records(b'\xef\xbb\xbf{"n": 2}\r\n', "json")["numbers"] == [2]
    assert decode_between_valid_records(b'{"t": "A\\ud83d"}', "json")["texts"] == [b"a?"]


@pytest.mark.parametrize("key", [b"c", b"unknown"])
@pytest.mark.parametrize(
    ("first", "second"),
    [(b'"}', b'{"}'), (b"[{}", b"{}]}"), (b"[{},", b"{}]}"), (b'"\\}', b'{"}'), (b"", b"{}}")],
)
def test_malformed_json_records_are_not_parsed_jointly(key, first, second):
    values = [b'{"%s":%s' % (key, first), second, b"{}{}"]
    assert describe_events(decode_values(values, create_config())) == ["malformed"] * 3


def test_json_keys_may_change_their_order():
    decoder, rows = (
        RecordDecoder(create_config()),
        [VALID_EVENT, dict(reversed(VALID_EVENT.items())), {"n": 2}],
    )
    for row in rows:
        assert describe_events(
            run_decoder(decoder, [encode_json(row) + b"\n"] * 2)
        ) == parse_via_dicts([row, row])


def test_every_msgpack_encoding_is_decoded():
    def decode_field(name, packed):
        return decode_between_valid_records(
            b"\x81" + msgspec.msgpack.encode(name) + packed, "msgpack"
        )

    for tag, code in zip(b"\xca\xcb\xcc\xcd\xce\xcf\xd0\xd1\xd2\xd3", "fdBHIQbhiq", strict=True):
        number = 100 if code.isupper() else -100
        assert decode_field("n", struct.pack(f">B{code}", tag, number))["numbers"] == [number]
    for header in b"\xd9\1", b"\xda\0\1", b"\xdb\0\0\0\1", b"\xc4\1", b"\xc5\0\1", b"\xc6\0\0\0\1":
        assert decode_field("c", header + b"x")["categories"] == [b"x"]
    for text in "2026-03-04T05:06:07Z", "2026-03-04T05:06:07.25Z", "1960-03-04T05:06:07.25Z":
        timestamp = datetime.fromisoformat(text)
        assert (
            decode_field("time", msgspec.msgpack.encode(timestamp))["time"] == timestamp.timestamp()
        )
    assert decode_field("id", b"\xd5\x49{}") == "bad_id"


members = st.recursive(
    st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 9), inner),
    max_leaves=20,
)


@given(members)
def test_unknown_msgpack_fields_are_skipped(member):
    assert parse_via_msgpack([{"other": member, 5: member, **VALID_EVENT}]) == parse_via_dicts(
        [VALID_EVENT]
    )


@for_each_format
@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 110), st.integers(0, 4), st.binary(max_size=4))))
def test_corruption_affects_only_its_own_record(format, edits):
    value = bytearray(ENCODERS[format](VALID_EVENT))
    for index, length, replacement in edits[:3]:
        value[index : index + length] = replacement
    result = decode_between_valid_records(bytes(value), format)
    if isinstance(result, dict):
        result["id"].decode()
    else:
        assert result in REJECTION_CAUSES


@for_each_format
@pytest.mark.parametrize("invalid", [b"\xc1", {"n": "many"}, {"time": "soon"}, {"label": "maybe"}])
def test_invalid_record_does_not_retain_its_batch(format, invalid):
    decoder = RecordDecoder(create_config(format))
    decoder.warm_up()
    values = build_framed_array(
        [invalid if isinstance(invalid, bytes) else ENCODERS[format](invalid)]
    )
    buffer = weakref.ref(values.data)
    gc.disable()  # The daemon rarely runs the cyclic garbage collector.
    try:
        assert decoder.decode_events(values, [], np.zeros(1)).rejects
        del values
        assert buffer() is None
    finally:
        gc.enable()


def test_rejection_names_the_field_and_the_value_in_one_line():
    config = create_config(model={"classes": ["a", "b"]})
    rejects = decode_values(
        [encode_json({"label": "c\nd"}), encode_json({"n": "x" * 999})], config
    ).rejects
    assert rejects[0].detail == '"label" is "c\\nd", which is not one of the classes'
    assert rejects[1].detail.startswith('"n" is "xx') and len(rejects[1].detail) < 120


@for_each_format
def test_kafka_timestamp_is_the_arrival_time(format):
    values = [ENCODERS[format](row) for row in ({"time": 5}, [], {"n": 1}, {"time": None})]
    arguments = build_framed_array(values), [None] * 4, np.array([1.0, 2.0, 3.0, 4.0])
    events = RecordDecoder(create_config(format)).decode_events(*arguments).events
    np.testing.assert_array_equal(events.times, [5, np.nan, np.nan])
    assert events.arrival_times.tolist() == [1, 3, 4]


@for_each_format
def test_empty_batch_is_decoded(format):
    decoder = RecordDecoder(create_config(format, {"email": "raw", "text": ["t"]}))
    decoder.warm_up()
    assert (
        decoder.decode_events(build_framed_array([]), [], np.empty(0)).events.row_count
        == decoder.decode_labels(build_framed_array([])).labels.row_count
        == 0
    )


def test_wide_batch_is_decoded():
    names = [f"f{index}" for index in range(300)]
    table = np.random.default_rng(0).normal(size=(300, 300))
    rows = [dict(zip(names, row, strict=True)) for row in table.tolist()]
    for parse in parse_via_json, parse_via_msgpack:
        events = parse(rows, features={"numbers": names[::-1]})
        assert [event["numbers"] for event in events] == table[:, ::-1].tolist()


def test_non_utf8_mail_is_identical_in_every_format():
    raw = b"From: a@b.example\nContent-Type: text/plain; charset=latin-1\n\n\xe9t\xe9"
    features = {"email": "raw", "entities": ["raw.sender_domain"]}
    (expected,) = parse_via_dicts([{"id": "k", "raw": raw}], features=features)
    assert "été".encode() in expected["texts"]
    escaped = json.dumps({"id": "k", "raw": raw.decode(errors="surrogateescape")}).encode()
    as_string = b"\x82\xa2id\xa1k\xa3raw\xd9" + bytes([len(raw)]) + raw
    assert describe_events(decode_values([escaped], create_config("json", features))) == [expected]
    assert describe_events(decode_values([as_string], create_config("msgpack", features))) == [
        expected
    ]
    decoder = RecordDecoder(create_config("email", features))
    events = describe_events(
        decoder.decode_events(
            build_framed_array([raw, b"\xff", b""]), [b"k", None, b"\xff"], np.full(3, math.nan)
        )
    )
    assert events[0] == expected
    assert [event["id"] for event in events[1:]] == [b"", b"ff"]


@pytest.mark.parametrize("format", ["json", "msgpack", "email"])
def test_labels_are_parsed(format):
    rows = [
        {"id": 7, "label": "Fraud", "time": "1970-01-01T00:01:00Z"},
        {"id": "7", "label": 0},
        {"label": 1},
        {"id": 7},
        {"id": 7, "label": "perhaps"},
        {"id": "chargeback", "payment": {"id": 8}, "is_fraud": True},
    ]
    config = create_config(format, events={"id": "payment.id", "label": "is_fraud"})
    values = [ENCODERS.get(format, encode_json)(row) for row in rows]
    labels, indexes, rejects = RecordDecoder(config).decode_labels(build_framed_array(values))
    assert indexes.tolist() == [0, 1, 5]
    assert labels.ids.tolist() == [hash_key(b"7"), hash_key(b"7"), hash_key(b"8")]
    assert labels.labels.tolist() == [1, 0, 1]
    np.testing.assert_array_equal(labels.times, [60, np.nan, np.nan])
    assert [reject.cause for reject in rejects] == ["bad_id", "bad_label", "bad_label"]


def test_every_configurable_format_has_a_codec():
    assert set(get_args(get_type_hints(KafkaConfig)["format"])) == set(CODECS)


@for_each_format
def test_record_with_no_configured_key_is_rejected_with_its_keys(format):
    rows = [{"schema": {}, "payload": {"id": "e1", "n": 5}}, {}, {"id": None}, {"a": {"b": None}}]
    config = create_config(format, {"numbers": ["n", "a.b"]})
    decoded = decode_values(list(map(ENCODERS[format], rows)), config)
    assert decoded.indexes.tolist() == [2, 3]
    assert [reject.cause for reject in decoded.rejects] == ["no_fields"] * 2
    assert decoded.rejects[0].detail.startswith('has the keys ["schema", "payload"] and none')


def test_label_fields_can_be_named_apart_from_the_event_fields():
    labels = {"id": "data.charge", "label": "reason", "time": "created"}
    rows = [
        {"id": "dp_1", "data": {"charge": "ch_1"}, "reason": "fraudulent", "created": 60},
        {"id": "dp_2", "reason": "fraudulent", "time": "unrelated"},
    ]
    decoder = RecordDecoder(create_config(labels=labels))
    batch, _, (reject,) = decoder.decode_labels(build_framed_array(list(map(encode_json, rows))))
    assert (batch.ids[0], batch.labels[0], batch.times[0]) == (hash_key(b"ch_1"), 1, 60)
    assert reject.detail == '"data.charge" is missing'
    detector = Detector({"name": "test", "features": {"numbers": ["n"]}, "labels": labels})
    detector.decide([{"id": "ch_1", "n": 1}, {"id": "ch_2", "n": 2}])
    detector.label_many([rows[0] | {"created": None}])
    detector.label("ch_2", "fraud")
    assert detector.stats().labels["matched"] == 2


def test_documented_debezium_config_reads_change_events():
    page = (Path(__file__).parents[2] / "docs/messages.md").read_text()
    block = page.partition("## Kafka Connect and Debezium")[2].split("```")[1]
    config = create_config(**tomllib.loads(block.removeprefix("toml")))
    row = {"id": 7, "amount": "BNI=", "paid_on": 20516, "signed_up_on": 20514, "country": "DE"}
    changes = [("c", row), ("u", row), ("d", None)]
    values = [
        encode_json({"schema": {}, "payload": {"op": operation, "after": after}})
        for operation, after in changes
    ]
    event, *others = describe_events(decode_values(values, config))
    assert (event["id"], event["time"], event["numbers"]) == (b"7", 20516 * 86400, [12.34, 2])
    assert others == ["filtered"] * 2
