"""Fits one logistic regression to stored feature rows, by SciPy's L-BFGS.

The cost is a sum: each row's negative log-likelihood, plus half of each weight's penalty times its
square, without the intercept. The optimizer works on each feature centered and divided by its
curvature, so numbers of any scale converge alike, and gradients are in standard errors.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from streamlogit.engine.results import DesignMatrix
from streamlogit.jit.decorators import cast_to_int64, jit_inline, kernel
from streamlogit.jit.memory import prefetch_range

Vector = NDArray[np.float64]

INTERCEPT_SLOT = 0
ROUND_ITERATIONS = 60  # between measurements of the curvature
MAX_ITERATIONS = 1200
GRADIENT_TOLERANCE = 1e-4
PREFETCH_FEATURES = 256
MIN_VARIANCE = 1e-10  # as a fraction of the mean square; below it, a feature is constant


class Targets(NamedTuple):
    """What is known of each row. Its likelihood is P(`labels`) + (1 − `exposures`)·P(other)."""

    labels: NDArray[np.int8]  # 0 or 1
    exposures: Vector  # 1 if it is labelled, q if it is silent, and 0 to exclude it


class FeatureMatrix(NamedTuple):
    batches: list[DesignMatrix]
    slot_count: int

    def compute_cost(self, targets: Targets, theta: Vector) -> tuple[float, Vector]:
        """Return the negative log-likelihood of `targets` under `theta`, and its gradient."""
        gradient = np.zeros(self.slot_count)
        batches = self._iterate_batches(targets)
        return sum(_add_cost(*batch, theta, gradient) for batch in batches), gradient

    def compute_moments(self, targets: Targets, theta: Vector) -> tuple[Vector, Vector]:
        """Return the sums of q·h(1 − h)·x and of q·h(1 − h)·x², by slot."""
        sums, squares = np.zeros((2, self.slot_count))
        for batch in self._iterate_batches(targets):
            _add_moments(*batch, theta, sums, squares)
        return sums, squares

    def compute_log_odds(self, theta: Vector) -> Vector:
        """Return θ·x for each row that is not a duplicate."""
        parts = [np.empty(len(batch.ends)) for batch in self.batches]
        for batch, part in zip(self.batches, parts, strict=True):
            _write_margins(batch, theta, part)
        is_original = np.concatenate([batch.sequence_numbers >= 0 for batch in self.batches])
        return np.asarray(np.concatenate(parts)[is_original])

    def count_occurrences(self) -> NDArray[np.intp]:
        counts = np.zeros(self.slot_count, np.intp)
        for batch in self.batches:
            counts += np.bincount(batch.slots, minlength=self.slot_count)
        return counts

    def _iterate_batches(self, targets: Targets) -> Iterator[tuple[DesignMatrix, Targets]]:
        start = 0
        for batch in self.batches:
            rows = slice(start, start + len(batch.ends))
            yield batch, Targets(targets.labels[rows], targets.exposures[rows])
            start = rows.stop


class Penalty(NamedTuple):
    strength: float
    factors: Vector | None = None  # by slot, where some weights are penalized more than others

    def get_strengths(self, slots: NDArray[np.intp]) -> Vector | float:
        return self.strength if self.factors is None else self.strength * self.factors[slots]


class Solution(NamedTuple):
    theta: Vector
    cost: float
    iteration_count: int
    has_converged: bool


def minimize_cost(
    matrix: FeatureMatrix,
    targets: Targets,
    penalty: Penalty,
    tolerance: float,
    on_iteration: Callable[[], object],
    start: Vector | None = None,
) -> Solution:
    """Iterate from `start` until an iteration lowers the cost by under the fraction `tolerance`."""
    if start is None:
        start = np.zeros(matrix.slot_count)
        zeros, ones = np.bincount(targets.labels, targets.exposures, minlength=2) + 0.5
        start[INTERCEPT_SLOT] = math.log(ones / zeros)
    solution = Solution(start, math.inf, 0, False)
    while not solution.has_converged and solution.iteration_count < MAX_ITERATIONS:
        solution = _run_round(matrix, targets, penalty, tolerance, on_iteration, solution)
    return solution


def _run_round(
    matrix: FeatureMatrix,
    targets: Targets,
    penalty: Penalty,
    tolerance: float,
    on_iteration: Callable[[], object],
    previous: Solution,
) -> Solution:
    """Precondition by the curvature at `previous`, and run up to `ROUND_ITERATIONS` from there."""
    sums, squares = matrix.compute_moments(targets, previous.theta)
    total = sums[INTERCEPT_SLOT]
    # A slot that repeats in a row can make the difference negative.
    variances = np.abs(squares - sums**2 / total)
    free = np.flatnonzero(variances > MIN_VARIANCE * squares)
    free = free[free != INTERCEPT_SLOT]
    strength = penalty.get_strengths(free)
    means, scales = sums[free] / total, 1 / np.sqrt(variances[free] + strength)
    intercept_scale = 1 / math.sqrt(total)
    theta, initial_weights = previous.theta.copy(), previous.theta[free]

    def set_theta(point: Vector) -> Vector:
        change = point[1:] * scales
        weights: Vector = initial_weights + change
        theta[free] = weights
        intercept = previous.theta[INTERCEPT_SLOT] + point[0] * intercept_scale
        theta[INTERCEPT_SLOT] = intercept - means @ change
        return weights

    def evaluate_objective(point: Vector) -> tuple[float, Vector]:
        weights = set_theta(point)
        loss, gradient = matrix.compute_cost(targets, theta)
        slopes = gradient[free] + strength * weights - means * gradient[INTERCEPT_SLOT]
        return (
            loss + float(strength * weights @ weights) / 2,
            np.append(gradient[INTERCEPT_SLOT] * intercept_scale, slopes * scales),
        )

    result = minimize(
        evaluate_objective,
        np.zeros(len(free) + 1),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: on_iteration(),
        options={"maxiter": ROUND_ITERATIONS, "ftol": tolerance, "gtol": GRADIENT_TOLERANCE},
    )
    set_theta(result.x)
    has_converged = bool(result.success or previous.cost - result.fun <= tolerance * result.fun)
    return Solution(theta, float(result.fun), previous.iteration_count + result.nit, has_converged)


@jit_inline
def _get_row_range(design: DesignMatrix, row: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(design.ends[row - 1] if row else 0), np.uint64(design.ends[row])


@jit_inline
def _compute_margin(design: DesignMatrix, row: int, theta: Vector) -> float:
    margin, (start, end) = 0.0, _get_row_range(design, row)
    later = cast_to_int64(start) + PREFETCH_FEATURES, cast_to_int64(end) + PREFETCH_FEATURES
    prefetch_range(design.slots, *later)
    prefetch_range(design.values, *later)
    for index in range(start, end):
        margin += theta[np.uint32(design.slots[index])] * design.values[index]
    return margin


@jit_inline
def _compute_softplus(x: float) -> tuple[float, float]:
    """Return ln(1 + exp(`x`)) and its derivative."""
    small = math.exp(-abs(x))
    return max(x, 0.0) + math.log1p(small), (1.0 if x > 0 else small) / (1.0 + small)


@kernel
def _write_margins(design: DesignMatrix, theta: Vector, margins: Vector) -> None:
    for row in range(len(margins)):
        margins[row] = _compute_margin(design, row, theta)


@kernel
def _add_cost(design: DesignMatrix, targets: Targets, theta: Vector, gradient: Vector) -> float:
    cost = 0.0
    for row, exposure in enumerate(targets.exposures):
        if not exposure:
            continue
        sign = 1.0 - 2.0 * targets.labels[row]
        other_log_odds = sign * _compute_margin(design, row, theta)
        loss, error = _compute_softplus(other_log_odds)
        if exposure < 1:
            relief, posterior = _compute_softplus(other_log_odds + math.log1p(-exposure))
            loss, error = loss - relief, error - posterior
        cost += loss
        for index in range(*_get_row_range(design, row)):
            gradient[np.uint32(design.slots[index])] += sign * error * design.values[index]
    return cost


@kernel
def _add_moments(
    design: DesignMatrix, targets: Targets, theta: Vector, sums: Vector, squares: Vector
) -> None:
    for row, exposure in enumerate(targets.exposures):
        if not exposure:
            continue
        small = math.exp(-min(abs(_compute_margin(design, row, theta)), 30.0))
        weight = exposure * small / (1.0 + small) ** 2
        for index in range(*_get_row_range(design, row)):
            slot, weighted = np.uint32(design.slots[index]), weight * design.values[index]
            sums[slot] += weighted
            squares[slot] += weighted * design.values[index]
