import threading

import numpy as np
import pytest
import xgboost
from sklearn.metrics import log_loss

from streamlogit.engine.columns import take_rows
from streamlogit.engine.model import tree_sample
from streamlogit.engine.model.tree_fitting import fit_trees, install_trees
from streamlogit.engine.model.tree_validation import _compute_margins
from streamlogit.engine.model.trees import create_ensemble
from streamlogit.engine.pipeline import tree_training
from tests.support.engines import (
    DAY,
    create_engine,
    create_labels,
    parse_event_columns,
    reopen_engine,
)

COUNT, HALF = 20_000, 10_000
NEGATIVE = {"wait": "3d", "unlabelled": "negative", "flags_block": False}


def create_stream(engine, signal=True, count=COUNT):
    """Return events whose rate of positives is an interaction of `x` and `y`, and that rate."""
    rng = np.random.default_rng(0)
    x, y, noise = rng.uniform(1, 3, (3, count))
    rates = np.where(((x > 2.5) == (y > 2.5)) | (not signal), 0.02, 0.1 + 0.7 * (y > 2.5))
    rates = np.where((x > 2.5) & (y > 2.5), 0.01, rates)
    columns = {"id": np.arange(count), "time": 1.7e9 + 120 * np.arange(count), "x": x, "y": y}
    labels = rng.random(count) < rates
    return parse_event_columns(engine, columns | {"noise": noise, "label": labels}), rates


def create_tree_engine(tree_count=25, numbers=("x", "y", "noise"), **tables):
    features, model = {"numbers": list(numbers)}, {"trees": tree_count}
    return create_engine(events={"time": "time"}, features=features, model=model, **tables)


def compute_loss(tree_count, **options):
    engine = create_tree_engine(tree_count)
    events, _ = create_stream(engine, **options)
    half = events.row_count // 2
    return log_loss(events.labels[half:], engine.decide(events, explain=False).scores[half:])


@pytest.fixture(scope="module")
def trained():
    engine = create_tree_engine()
    events, _ = create_stream(engine)
    engine.decide(events, explain=False)
    return engine, events


def test_trees_learn_an_interaction_that_the_linear_model_cannot():
    assert compute_loss(25) < 0.95 * compute_loss(0)


@pytest.mark.parametrize("count", [4000, COUNT])
def test_trees_do_not_make_noise_worse(count):
    assert compute_loss(25, signal=False, count=count) < 1.01 * compute_loss(
        0, signal=False, count=count
    )


def test_extreme_values_do_not_stop_a_refit():
    engine = create_tree_engine(5)
    events, _ = create_stream(engine, count=3000)
    events.numbers[::7] = np.resize([1e308, -1e308, np.nan, 5e28, 1e-45], events.numbers[::7].shape)
    assert np.isfinite(engine.decide(events).scores).all()
    assert engine._state.trees.header.tree_count == 5


def test_the_kernel_gives_the_margins_of_the_library(monkeypatch):
    boosters, train = [], xgboost.train
    monkeypatch.setattr(
        xgboost, "train", lambda *a, **k: boosters.append(train(*a, **k)) or boosters[-1]
    )
    rng, sample = np.random.default_rng(0), tree_sample.create_sample(3)
    values = rng.normal(size=(2000, 3)).astype(np.float32)
    sample.entries["is_positive"][:2000] = values[:, 0] * values[:, 1] > 0.5
    values[rng.random(values.shape) < 0.1] = np.nan
    sample.values[:2000], sample.header.row_count = values, 2000
    sample.entries["priority"] = sample.entries["exposure"] = 1
    ensemble, margins = create_ensemble(10), np.empty(2000)
    install_trees(ensemble, fit_trees(sample, 10))
    _compute_margins(ensemble, values, np.zeros(2000), margins)
    # A background refit from another test can also call `xgboost.train`.
    (booster,) = (booster for booster in boosters if booster.num_features() == 3)
    expected = booster.inplace_predict(values, predict_type="margin")
    assert margins - ensemble.header.intercept == pytest.approx(expected, abs=1e-5)


def compute_partial_report_error(tree_count):
    engine = create_tree_engine(tree_count, labels=NEGATIVE | {"report_rate": 0.4})
    (events, rates), rng = create_stream(engine), np.random.default_rng(1)
    reported = np.flatnonzero(events.labels * (rng.random(COUNT) < 0.4))
    times = events.times[reported] + rng.uniform(0, 2 * DAY, len(reported))
    engine.apply_labels(create_labels(reported, 1, times))
    scores = engine.decide(events._replace(labels=np.full(COUNT, -1, np.int8))).scores
    return np.mean((scores - rates)[HALF:] ** 2)


def test_trees_help_under_partial_late_reports():
    assert compute_partial_report_error(25) < 0.7 * compute_partial_report_error(0)


def test_the_contributions_sum_to_the_log_odds():
    engine = create_engine(
        features={"numbers": ["x", "y"]}, model={"trees": 25}, threshold={"value": 0}
    )
    events, _ = create_stream(engine)
    engine.decide(events, explain=False)
    decisions = engine.score(take_rows(events, slice(0, 200)))
    positive = [row for row, reasons in decisions.reasons.items() if len(reasons) == 2]
    sums = np.array([sum(reason.weight for reason in decisions.reasons[row]) for row in positive])
    log_odds = np.log(decisions.scores / (1 - decisions.scores))[positive]
    assert engine._state.trees.header.weight > 0.2 and len(positive) > 5
    assert np.ptp(log_odds - sums) < 1e-4  # The rest is the intercept.


def test_a_refit_does_not_block_before_its_lag_and_survives_a_restart(monkeypatch):
    expected_engine, engine = create_tree_engine(), create_tree_engine()
    events, _ = create_stream(engine, count=6000)
    expected = expected_engine.decide(events).scores
    scores, release, fit = [], threading.Event(), tree_training.fit_trees
    while len(scores) < 2000 or engine._refit:
        scores.extend(engine.decide(take_rows(events, slice(len(scores), len(scores) + 20))).scores)
    monkeypatch.setattr(tree_training, "fit_trees", lambda *a: release.wait(30) and fit(*a))
    while not engine.get_blocking_refit(
        batch := take_rows(events, slice(len(scores), len(scores) + 20))
    ):
        scores.extend(engine.decide(batch).scores)
    restarted = reopen_engine(engine)
    release.set()
    scores.extend(restarted.decide(take_rows(events, slice(len(scores), None))).scores)
    assert np.array_equal(scores, expected)


def test_freezing_and_rolling_back_cover_the_trees(trained):
    engine, events = reopen_engine(trained[0]), trained[1]
    probes, earlier = take_rows(events, slice(0, 100)), engine.capture()
    expected = engine.score(probes).scores
    inverted = events._replace(times=events.times + 120 * COUNT, labels=1 - events.labels)
    engine.freeze()
    engine.decide(take_rows(inverted, slice(0, HALF)))
    assert np.array_equal(engine.score(probes).scores, expected)
    engine.resume()
    engine.decide(take_rows(inverted, slice(HALF, None)))
    engine.rollback(earlier)
    assert np.array_equal(engine.score(probes).scores, expected)
    assert engine._state.tree_sample.header.row_count <= COUNT


def test_trees_follow_their_fields_by_name(trained):
    engine, events = trained
    reordered = reopen_engine(engine, create_tree_engine(numbers=["noise", "y", "x"]).settings)
    margins = []
    for each, numbers in ((engine, events.numbers), (reordered, events.numbers[:, ::-1].copy())):
        each.score(take_rows(events._replace(numbers=numbers), slice(0, 1)))
        margins.append(each._state.trees.leaves.tolist())
    assert margins[0] == margins[1]
    reduced = reopen_engine(engine, create_tree_engine(numbers=["x"]).settings)
    assert reduced._state.trees.header.tree_count == 0


def test_the_sample_is_bounded_and_its_weights_are_unbiased(monkeypatch):
    monkeypatch.setattr(tree_sample, "MAX_ROW_COUNT", 3000)
    engine = create_tree_engine(1)
    events, _ = create_stream(engine)
    engine.decide(events, explain=False)
    sample, recency = engine._state.tree_sample, np.arange(1, COUNT + 1)
    is_positive = sample.entries["is_positive"][: sample.header.row_count]
    totals = np.bincount(is_positive, tree_sample.compute_sample_weights(sample))
    assert len(is_positive) <= 3000
    assert totals == pytest.approx(np.bincount(events.labels, recency), rel=0.06)
