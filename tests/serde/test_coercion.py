"""A value is coerced identically through every input interface."""

import math
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.engine.batch import ALLOW, BLOCK, MAX_CATEGORY_BYTES, NO_ACTION, NO_LABEL, REVIEW
from streamlogit.serde.objects import parse_event_dicts
from streamlogit.serde.rejects import MAX_ID_BYTES
from tests.support.serde import (
    PARSERS,
    create_config,
    hash_key,
    parse_via_dicts,
    parse_via_json,
    parse_via_msgpack,
)

SECONDS = 1772600767  # 2026-03-04T05:06:07Z
MAIL = "From: Ann <ann@Example.ORG>\nSubject: Cheap Pills\n\nBuy now"


def parse_event(row, parsers=PARSERS, **options):
    first, *others = (parse([row], **options)[0] for parse in parsers)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize(
    ("value", "number"),
    [
        *[(value, 7.0) for value in (7, 7.0, "7", "7.", "+7.00", " 7 ", "0.7e1", "007")],
        *[(value, 1.0) for value in (True, "true", " TRUE")],
        *[(value, None) for value in (None, math.nan, math.inf, -math.inf)],
        *[(value, None) for value in ("", " ", "NaN", "NA", "null", "-inf", "1e999")],
        *[(False, 0.0), ("-.5", -0.5), (5e19, 5e19), (1e-30, 1e-30), (-1, -1.0)],
        ("0.12345678901234567", 0.12345678901234567),
        ("9999999999999999999", 1e19),
    ],
)
def test_numbers_are_coerced(value, number):
    event = parse_event({"n": value, "amount": value})
    assert event["numbers"] == [number]
    assert event["amount"] == number


@pytest.mark.parametrize("value", ["abc", "1,5", "-", ".", "1.2.3", "1_000", [1], {"a": 1}])
def test_non_numeric_values_are_rejected(value):
    assert parse_event({"n": value}) == "bad_number"


@given(st.from_regex(r"[-+]?[0-9]{1,20}(\.[0-9]{0,20})?", fullmatch=True))
def test_decimals_are_rounded_correctly(text):
    assert parse_event({"n": text})["numbers"] == [float(text)]


@pytest.mark.parametrize(
    ("value", "key"),
    [
        *[(value, b"7") for value in (7, 7.0, "7", "7.0")],
        *[(value, b"true") for value in (True, "true", "True", "TRUE")],
        *[(value, "Köln".encode()) for value in ("K\u00f6ln", "Ko\u0308ln")],
        *[(value, b"") for value in (None, "", math.nan)],
        *[(False, b"false"), ("007", b"007"), ("NA", b"NA"), ("v1.0", b"v1.0"), (7.5, b"7.5")],
        *[(-(2**63), b"-9223372036854775808"), (1e20, b"1" + b"0" * 20), ("é", "é".encode())],
    ],
)
def test_categories_and_entities_are_normalized(value, key):
    event = parse_event({"c": value, "e": value})
    assert event["categories"] == [key]
    assert event["entities"] == [hash_key(key)]


def test_long_category_is_truncated_at_a_character_boundary_and_long_entity_is_not():
    key = "a" + "€" * 100
    event = parse_event({"c": key, "e": key})
    assert event["categories"] == [key.encode()[: MAX_CATEGORY_BYTES - 1]]
    assert event["entities"] == [hash_key(key.encode())]


@pytest.mark.parametrize(
    ("value", "text", "numeric"),
    [
        *[(7, "7", True), (7.0, "7", True), ("7", "7", False), ("007", "007", False)],
        *[(-1, "-1", True), (0, "0", True), (1.5, "1.5", False), ("né", "né", False)],
        *[(None, "", False), ("x" * MAX_ID_BYTES, "x" * MAX_ID_BYTES, False)],
    ],
)
def test_ids_are_coerced(value, text, numeric):
    event = parse_event({"id": value})
    assert (event["id"], event["numeric_id"]) == (text.encode(), numeric)


@pytest.mark.parametrize("number", [2**63, 2**64 - 1, 2**64, -(2**63) - 1, 10**100])
def test_integers_beyond_64_bits_are_preserved(number):
    parsers = [parse_via_json, parse_via_dicts, *[parse_via_msgpack] * (0 < number < 2**64)]
    event = parse_event({"id": number, "c": number, "e": number, "n": number}, parsers)
    assert [event["id"]] == event["categories"] == [b"%d" % number]
    assert event["entities"] == [hash_key(b"%d" % number)]
    assert event["numbers"] == [float(number)]
    assert event["numeric_id"]


@pytest.mark.parametrize("value", [True, [1], "x" * (MAX_ID_BYTES + 1)])
def test_invalid_ids_are_rejected(value):
    assert parse_event({"id": value}) == "bad_id"


def test_binary_id_is_hex_encoded():
    assert parse_event({"id": b"\xff\x00"}, PARSERS[1:])["id"] == b"ff00"


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(SECONDS * 1000**power, SECONDS) for power in range(4)],
        *[(str(SECONDS * 1000**power), SECONDS) for power in range(4)],
        *[(f"2026-03-04T05:06:07{zone}", SECONDS) for zone in ("", "Z", "z", "-00:00", " UTC")],
        *[(f"2026-03-04 06:06:07{zone}", SECONDS) for zone in ("+01", "+0100", "+01:00")],
        *[("2026-03-04T05:06Z", SECONDS - 7), ("20260304T050607Z", SECONDS)],
        *[("2026-03-04T05:06:06.9999996Z", SECONDS), ("2016-12-31T23:59:60Z", 1483228800)],
        *[("1970-01-02", 86400), ("2024-02-29", 1709164800), (0, 0), (1.5, 1.5)],
        *[("20260304", SECONDS - 18367), ("20260230", 20260230), (20260304, 20260304)],
        *[([2026, 3, 4, 5, 6, 7], SECONDS), ([2026, 3, 4, 5, 6, 7, 250_000_000], SECONDS + 0.25)],
        *[([2026, 3, 4], SECONDS - 18367), ("2026-03-04T05:06:07Z[UTC]", SECONDS)],
        *[(f"2026-03-04T14:06:07{zone}[Asia/Tokyo]", SECONDS) for zone in ("+09:00", "")],
        *[(value, None) for value in (None, "", "NaT", math.inf, 1e300)],
    ],
)
def test_times_are_coerced(value, seconds):
    assert parse_event({"time": value})["time"] == seconds


@pytest.mark.parametrize(
    "value",
    [
        "03/04/2026",
        "2026-02-29",
        "2026-04-31",
        "2026-13-01",
        "2026-03-04T25:00",
        True,
        [2026, 3],
        [2026, 2, 30],
        ["2026"],
        "2026-03-04T05:06[No/Zone]",
        "2026-03-04T05:06]",
    ],
)
def test_invalid_times_are_rejected(value):
    assert parse_event({"time": value}) == "bad_time"


@given(st.datetimes(datetime(1974, 1, 1), datetime(2100, 1, 1)), st.integers(-1439, 1439))
def test_all_time_representations_give_the_same_float(naive, minutes):
    timestamp = naive.replace(tzinfo=UTC)
    microseconds = (timestamp - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
    seconds = microseconds / 1e6
    zoned = timestamp.astimezone(timezone(timedelta(minutes=minutes))).isoformat()
    for value in naive, timestamp, zoned, seconds, repr(seconds), microseconds / 1e3, microseconds:
        assert parse_event({"time": value})["time"] == seconds


@pytest.mark.parametrize(
    ("label", "values"),
    [
        (
            1,
            [
                1,
                1.0,
                "1",
                "1.0",
                True,
                "TRUE",
                "Spam",
                " fraud ",
                "YES",
                "t",
                "Chargeback",
                "1.000",
            ],
        ),
        (0, [0, 0.0, "0", "0.0", False, "False", "HAM", "legit", "no", "F", "0E-18"]),
        (NO_LABEL, [None, "", math.nan, "NA"]),
    ],
)
def test_binary_labels_are_coerced(label, values):
    assert {parse_event({"label": value})["label"] for value in values} == {label}


@pytest.mark.parametrize("value", [2, -1, 0.5, "maybe", [1]])
def test_invalid_labels_are_rejected(value):
    assert parse_event({"label": value}) == "bad_label"


@pytest.mark.parametrize(
    ("value", "action"),
    [("allow", ALLOW), ("Review", REVIEW), (" BLOCK ", BLOCK), (None, NO_ACTION), ("", NO_ACTION)],
)
def test_actions_are_coerced(value, action):
    assert parse_event({"taken": value}, events={"action": "taken"})["action"] == action


@pytest.mark.parametrize("value", ["deny", 2, True, ["block"]])
def test_invalid_actions_are_rejected(value):
    assert parse_event({"taken": value}, events={"action": "taken"}) == "bad_action"
    assert parse_event({"id": 1, "action": value})["action"] == NO_ACTION


def test_classes_are_matched_by_name_and_not_by_index():
    model = {"classes": ["Straße", "none", "5"]}
    for value, label in ("STRASSE", 0), ("straße", 0), ("None", 1), (5, 2), (5.0, 2), ("5.0", 2):
        assert parse_event({"label": value}, model=model)["label"] == label
    assert parse_event({"label": 1}, model=model) == "bad_label"


@pytest.mark.parametrize("name", ["txn_date", "order.createdDate", "DAY"])
def test_date_field_does_not_read_days_as_seconds(name):
    options = {"events": {"time": name}}
    for value in 20516, "20516", 46085.5:
        assert parse_event({name: value}, **options) == "bad_time"
    for value in 20260304, "2026-03-04", SECONDS - 18367:
        assert parse_event({name: value}, **options)["time"] == SECONDS - 18367
    assert parse_event({"time": 20516})["time"] == 20516


@pytest.mark.parametrize(
    ("row", "advice", "derived"),
    [
        ({"day": 20516, "amount": 12.34}, '"day" = "day * 86400"', {"day": "day * 86400"}),
        ({"day": "2026-03-04", "amount": "BNI="}, "decimal(", {"amount": "decimal(amount, 2)"}),
    ],
)
def test_rejection_advises_the_derived_field_that_reads_the_value(row, advice, derived):
    options = {"events": {"time": "day", "amount": "amount"}}
    (reject,) = parse_event_dicts([row], create_config(**options).settings).rejects
    assert advice in reject.detail and "[features.derived]" in reject.detail
    event = parse_event(row, features={"numbers": ["n"], "derived": derived}, **options)
    assert (event["time"], event["amount"]) == (SECONDS - 18367, 12.34)


def test_text_is_normalized():
    assert parse_event({"t": "  \uff28ello\u200b   World"})["texts"] == [b"hello world"]
    assert parse_event({"t": 42})["texts"] == [b"42"]
    assert parse_event({"t": ["a"]}) == "bad_text"


@pytest.mark.parametrize(
    ("row", "number"),
    [
        ({"a": {"b": {"c": 1}}}, 1),
        ({"a.b.c": 1}, 1),
        ({"a.b": {"c": 1}}, 1),
        ({"a": {"x": [{"b": 5}], "b.c": 1, "y": {"c": 6}}}, 1),
        ({"a": {"b": {"c": 2}}, "a.b.c": 1}, 1),
        ({"a.b.c": 1, "a": {"b": {"c": 2}}}, 1),
        ({"a": {"b": {"c": 1}}, "a.b.c": None}, 1),
        ({"a": None}, None),
        ({"a": {"b": 3}}, None),
        ({"a": [{"b": {"c": 3}}], "c": 3}, None),
    ],
)
def test_nested_fields_are_extracted(row, number):
    event = parse_event({**row, "z": 9}, features={"numbers": ["a.b.c", "z"]})
    assert event["numbers"] == [number, 9]


def test_one_field_can_have_several_roles():
    features = {role: ["amount"] for role in ("numbers", "categories", "entities", "text")}
    event = parse_event({"amount": "1e3"}, features=features)
    assert (event["amount"], event["numbers"]) == (1000, [1000])
    assert event["categories"] == event["texts"] == [b"1e3"]
    assert event["entities"] == [hash_key(b"1e3")]


def test_field_names_can_contain_any_character():
    names = ['a "b"', "back\\slash", "größe", "class", "field1", ".", "tab\t"]
    for name in names:
        assert parse_event({name: 1}, features={"numbers": [name]})["numbers"] == [1]


def test_mail_is_parsed_from_a_field():
    features = {
        "email": "raw",
        "text": ["t"],
        "entities": ["raw.sender_domain"],
        "categories": ["raw.sender_address"],
    }
    event = parse_event({"raw": MAIL, "t": "Hi"}, features=features)
    assert event["texts"][:2] == [b"hi", b"cheap pills"]
    assert event["entities"] == [hash_key(b"example.org")]
    assert event["categories"] == [b"ann@example.org"]
    assert parse_event({"raw": MAIL.encode(), "t": "Hi"}, PARSERS[1:], features=features) == event
    assert not any(parse_event({"id": 1}, features=features)["texts"])


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(max_size=30),
    st.text("0123456789.-+:TZe ", max_size=26),
)
fields = st.sampled_from(["id", "label", "time", "amount", "n", "c", "e", "t", "other"])


@given(st.lists(st.dictionaries(fields, scalars, max_size=4), max_size=8))
def test_all_parsers_agree_on_any_batch(rows):
    rows = [{"n": None} | row for row in rows]  # A Kafka record needs a configured key.
    first, *others = (parse(rows) for parse in PARSERS)
    assert len(first) == len(rows)
    assert others == [first] * len(others)


def test_location_fields_follow_the_numbers():
    features = {"numbers": ["lon", "n"], "entities": ["e"], "location": ["lat", "lon"]}
    assert parse_event({"lat": 1, "lon": "2", "n": 3}, features=features)["numbers"] == [2, 3, 1]
