"""Chooses the L2 penalty for a fit, by the loss on rows that trial fits did not see."""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.offline.training.lbfgs import (
    FeatureMatrix,
    Penalty,
    Targets,
    Vector,
    minimize_cost,
)

# A strength is l2 times the number of rows. The best one hardly depends on how many there are, so
# it can be found on a part of a large file.
STRENGTHS = np.geomspace(1e2, 1e-8, 21).tolist()
MAX_TRIAL_FEATURES = 30_000_000
MIN_COMMON_COUNT = 100  # rows with a feature
RARITY_POWER = 4
FOLD_COUNT = 5
MIN_SINGLE_FOLD_COUNT = 200  # with fewer rows of the rarer class, one fold is too noisy
TRIAL_TOLERANCE = 1e-4
STOPPING_LOSS_RATIO = 1.003
MIN_GAIN = 1.0  # in summed log loss; a smaller gain is noise

Trial = tuple[Targets, Targets]  # to fit, and to hold out


class TrialResult(NamedTuple):
    loss: float  # on the rows held out
    penalty: Penalty


def choose_penalty(
    matrix: FeatureMatrix,
    problems: list[Targets],
    has_times: bool,
    on_iteration: Callable[[], object],
) -> Penalty:
    """Return the penalty with the least held-out loss on `problems`: uniform, or heavier if rare.

    A rare word is evidence, but a rare, narrow bin of a number only memorizes its rows.
    """
    trials = [trial for targets in problems for trial in _create_trials(matrix, targets, has_times)]
    results = list(_evaluate_penalties(matrix, trials, map(Penalty, STRENGTHS), on_iteration))
    uniform = min(results, key=attrgetter("loss")).penalty
    factors = (
        np.maximum(MIN_COMMON_COUNT / np.maximum(matrix.count_occurrences(), 1), 1) ** RARITY_POWER
    )
    weighted = (
        Penalty(strength, factors) for strength in STRENGTHS if strength <= uniform.strength
    )
    results += _evaluate_penalties(matrix, trials, weighted, on_iteration)
    best = min(results, key=attrgetter("loss"))
    return (best if best.loss < results[0].loss - MIN_GAIN else results[0]).penalty


def _evaluate_penalties(
    matrix: FeatureMatrix,
    trials: list[Trial],
    penalties: Iterable[Penalty],
    on_iteration: Callable[[], object],
) -> Iterator[TrialResult]:
    """Yield the held-out loss of each of `penalties`, until it is clearly past its minimum."""
    thetas: list[Vector | None] = [None] * len(trials)
    min_loss = math.inf
    for penalty in penalties:
        loss = 0.0
        for index, (training, validation) in enumerate(trials):
            theta = minimize_cost(
                matrix, training, penalty, TRIAL_TOLERANCE, on_iteration, thetas[index]
            ).theta
            loss += matrix.compute_cost(validation, theta)[0]
            thetas[index] = theta
        yield TrialResult(loss, penalty)
        min_loss = min(min_loss, loss)
        if loss > min_loss * STOPPING_LOSS_RATIO:
            return


def _create_trials(matrix: FeatureMatrix, targets: Targets, has_times: bool) -> list[Trial]:
    """Split `targets` for validation: the last fifth if `has_times`, and else stratified folds."""
    rows = np.flatnonzero(targets.exposures)
    features_per_row = sum(len(batch.slots) for batch in matrix.batches) / len(targets.labels)
    max_row_count = max(int(MAX_TRIAL_FEATURES / features_per_row), FOLD_COUNT)
    if has_times:
        training, validation = np.split(
            rows[-max_row_count:], [len(rows[-max_row_count:]) * (FOLD_COUNT - 1) // FOLD_COUNT]
        )
        if (
            min(
                _count_minority_class(targets.labels[training]),
                _count_minority_class(targets.labels[validation]),
            )
            >= MIN_SINGLE_FOLD_COUNT // FOLD_COUNT
        ):
            return [(_select_rows(targets, training), _select_rows(targets, validation))]
    rows = np.random.default_rng(0).permutation(rows)[:max_row_count]
    rows = rows[
        np.argsort(targets.labels[rows], kind="stable")
    ]  # so that each fold gets both classes
    folds = np.arange(len(rows)) % FOLD_COUNT
    return [
        (_select_rows(targets, rows[folds != fold]), _select_rows(targets, rows[folds == fold]))
        for fold in range(
            min(
                FOLD_COUNT
                if _count_minority_class(targets.labels[rows]) < MIN_SINGLE_FOLD_COUNT
                else 1,
                len(rows),
            )
        )
    ]


def _count_minority_class(labels: NDArray[np.int8]) -> int:
    return int(np.bincount(labels, minlength=2).min())


def _select_rows(targets: Targets, rows: NDArray[np.intp]) -> Targets:
    exposures = np.zeros_like(targets.exposures)
    exposures[rows] = targets.exposures[rows]
    return Targets(targets.labels, exposures)
