import numpy as np
import pytest

from streamlogit.offline.simulation.simulator import simulate_payments
from tests.support.engines import (
    create_engine,
    create_payment_engine,
    parse_events,
    parse_payment_events,
)


def compute_log_odds(score):
    return np.log(score / (1 - score))


def test_flagged_payments_and_no_others_have_readable_reasons():
    engine, payments = create_payment_engine(), simulate_payments(100_000)
    decisions = engine.decide(parse_payment_events(engine, payments))
    assert sorted(decisions.reasons) == np.flatnonzero(decisions.flags).tolist()
    for reasons in decisions.reasons.values():
        weights = [reason.weight for reason in reasons]
        assert 1 <= len(weights) <= 3 and weights == sorted(weights, reverse=True)
    texts = {reason.text for reasons in decisions.reasons.values() for reason in reasons}
    assert any(text.endswith("× this card's usual") for text in texts)
    assert not any("nan" in text or "{" in text for text in texts)


def test_a_weight_is_exactly_the_share_of_the_score():
    engine = create_engine(
        features={"categories": ["shop"], "numbers": ["amount"], "encoding": "linear"}
    )
    rows = [
        {"shop": "dubious", "amount": 900, "label": 1},
        {"shop": "fine", "amount": 9, "label": 0},
    ]
    engine.decide(parse_events(engine, rows * 100))
    decisions = engine.score(parse_events(engine, [rows[0], {"shop": "unseen", "amount": 900}]))
    weights = {reason.text: reason.weight for reason in decisions.reasons[0]}
    assert set(weights) == {'shop is "dubious"', "amount is 900"}
    difference = compute_log_odds(decisions.scores[0]) - compute_log_odds(decisions.scores[1])
    assert weights['shop is "dubious"'] == pytest.approx(difference)


def test_the_predictive_word_is_named():
    engine = create_engine(features={"text": ["memo"]})
    words = np.random.default_rng(0).choice(["pay", "the", "rent", "for", "march", "now"], (400, 4))
    rows = [
        {"memo": " ".join([*sample, "bitcoin"][: 4 + index % 2]), "label": index % 2}
        for index, sample in enumerate(words)
    ]
    engine.decide(parse_events(engine, rows))
    (reasons,) = engine.score(parse_events(engine, [{"memo": "The BITCOIN, now"}])).reasons.values()
    assert reasons[0].text == engine.get_top_weights(1)[0].text == 'memo contains "bitcoin"'


def test_an_entitys_key_is_never_shown():
    features = {"entities": ["card"], "categories": ["card", "shop"], "text": ["memo"]}
    engine = create_engine(features=features | {"crosses": [["card", "shop"]]})
    bad = {"card": "4111111111111111", "shop": "s", "memo": "card 4111111111111111", "label": 1}
    decisions = engine.decide(parse_events(engine, [bad, {"card": "5500", "label": 0}] * 200))
    everything = [*decisions.reasons.values(), engine.get_top_weights(1000)]
    assert len(everything) > 100
    assert not any("4111" in reason.text for reasons in everything for reason in reasons)
