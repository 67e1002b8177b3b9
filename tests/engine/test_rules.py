import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.config.rules import RuleConfig
from streamlogit.engine.batch import ACTIONS
from streamlogit.engine.policy.key_list import KeyList
from streamlogit.errors import InputError
from tests.support.engines import create_engine, parse_events, reopen_engine
from tests.support.traffic import create_payments

PAYMENTS = create_payments(1500)
TABLES = {
    "events": {"time": "time", "amount": "amount"},
    "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
}
DENY_RULE = {"name": "denied", "when": "card in lists.denied", "action": "block"}


def decide_rows(engine, rows):
    """Return each row's action and rule name, and the decisions."""
    decisions = engine.decide(parse_events(engine, rows))
    names = (*decisions.rule_names, None)
    pairs = zip(decisions.actions, decisions.rule_indexes, strict=True)
    return [(ACTIONS[action], names[index]) for action, index in pairs], decisions


def test_first_matching_rule_over_profile_or_score_sets_action():
    rules = [
        {"name": "new", "when": "profile.card.count < 2", "action": "review"},
        {"name": "likely", "when": "score > 0.3", "action": "block"},
    ]
    engine = create_engine(**TABLES, rules=rules, threshold={"value": 1.0})
    actual, decisions = decide_rows(engine, PAYMENTS)
    cards = [row["card"] for row in PAYMENTS]
    is_new = np.array([cards[:index].count(card) < 2 for index, card in enumerate(cards)])
    is_likely = ~is_new & (decisions.scores > 0.3) & decisions.ready
    expected = [("allow", None), ("review", "new"), ("block", "likely")]
    assert actual == [expected[index] for index in is_new + 2 * is_likely]
    assert not decisions.ready[0] and (decisions.flags == is_likely).all()
    assert engine.get_statistics().rule_hits == {"new": is_new.sum(), "likely": is_likely.sum()}


def test_rule_reads_distinct_count_of_link():
    features = {"entities": ["card", "device"], "links": [["device", "card"]]}
    rule = {"name": "testing", "when": "profile.device.distinct.card >= 4", "action": "block"}
    engine = create_engine(events={"time": "time"}, features=features, rules=[rule])
    rows = [
        {"id": i, "time": 20 * i, "device": "d", "card": card} for i, card in enumerate("aabbcde")
    ]
    assert decide_rows(engine, rows)[1].flags.tolist() == [False] * 5 + [True] * 2


def test_rules_change_without_losing_counts_or_earlier_decisions():
    first = {"name": "first", "when": "profile.card.count == 0", "action": "block"}
    engine = create_engine(**TABLES, rules=[first])
    original, _ = decide_rows(engine, PAYMENTS[:20])
    engine.set_rules((RuleConfig("all", "True", "review"), RuleConfig(**first)), frozendict())
    engine = reopen_engine(engine)
    assert decide_rows(engine, PAYMENTS[:30])[0] == original + [("review", "all")] * 10
    hit_count = original.count(("block", "first"))
    assert engine.get_statistics().rule_hits == {"all": 10, "first": hit_count}
    assert engine.explain("0").rule == "first"


def test_lists_keep_live_edits_across_restart_and_config_change():
    engine = create_engine(**TABLES, lists={"denied": ["a", "b", 7], "other": []})
    engine.edit_list("denied", ["live", "ü"], ["b"])
    settings = create_engine(**TABLES, lists={"new": ["n"], "denied": ["b", 7, "c"]}).settings
    engine = reopen_engine(reopen_engine(engine), settings)
    assert engine.get_list("denied") == ["7", "c", "live", "ü"]
    assert engine.get_statistics().list_sizes == {"new": 1, "denied": 4}
    with pytest.raises(InputError, match='unknown list "other"'):
        engine.edit_list("other", ["a"], [])


@given(st.lists(st.tuples(st.booleans(), st.lists(st.text("abcé", min_size=1, max_size=2)))))
def test_key_list_behaves_like_a_set(edits):
    members, expected = KeyList.from_keys([]), set()
    for is_addition, keys in edits:
        previous, previous_keys, other = members, sorted(expected), KeyList.from_keys(keys)
        members = members.add_keys(other) if is_addition else members.remove_keys(other)
        expected = expected | set(keys) if is_addition else expected - set(keys)
        assert (members.get_keys(), previous.get_keys()) == (sorted(expected), previous_keys)
        assert len(members.data) == len("".join(expected).encode())


@pytest.mark.parametrize(
    ("when", "message"),
    [
        ("amount >", 'the rule "r": column'),
        ("profile.card.cuont > 1", 'did you mean "profile.card.count"'),
        ("card in lists.missing", 'unknown list "missing"'),
        ("label == 1", "cannot read the label"),
        ('("a" if score > 0.5 else "b") == country', "a string that depends on the score"),
    ],
)
def test_invalid_rule_is_rejected_with_cause(when, message):
    with pytest.raises(InputError, match=message):
        create_engine(**TABLES, rules=[{"name": "r", "when": when, "action": "block"}])


def test_repeated_rule_name_is_rejected():
    with pytest.raises(InputError, match='2 rules are named "denied"'):
        create_engine(**TABLES, rules=[DENY_RULE] * 2, lists={"denied": []})


@pytest.mark.parametrize(
    ("when", "predicate"),
    [
        (
            "amount > 300 and country != 'XX'",
            lambda r, s: r["amount"] > 300 and r["country"] != "XX",
        ),
        ("card in lists.denied", lambda r, s: r["card"] in ("c1", "c2")),
        ("coupon not in lists.denied", lambda r, s: r.get("coupon", "c1") != "c1"),
        (
            "id in lists.ids or 'c' + country in lists.ids",
            lambda r, s: r["id"] == 7 or r["country"] == "A",
        ),
        (
            'score >= {"A": 0.01, "B": 0.5}[country]',
            lambda r, s: s >= {"A": 0.01, "B": 0.5}.get(r["country"], 2),
        ),
        (
            'amount > {"A": 30}.get(country, 1000 * score)',
            lambda r, s: r["amount"] > {"A": 30}.get(r["country"], 1000 * s),
        ),
        (
            "score * amount > 50 if coupon else False",
            lambda r, s: "coupon" in r and s * r["amount"] > 50,
        ),
        ("coupon > 5", lambda r, s: r.get("coupon") == 9),
    ],
)
def test_rule_over_fields_and_lists_agrees_with_python(when, predicate):
    coupons = [{}, {"coupon": "c1"}, {"coupon": "x"}, {"coupon": 9}]
    rows = [row | coupons[index % 4] for index, row in enumerate(PAYMENTS)]
    lists = {"denied": ["c1", "c2"], "ids": [7, "cA"]}
    engine = create_engine(**TABLES, lists=lists, rules=[DENY_RULE | {"when": when}])
    actual, decisions = decide_rows(engine, rows)
    scores = np.where(decisions.ready, decisions.scores, np.nan)
    expected = list(map(predicate, rows, scores.tolist(), strict=True))
    assert [rule == "denied" for _, rule in actual] == expected
    assert 0 < sum(expected) < len(rows)


def test_list_edit_applies_from_next_event():
    engine = create_engine(**TABLES, lists={"denied": []}, rules=[DENY_RULE])
    rows = [row | {"card": "c"} for row in PAYMENTS[:3]]
    for row, added, removed in zip(rows, ([], ["c"], []), ([], [], ["c"]), strict=True):
        engine.edit_list("denied", added, removed)
        assert decide_rows(engine, [row])[0] == [("block", "denied") if added else ("allow", None)]
