"""Adds trees to a batch fit, with the weight that does best on the newest rows."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.model.tree_fitting import fit_trees, install_trees
from streamlogit.engine.model.tree_sample import (
    TreeSample,
    compute_sample_weights,
    copy_sample,
    keep_rows,
)
from streamlogit.engine.model.trees import MAX_TREE_WEIGHT, TreeEnsemble, compute_margin
from streamlogit.jit.decorators import kernel

VALIDATION_FRACTION = 0.25
MIN_VALIDATION_COUNT = 10  # of each class


def fit_validated_trees(
    ensemble: TreeEnsemble, sample: TreeSample, linear_log_odds: NDArray[np.float64]
) -> None:
    """Fit `ensemble` to `sample`. `linear_log_odds` are the linear fit's, by sequence number."""
    entries, training = sample.entries[: sample.header.row_count], copy_sample(sample)
    is_held_out = entries["sequence_number"] >= (1 - VALIDATION_FRACTION) * len(linear_log_odds)
    keep_rows(training, ~is_held_out)
    rows = np.flatnonzero(is_held_out)
    is_positive, exposures = entries["is_positive"][rows], entries["exposure"][rows]
    if np.bincount(is_positive, minlength=2).min() < MIN_VALIDATION_COUNT:
        return
    if not (trees := fit_trees(training, len(ensemble.nodes))):
        return
    install_trees(ensemble, trees)
    linear, margins = linear_log_odds[entries["sequence_number"][rows]], np.empty(len(rows))
    _compute_margins(ensemble, sample.values[rows], linear, margins)
    row_weights = compute_sample_weights(sample)[rows]

    def compute_loss(weight: float) -> float:
        log_odds = np.clip(linear + weight * np.nan_to_num(margins - linear), -30, 30)
        scores = 1 / (1 + np.exp(-log_odds))
        return float(-row_weights @ np.log(np.where(is_positive, scores, 1 - exposures * scores)))

    ensemble.header.weight = min(np.linspace(0, MAX_TREE_WEIGHT, 15).tolist(), key=compute_loss)
    install_trees(ensemble, fit_trees(sample, len(ensemble.nodes)) or trees)


@kernel
def _compute_margins(
    ensemble: TreeEnsemble,
    values: NDArray[np.float32],
    linear_log_odds: NDArray[np.float64],
    margins: NDArray[np.float64],
) -> None:
    for index in range(len(margins)):
        margins[index] = compute_margin(ensemble, values[index], linear_log_odds[index])
