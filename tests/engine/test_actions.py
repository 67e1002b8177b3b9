"""Tests of the review band, the holdout and explanations."""

import math

import msgspec
import numpy as np
import pytest
from scipy.special import logit

from streamlogit.config.model import ThresholdConfig
from streamlogit.engine.batch import ALLOW, BLOCK, REVIEW
from streamlogit.engine.columns import take_rows
from tests.support.engines import DAY, create_engine, create_labels, parse_events, reopen_engine
from tests.support.traffic import create_payments

PAYMENTS = create_payments(4000)
TABLES = {
    "events": {"time": "time", "amount": "amount"},
    "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
}


def decide_rows(engine, rows):
    return engine.decide(parse_events(engine, rows))


def test_scores_between_review_and_threshold_are_reviewed_with_reasons():
    engine = create_engine(**TABLES, threshold={"value": 0.9, "review": 0.1})
    decisions = decide_rows(engine, PAYMENTS)
    expected = np.digitize(decisions.scores, [0.1, 0.9]) * decisions.ready
    assert decisions.actions.tolist() == expected.tolist()
    assert (decisions.flags == (expected == BLOCK)).all()
    assert list(decisions.reasons) == np.flatnonzero(expected).tolist()
    counts = engine.get_statistics().actions
    assert list(counts.values()) == np.bincount(expected).tolist()
    assert counts["review"] > 20


def test_holdout_allows_a_fraction_of_blocks_chosen_by_id():
    def find_holdouts(value):
        engine = create_engine(**TABLES, threshold={"value": value, "holdout": 0.2})
        decisions = decide_rows(engine, PAYMENTS)
        assert engine.get_statistics().holdouts == decisions.holdouts.sum()
        assert (decisions.actions[decisions.holdouts] == ALLOW).all()
        above = decisions.ready & (decisions.scores >= value)
        assert (decisions.flags == above & ~decisions.holdouts).all()
        return decisions.holdouts, above

    holdouts, above = find_holdouts(0.0)
    assert holdouts.sum() / above.sum() == pytest.approx(0.2, abs=0.02)
    fewer, above = find_holdouts(0.5)
    assert (fewer == holdouts & above).all()


def test_duplicate_repeats_action_after_threshold_change_and_restart():
    engine = create_engine(**TABLES, threshold={"value": 0.9, "review": 0.1, "holdout": 0.3})
    first = decide_rows(engine, PAYMENTS)
    engine.set_threshold(ThresholdConfig("fixed", 1.0, 0.7))
    engine = reopen_engine(engine)
    repeated = decide_rows(engine, PAYMENTS)
    assert engine.get_statistics().policy == ThresholdConfig("fixed", 1.0, 0.7)
    assert repeated.duplicates.all() and first.holdouts.any()
    assert (repeated.actions == first.actions).all() and (repeated.holdouts == first.holdouts).all()
    assert repeated.reasons == first.reasons


def test_holdout_reveals_precision_of_blocks_that_get_no_label():
    engine = create_engine(
        events={"time": "time"},
        features={"numbers": ["x"]},
        labels={"wait": "2d", "unlabelled": "negative"},
        threshold={"value": 0.5, "holdout": 0.1},
    )
    rng = np.random.default_rng(0)
    x = rng.normal(size=120_000)
    fraud = rng.logistic(2.5 * x - 3.5) > 0
    rows = [{"id": index, "time": 60.0 * index, "x": value} for index, value in enumerate(x)]
    events, results = parse_events(engine, rows), []
    for start in range(0, len(x), 500):
        decisions = engine.decide(take_rows(events, slice(start, start + 500)), explain=False)
        reported = start + np.flatnonzero(fraud[start : start + 500] & ~decisions.flags)
        engine.apply_labels(create_labels(reported, 1, 60.0 * reported + DAY))
        results.append((decisions.flags, decisions.scores))
    flags, scores = (np.concatenate(column)[60_000:] for column in zip(*results, strict=True))
    precision = fraud[60_000:][flags].mean()
    assert engine.get_statistics().precision == pytest.approx(precision, rel=0.1)
    assert scores[flags].mean() == pytest.approx(precision, rel=0.1)


@pytest.mark.parametrize("action", [ALLOW, REVIEW, BLOCK])
def test_explanation_has_decision_inputs_terms_and_label(action):
    tables = TABLES | {"features": TABLES["features"] | {"text": ["memo"]}}
    engine = create_engine(**tables, labels={}, threshold={"value": 0.9, "review": 0.1})
    rows = [row | {"memo": f"to {row['country']} again to"} for row in PAYMENTS]
    decisions = decide_rows(engine, rows)
    index = int(np.flatnonzero(decisions.actions == action)[-10])
    engine, row = reopen_engine(engine), rows[index]
    digest, explanation = engine.get_digest(), engine.explain(str(row["id"]))
    assert (explanation.score, explanation.time) == (decisions.scores[index], row["time"])
    assert explanation.action == ("allow", "review", "block")[action]
    assert explanation.reasons == decisions.reasons.get(index, [])
    assert explanation.label == ("negative", "positive")[row["label"]]
    inputs = explanation.inputs
    assert (inputs["amount"], inputs["country"]) == (row["amount"], row["country"])
    assert inputs["card.count"] == sum(other["card"] == row["card"] for other in rows[:index])
    terms = explanation.raised_by + explanation.lowered_by
    assert explanation.raised_by and explanation.lowered_by
    assert any(term.text.startswith("memo contains") for term in terms)
    total = math.fsum(term.weight for term in terms) + explanation.other_weight
    assert total == pytest.approx(logit(explanation.current_score), abs=1e-3)
    assert msgspec.json.decode(msgspec.json.encode(explanation))["id"] == str(row["id"])
    assert engine.get_digest() == digest
    assert engine.explain("unknown") is None


def test_explanation_terms_include_trees():
    engine = create_engine(**TABLES, labels={}, model={"trees": 10})
    decisions = decide_rows(engine, create_payments(12_000))
    explanation = engine.explain(str(np.flatnonzero(decisions.flags)[-1]))
    terms = explanation.raised_by + explanation.lowered_by
    total = math.fsum(term.weight for term in terms) + explanation.other_weight
    assert total == pytest.approx(logit(explanation.current_score), abs=1e-3)


def test_explanation_without_labels_section_has_only_decision():
    engine = create_engine(**TABLES)
    decisions = decide_rows(engine, PAYMENTS[:300])
    explanation = engine.explain("299")
    assert (explanation.score, explanation.inputs) == (decisions.scores[-1], {})
