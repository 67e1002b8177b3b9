import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.linear_model import LogisticRegression

from streamlogit.engine.results import DesignMatrix
from streamlogit.offline.training.lbfgs import FeatureMatrix, Penalty, Targets, minimize_cost
from streamlogit.offline.training.penalty import choose_penalty


def create_matrix(numbers):
    """Return `numbers` in three batches, with the intercept first."""
    dense = np.c_[np.ones(len(numbers)), numbers].astype(np.float32)
    width = dense.shape[1]
    blocks = [
        DesignMatrix(
            width * np.arange(1, len(part) + 1),
            np.tile(np.arange(width, dtype=np.int32), len(part)),
            part.ravel(),
            np.arange(len(part)),
        )
        for part in np.array_split(dense, 3)
    ]
    return FeatureMatrix(blocks, width)


def create_problem(rows=600, columns=4, signal=1.0):
    random = np.random.default_rng(1)
    numbers = random.normal(size=(rows, columns)).astype(np.float32).astype(np.float64)
    return numbers, (random.logistic(signal * (numbers[:, 0] - numbers[:, 1])) > 0).astype(np.int8)


def fit_weights(numbers, labels, strength, exposures=1.0):
    targets = Targets(labels, np.full(len(labels), exposures, float))
    return minimize_cost(create_matrix(numbers), targets, Penalty(strength), 1e-12, lambda: None)


def test_the_gradient_agrees_with_finite_differences():
    numbers, labels = create_problem()
    targets = Targets(labels, np.resize([1.0, 0.0, 0.3, 0.9], len(labels)))
    matrix, theta = create_matrix(numbers), np.array([0.3, -1.0, 2.0, 0.0, 0.5])
    slopes = approx_fprime(theta, lambda point: matrix.compute_cost(targets, point)[0], 1e-6)
    assert matrix.compute_cost(targets, theta)[1] == pytest.approx(slopes, abs=1e-3)


@pytest.mark.parametrize("strength", [1e-9, 30.0])
def test_the_optimum_is_scikit_learns(strength):
    numbers, targets = create_problem()
    reference = LogisticRegression(alpha=strength, tol=1e-10).fit(numbers, targets)
    solution = fit_weights(numbers, targets, strength)
    assert solution.has_converged
    assert solution.theta == pytest.approx([*reference.intercept_, *reference.coef_[0]], abs=1e-4)


def test_scale_offset_and_constant_columns_change_nothing():
    numbers, targets = create_problem()
    rescaled = np.c_[numbers * [1e-9, 1e12, 1e6, 1] + [0, 0, 1.7e9, 0], np.full(len(numbers), 0.1)]
    solution = fit_weights(rescaled, targets, 0.0)
    assert solution.cost == pytest.approx(fit_weights(numbers, targets, 0.0).cost, rel=1e-5)
    assert solution.iteration_count < 30


def test_rows_without_a_label_are_excluded():
    numbers, targets = create_problem()
    expected = fit_weights(numbers[:400], targets[:400], 1.0).theta
    assert fit_weights(numbers, targets, 1.0, np.arange(600) < 400).theta == pytest.approx(expected)


def test_partial_reports_give_the_weights_of_full_labels():
    numbers, labels = create_problem(40_000)
    reports = labels & (np.random.default_rng(2).random(len(labels)) < 0.3)
    theta = fit_weights(numbers, reports, 1.0, np.where(reports, 1.0, 0.3)).theta
    assert theta == pytest.approx([0, 1, -1, 0, 0], abs=0.1)


@pytest.mark.parametrize("has_times", [False, True])
def test_noise_gets_a_stronger_penalty_than_signal_even_when_sorted_by_label(has_times):
    def choose_strength(signal):
        numbers, targets = create_problem(300, 40, signal)
        order = np.argsort(targets)
        return choose_penalty(
            create_matrix(numbers[order]),
            [Targets(targets[order], np.ones(300))],
            has_times,
            lambda: None,
        ).strength

    assert choose_strength(0.0) >= 30 > 10 > choose_strength(6.0)
