"""The kernels against NumPy references, and the properties of the default optimizer."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from streamlogit.engine.batch import BinaryArray
from tests.support.engines import create_engine, parse_event_columns, parse_events

NAMES = ["a", "b", "c"]
LINEAR = {"numbers": NAMES, "encoding": "linear"}


def compute_sigmoid(z):
    return 1 / (1 + np.exp(-z))


def generate_sample(rows, seed=0, theta=(2.0, -1.0, 0.5), intercept=-1.0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)).astype(np.float32).astype(float)
    truth = compute_sigmoid(x @ theta + intercept)
    return x, (random.random(rows) < truth).astype(np.int8), truth


def decide_arrays(engine, x, y):
    return engine.decide(parse_event_columns(engine, dict(zip(NAMES, x.T, strict=True), label=y)))


def compute_sgd_scores(x, y, rate, batch_size, l2):
    x = np.c_[np.ones(len(x)), x]
    theta, scores = np.zeros(x.shape[1]), []
    for start in range(0, len(x), batch_size):
        rows = slice(start, start + batch_size)
        h = compute_sigmoid(x[rows] @ theta)
        scores.extend(h)
        theta = theta - rate * (x[rows].T @ (h - y[rows]) / batch_size + l2 * np.r_[0, theta[1:]])
    return scores


def compute_adaptive_scores(rows, labels, batch_size):
    """Return the scores of the adaptive optimizer for `rows` of an intercept and one category."""
    weights, squares, multipliers, multiplier_squares = (
        np.zeros(6),
        np.zeros(6),
        np.ones(3),
        np.zeros(3),
    )
    group_indexes = np.array([0, 1, 1, 1, 1, 1])
    scores, gradient, multiplier_gradient = [], np.zeros(6), np.zeros(3)
    for count, (x, y) in enumerate(zip(rows, labels, strict=True), 1):
        parts = np.bincount(group_indexes, weights * x) * multipliers[:2] * multipliers[2]
        scores.append(compute_sigmoid(parts.sum()))
        gradient += (y - scores[-1]) * x
        multiplier_gradient += (y - scores[-1]) * np.r_[parts, parts.sum()]
        if count % batch_size == 0:
            squares += gradient**2
            move = gradient / np.sqrt(1e-3 + squares)
            weights = weights * (1 - move**2 / 2) + move / 2
            multiplier_squares += multiplier_gradient**2
            move = (
                np.array([0.15, 0.15, 0.1]) * multiplier_gradient / np.sqrt(1 + multiplier_squares)
            )
            multipliers *= 1 + move + move**2 / 2
            gradient[:], multiplier_gradient[:] = 0, 0
    return scores


@pytest.mark.parametrize(("batch_size", "l2"), [(1, 0.0), (1, 0.05), (16, 0.0), (16, 0.05)])
def test_sgd_is_plain_gradient_descent(batch_size, l2):
    x, y, _ = generate_sample(800)
    model = {"optimiser": "sgd", "learning_rate": 0.3, "batch_size": batch_size, "l2": l2}
    scores = decide_arrays(create_engine(features=LINEAR, model=model), x, y).scores
    np.testing.assert_allclose(scores, compute_sgd_scores(x, y, 0.3, batch_size, l2), rtol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_the_adaptive_step_matches_numpy(batch_size):
    random = np.random.default_rng(1)
    kinds = random.integers(5, size=600)
    labels = (random.random(600) < kinds / 5).astype(np.int8)
    engine = create_engine(features={"categories": ["kind"]}, model={"batch_size": batch_size})
    scores = engine.decide(parse_event_columns(engine, {"kind": kinds, "label": labels})).scores
    rows = np.c_[np.full(600, 0.6), 0.3 * np.eye(5)[kinds]]
    np.testing.assert_allclose(scores, compute_adaptive_scores(rows, labels, batch_size), rtol=1e-3)


def test_the_step_follows_the_gradient_by_finite_differences():
    x, y, _ = generate_sample(100)
    model = {"optimiser": "sgd", "learning_rate": 0.5, "batch_size": 50, "l2": 0.1}
    engine = create_engine(features=LINEAR, model=model)

    def get_theta():
        corners = dict(zip(NAMES, np.eye(4)[1:], strict=True))
        scores = engine.score(parse_event_columns(engine, corners)).scores
        log_odds = np.log(scores / (1 - scores))
        return np.r_[log_odds[0], log_odds[1:] - log_odds[0]]

    def compute_cost(point):
        return (
            log_loss(y[50:], compute_sigmoid(x[50:] @ point[1:] + point[0]))
            + 0.1 / 2 * point[1:] @ point[1:]
        )

    decide_arrays(engine, x[:50], y[:50])
    before = get_theta()
    decide_arrays(engine, x[50:], y[50:])
    slopes = [
        (compute_cost(before + step) - compute_cost(before - step)) / 2e-6
        for step in 1e-6 * np.eye(4)
    ]
    np.testing.assert_allclose((before - get_theta()) / 0.5, slopes, atol=1e-5)


@pytest.mark.parametrize("encoding", ["auto", "linear"])
@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-4, 0), (1e6, 0), (10, 1000)])
def test_numbers_need_no_scaling(encoding, factor, offset):
    x, y, truth = generate_sample(30_000)
    engine = create_engine(features={"numbers": NAMES, "encoding": encoding})
    scores = decide_arrays(engine, x * factor + offset, y).scores[15_000:]
    assert log_loss(y[15_000:], scores) < log_loss(y[15_000:], truth[15_000:]) + 0.03


@pytest.mark.parametrize(
    "tables",
    [
        {"features": {"numbers": NAMES}},
        {"features": LINEAR},
        {"features": LINEAR, "model": {"optimiser": "sgd", "learning_rate": 0.02}},
    ],
)
def test_extreme_numbers_do_no_lasting_harm(tables):
    x, y, _ = generate_sample(20_000)
    dirty = x.copy()
    dirty[5000:5008] = np.array([5e19, 1e-30, -1, np.nan, np.inf, -np.inf, 1e308, -1e308])[:, None]
    clean, perturbed = (
        decide_arrays(create_engine(**tables), rows, y).scores for rows in (x, dirty)
    )
    assert np.all((perturbed > 0) & (perturbed < 1))
    assert log_loss(y[7000:], perturbed[7000:]) < log_loss(y[7000:], clean[7000:]) + 0.003


def test_it_still_adapts_after_a_million_examples():
    engine = create_engine(features={"numbers": NAMES})
    decide_arrays(engine, *generate_sample(1_000_000, intercept=-4)[:2])
    x, y, truth = generate_sample(30_000, seed=1, theta=(0.5, 2.0, -1.0), intercept=-4)
    scores = decide_arrays(engine, x, y).scores[20_000:]
    assert log_loss(y[20_000:], scores) < log_loss(y[20_000:], truth[20_000:]) + 0.01


def test_sampling_small_errors_costs_no_calibration_and_little_loss():
    x, y, _ = generate_sample(600_000, intercept=-6)
    # Any penalty makes the learner take every step.
    sampled, exact = (
        decide_arrays(create_engine(features={"numbers": NAMES}, model={"l2": l2}), x, y).scores[
            300_000:
        ]
        for l2 in (0, 1e-30)
    )
    assert not np.allclose(sampled, exact, rtol=1e-3)
    assert sampled.mean() == pytest.approx(exact.mean(), rel=0.01)
    assert log_loss(y[300_000:], sampled) < 1.005 * log_loss(y[300_000:], exact)


def test_l2_shrinks_the_adaptive_weights():
    x, y, _ = generate_sample(5000)
    unpenalized, penalized = (
        decide_arrays(create_engine(features=LINEAR, model={"l2": l2}), x, y) for l2 in (0, 1e3)
    )
    assert penalized.scores[2500:].std() < unpenalized.scores[2500:].std() / 2


def test_nothing_is_flagged_until_both_classes_are_known():
    engine = create_engine(features={"numbers": NAMES})
    x, y, _ = generate_sample(1000)
    one_class = decide_arrays(engine, x, np.ones_like(y))
    assert one_class.scores[-1] > 0.9
    assert not one_class.ready.any() and not one_class.flags.any()
    both = decide_arrays(engine, x, y)
    assert both.ready[-1]
    assert np.array_equal(both.flags, both.ready & (both.scores >= both.thresholds))


def test_a_cross_learns_what_no_single_field_shows():
    random = np.random.default_rng(0)
    side, size = random.integers(2, size=4000), random.choice([5.0, 500.0], 4000)
    columns = {"side": side, "size": size, "label": side ^ (size > 50)}
    columns["amount"] = np.ones(4000)  # Only the amount is crossed with categories by default.
    features = {"categories": ["side"], "numbers": ["amount", "size"]}
    for crosses, low, high in (([], 0.4, 0.6), ([["side", "size"]], 0.99, 1)):
        engine = create_engine(features=features | {"crosses": crosses})
        scores = engine.decide(parse_event_columns(engine, columns)).scores
        assert low <= roc_auc_score(columns["label"], scores) <= high


def test_missing_is_not_zero():
    engine = create_engine(features={"numbers": ["a"]})
    engine.decide(parse_events(engine, [{"a": 0, "label": 0}, {"label": 1}] * 100))
    zero, missing = engine.score(parse_events(engine, [{"a": 0}, {"a": None}])).scores
    assert zero < 0.1 and missing > 0.9
    assert engine.get_statistics().missing == {"a": 100}


@pytest.mark.parametrize(
    ("spam", "ham", "new_spam"),
    [
        ("claim your prize", "see you at lunch", "a prize awaits"),
        ("免费领取大奖", "明天一起吃饭", "恭喜您获得大奖"),
        ("бесплатный приз", "увидимся завтра", "ваш приз"),
    ],
)
def test_words_are_found_in_any_script(spam, ham, new_spam):
    engine = create_engine(features={"text": ["text"]})
    engine.decide(
        parse_events(engine, [{"text": spam, "label": 1}, {"text": ham, "label": 0}] * 60)
    )
    known, unknown = engine.score(
        parse_events(engine, [{"text": new_spam}, {"text": "zzz"}])
    ).scores
    assert known > unknown + 0.1


def test_one_vs_all_gives_probabilities_and_flags_by_class():
    classes = ["ham", "promotion", "phishing", "spam"]
    model = {"classes": classes, "flag_classes": ["phishing", "spam"]}
    engine = create_engine(features={"categories": ["kind"]}, model=model)
    rows = [{"kind": f"like {name}", "label": name} for name in classes]
    decisions = engine.decide(parse_events(engine, rows * 100))
    np.testing.assert_allclose(decisions.probabilities.sum(axis=1), 1)
    np.testing.assert_allclose(decisions.scores, decisions.probabilities[:, 2:].sum(axis=1))
    assert decisions.probabilities[-4:].argmax(axis=1).tolist() == [0, 1, 2, 3]
    assert decisions.flags[-4:].tolist() == [False, False, True, True]
    assert decisions.reasons[399][0].text == 'kind is "like spam"'
    truths = decisions.probabilities[np.arange(400), np.arange(400) % 4]
    assert engine.get_statistics().log_loss == pytest.approx(-np.log(truths).mean())


def test_with_no_flag_classes_nothing_is_flagged():
    tables = {"model": {"classes": ["a", "b"]}, "threshold": {"value": 0}}
    engine = create_engine(features={"categories": ["kind"]}, **tables)
    decisions = engine.decide(parse_events(engine, [{"kind": k, "label": k} for k in "ab" * 100]))
    assert decisions.ready[-1] and not decisions.flags.any()


def test_hashes_never_change():
    hashes = BinaryArray.from_values([b"a", b"1", b""], 3, 1).compute_hashes()[:, 0].tolist()
    assert hashes == [4377049225303683600, 14883822273614879941, 0]
