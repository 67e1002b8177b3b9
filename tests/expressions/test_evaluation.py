"""Expressions give the same results through every input interface, and the same as Python."""

import base64
import math
import operator
import random
import re
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit import Detector
from streamlogit.errors import InputError
from streamlogit.serde.objects import parse_event_dicts
from streamlogit.serde.parsing.lists import MAX_LIST_ITEM_COUNT
from tests.support.serde import PARSERS, create_config, hash_key, parse_via_dicts

CART = [{"price": 2.5, "count": 2}, {"price": 10, "count": 1}, {"price": None, "count": 3}]
SECONDS = 1772600767  # Wednesday, 2026-03-04T05:06:07Z


def parse_rows(rows, parsers=PARSERS, **options):
    first, *others = (parse(rows, **options) for parse in parsers)
    assert others == [first] * len(others)
    return first


def evaluate_rows(text, rows, role="numbers", parsers=PARSERS):
    """Return the value of the expression `text` in `role` for each of `rows`, or a cause."""
    features = {role: ["x"], "derived": {"x": text}}
    events = parse_rows([{"id": 1, **row} for row in rows], parsers, features=features)
    return [event if isinstance(event, str) else event[role][0] for event in events]


@pytest.mark.parametrize(
    ("text", "row", "expected"),
    [
        ('a * {"usd": 0.01, "jpy": 0.5}[c]', {"a": "300", "c": "jpy"}, 150),
        ('a * {"usd": 0.01}[c]', {"a": 300, "c": "eur"}, None),
        ('{"usd": 2}.get(c, a)', {"a": 300, "c": "eur"}, 300),
        ("{5411: 1, -2.5: 7}[c]", {"c": "-2.50"}, 7),
        ("a + b", {"a": 1}, None),
        ("a / b", {"a": 1, "b": 0}, None),
        ("log(a) + sqrt(a)", {"a": -1}, None),
        ("a or 5", {}, 5),
        ("a or 5", {"a": 3}, 3),
        ("round(a, 1) + floor(a) + ceil(a) + int(-a) + abs(-a)", {"a": 1.75}, 5.55),
        ("min(a, 3, b) + max(a, b)", {"a": 5, "b": 4}, 8),
        ("x / 100", {"x": 250}, 2.5),
        ('field("Order Total") + h["x-n"]', {"Order Total": 1, "h": {"x-n": 2}}, 3),
        ("time - signup", {"time": SECONDS * 1000, "signup": "2026-03-04T05:00:07Z"}, 360),
        ("time - signup", {"time": "2026-03-04T05:06:07Z", "signup": SECONDS * 1000 - 500}, 0.5),
        ("b - a", {"a": "2026-03-04", "b": datetime(2026, 3, 5, tzinfo=UTC)}, 86400),
        ("timestamp(b) - a", {"a": SECONDS * 1000, "b": SECONDS * 1000 + 2000}, 2),
        ("hour(time) * 10 + weekday(time)", {"time": SECONDS}, 52),
        ("len(cart)", {"cart": CART}, 3),
        ("len(cart) + sum(cart.price)", {"cart": []}, 0),
        ("len(cart)", {}, None),
        ("len(name)", {"name": "[Köln]"}, 6),
        ("sum(a)", {"a": [1, 2.5, None]}, 3.5),
        ("sum(a)", {"a": "[1, 2.5]"}, 3.5),
        ("sum(order.cart.price)", {"order": {"cart": CART}}, 12.5),
        ("max(cart.price) - min(cart.price)", {"cart": CART}, 7.5),
        ("max(cart.price)", {"cart": []}, None),
        ("sum(i.price * i.count for i in cart)", {"cart": CART}, 15),
        ("sum(1 for i in cart if i.count > 1)", {"cart": CART}, 2),
        ("sum(sum(row) for row in a)", {"a": [[1, 2], [], [4]]}, 7),
        ("a * 2", {"a": "many"}, "bad_number"),
        ("a * 2 if b else 0", {"a": "many"}, 0),
        ("sum(a)", {"a": 5}, "bad_number"),
        ("sum(a)", {"a": ["many"]}, "bad_number"),
        ("time - a", {"time": 1, "a": "soon"}, "bad_time"),
    ],
)
def test_numeric_expressions(text, row, expected):
    assert evaluate_rows(text, [row]) == [expected]


@pytest.mark.parametrize(
    ("text", "row", "expected"),
    [
        ("a.country != b", {"a": {"country": "DE"}, "b": "FR"}, True),
        ("a != b", {"a": 7, "b": "7.0"}, False),
        *[(f"a {sign} b", {"a": 1}, False) for sign in ("==", "!=", "<", ">=", "in", "not in")],
        ('a == "True"', {"a": True}, True),
        ("a == True", {"a": "TRUE"}, True),
        ("id == 9007199254740993", {"id": 9007199254740992}, False),
        ("1 < a <= 2", {"a": 2}, True),
        ('a >= "2026-03-04"', {"a": SECONDS * 1000}, True),
        ('a in ("x", "y")', {"a": "y"}, True),
        ('a not in ["x", "y"]', {"a": "z"}, True),
        ('a not in ["x", "y"]', {}, False),
        ('"vip" in tags', {"tags": ["new", "vip"]}, True),
        ('"vip" not in tags', {"tags": ["vips"]}, True),
        ('"vip" in tags', {"tags": "a vip user"}, True),
        ("a is None", {"a": ""}, True),
        ("a is not None", {"a": {"b": 1}}, True),
        ("a + 1 is None", {}, True),
        *[("not a", {"a": value}, True) for value in (None, False, "false", 0, "0.0", [])],
        *[("not a", {"a": value}, False) for value in (True, "no", -1, [0])],
        ('a > 1 and (b == "x" or not c)', {"a": 2, "b": "y"}, True),
        ('a.startswith("ab") and endswith(a, "bc")', {"a": "abc"}, True),
        ("any(i.count > 2 for i in cart)", {"cart": CART}, True),
        ("all(i.price > 2 for i in cart)", {"cart": CART}, False),
    ],
)
def test_boolean_expressions(text, row, expected):
    assert evaluate_rows(text, [row], "categories") == [str(expected).lower().encode()]


@pytest.mark.parametrize(
    ("text", "row", "expected"),
    [
        ("domain(a)", {"a": 'Ann <"a@b"@Example.ORG>'}, "example.org"),
        ("domain(a)", {"a": "nobody"}, ""),
        ("a[:6]", {"a": 4000123412341234}, "400012"),
        ("a.upper() + lower(a)", {"a": "aZ-é"}, "AZ-éaz-é"),
        ('f"{a}:{b}"', {"a": "c1", "b": 7.0}, "c1:7"),
        ('a + ":" + b', {"a": "c1"}, ""),
        ('"high" if a > 5 else "low"', {"a": 9}, "high"),
        ('{"DE": "eu"}.get(a, "other")', {}, "other"),
        ('a or b or "none"', {"b": "x"}, "x"),
        ('None if a is None else a == "x"', {}, ""),
        ("a // 10", {"a": 75}, "7"),
    ],
)
def test_string_expressions(text, row, expected):
    assert evaluate_rows(text, [row], "categories") == [expected.encode()]


def test_derived_field_works_in_every_role():
    derived = {
        "key": 'shop + "-" + order',
        "when": "day * 86400",
        "usd": "cents / 100",
        "twice": "usd * 2",
        "fraud": 'state == "disputed"',
        "taken": '"block" if usd > 1 else None',
        "host": "domain(email)",
    }
    events = {"id": "key", "time": "when", "amount": "usd", "label": "fraud", "action": "taken"}
    features = {"numbers": ["twice"], "entities": ["host"], "text": ["host"], "derived": derived}
    row = {"shop": "s", "order": 7, "day": 2, "cents": 250, "state": "disputed", "email": "a@b.c"}
    (event,) = parse_rows([row], events=events, features=features)
    assert (event["id"], event["time"], event["amount"]) == (b"s-7", 172800, 2.5)
    assert (event["label"], event["action"], event["numbers"]) == (1, 2, [5])
    assert (event["entities"], event["texts"]) == ([hash_key(b"b.c")], [b"b.c"])


def test_filtered_records_are_not_validated():
    rows = [
        {"type": "charge", "n": 1},
        {"type": "refund", "n": "invalid", "id": True},
        {"type": "charge", "n": -1},
        {"type": "charge", "n": "invalid"},
        {"n": 1},
    ]
    first, *others = parse_rows(rows, events={"filter": 'type == "charge" and n > 0'})
    assert first["numbers"] == [1]
    assert others == ["filtered", "filtered", "bad_number", "filtered"]


def test_error_names_the_operand():
    config = create_config(features={"numbers": ["x"], "derived": {"x": "a + sum(cart.price)"}})
    rows = [{"a": "many"}, {"cart": [{"price": "free"}]}]
    assert [reject.detail for reject in parse_event_dicts(rows, config.settings).rejects] == [
        '"a" is "many", which is not a number',
        'in "cart", "item.price" is "free", which is not a number',
    ]


def test_long_lists_are_summed_up_to_the_limit():
    sizes = [MAX_LIST_ITEM_COUNT, 3, MAX_LIST_ITEM_COUNT + 1, MAX_LIST_ITEM_COUNT - 1]
    results = evaluate_rows("sum(a)", [{"a": [1] * size} for size in sizes], parsers=PARSERS[:1])
    assert results == [*sizes[:2], "too_large", sizes[3]]


def test_string_results_can_exceed_the_input_size():
    rows = [{"a": f"r{index}"} for index in range(500)]
    results = evaluate_rows(f'a + "{"x" * 150}"', rows, "categories", [parse_via_dicts])
    assert results == [row["a"].encode() + b"x" * 150 for row in rows]


@pytest.mark.parametrize(
    ("sign", "function"),
    {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}.items(),
)
def test_arithmetic_equals_python(sign, function):
    rng = random.Random(0)
    rows = [{"a": rng.uniform(-99, 99), "b": rng.choice([3, -7, rng.random()])} for _ in range(99)]
    expected = [getattr(operator, function)(row["a"], row["b"]) for row in rows]
    assert evaluate_rows(f"a {sign} b", rows, parsers=[parse_via_dicts]) == expected


@given(
    st.text("ab€", min_size=1), st.text("ab€", min_size=1), st.integers(-9, 9), st.integers(-9, 9)
)
def test_string_operations_equal_python(text, pattern, start, stop):
    derived = {"x": "a[i:j]", "y": "b in a", "z": "a.endswith(b)"}
    row = {"a": text[:50], "b": pattern, "i": start, "j": stop}
    (event,) = parse_via_dicts([row], features={"categories": list(derived), "derived": derived})
    tests = (str(test).lower() for test in (pattern in row["a"], row["a"].endswith(pattern)))
    assert event["categories"] == [value.encode() for value in (row["a"][start:stop], *tests)]


def test_powers_and_logarithms_approximate_python():
    bases, exponents = (1e-9, 0.3, 1, 10, 12345.6), (-3, -0.25, 0, 0.5, 2, 7.5)
    rows = [{"a": base, "b": exponent} for base in bases for exponent in exponents]
    powers, logarithms = (
        evaluate_rows(text, rows, parsers=PARSERS[:1]) for text in ("a ** b", "log(a)")
    )
    assert powers == pytest.approx([row["a"] ** row["b"] for row in rows], rel=1e-13, abs=0)
    assert logarithms == pytest.approx([math.log(row["a"]) for row in rows], rel=1e-13)
    rows = [{"a": a, "b": b} for a, b in ((-2, 3), (-2, 1.5), (0, 1.5), (0, -1), (9, 999.5))]
    assert evaluate_rows("a ** b", rows) == [-8, None, 0, None, None]


@given(st.integers(-(2**53), 2**53), st.integers(0, 3))
def test_connect_decimals_are_decoded(unscaled, padding_size):
    data = unscaled.to_bytes(unscaled.bit_length() // 8 + 1 + padding_size, signed=True)
    rows = [{"a": base64.b64encode(data).decode()}]
    assert evaluate_rows("decimal(a, 2)", rows, parsers=[parse_via_dicts]) == [unscaled / 100]


def create_detector(**events):
    features = {"numbers": ["usd"], "derived": {"usd": "cents / 100", "key": 'type + "-" + id'}}
    events |= {"filter": 'type == "charge"'}
    return Detector({"name": "test", "events": events, "features": features})


def test_detector_returns_no_decision_for_a_filtered_event():
    types = ["refund", "charge", "refund"]
    rows = [{"id": index, "type": name, "cents": 5} for index, name in enumerate(types)]
    assert create_detector().decide(rows[0]) is None
    assert create_detector().decide(rows[1]).id == 1
    detector = create_detector()
    assert [decision and decision.id for decision in detector.decide(rows)] == [None, 1, None]
    assert detector.stats().events == 1
    frame = create_detector().decide(pd.DataFrame(rows, index=list("abc")))
    assert (list(frame.index), list(frame["id"])) == (list("abc"), [0, 1, 2])
    assert list(map(math.isnan, frame["score"])) == [True, False, True]
    table = create_detector(id="key").decide(pa.Table.from_pylist(rows))
    assert table["id"].to_pylist() == [None, "charge-1", None]


def test_frame_must_have_the_operands():
    with pytest.raises(InputError, match='no column "cents"'):
        create_detector().decide(pd.DataFrame({"id": [1], "type": ["charge"]}))


def test_documented_examples_are_valid():
    page = (Path(__file__).parents[2] / "docs/expressions.md").read_text()
    (block,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    config = create_config(**tomllib.loads(block))
    row = {"type": "charge.created", "amount": 300, "currency": "usd", "cart": CART}
    assert parse_event_dicts([row], config.settings).events.amounts.tolist() == [3]
