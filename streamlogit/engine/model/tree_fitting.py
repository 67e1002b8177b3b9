"""Fits boosted trees to a sample with XGBoost, and converts them for the kernel.

The objective is the same likelihood as the linear model's: a silent row has the soft label of its
posterior. Negatives are down-weighted, so that Newton steps suit a rare class, and the logarithm
of that factor is added to the margin. The gradients use no libm, so every CPU fits the same trees.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
lazy import xgboost

from streamlogit.engine.model.likelihood import compute_posterior
from streamlogit.engine.model.tree_sample import SampleEntry, TreeSample, compute_sample_weights
from streamlogit.engine.model.trees import MAX_LEAF_COUNT, NODES_PER_TREE, TreeEnsemble, TreeNode
from streamlogit.jit.arithmetic import compute_log, compute_sigmoid
from streamlogit.jit.decorators import kernel
from streamlogit.jit.structs import StructArray

PARAMETERS = {
    "tree_method": "hist",
    "grow_policy": "lossguide",
    "max_depth": 8,
    "max_leaves": MAX_LEAF_COUNT,
    "max_bin": 128,
    "eta": 0.15,
    "lambda": 5.0,
    "min_child_weight": 1.0,
    "colsample_bytree": 0.4,
    "base_score": 0.0,
    "disable_default_eval_metric": True,
    "nthread": 1,
    "seed": 0,
    "verbosity": 0,
}
NEGATIVES_PER_POSITIVE = 10.0
MIN_HESSIAN_EXPOSURE = 0.25
MAX_INPUT = 1e30  # XGBoost rejects infinity, and its outer bin edges overflow near it.
# The trees skip an event whose linear odds are under this fraction of the base rate's.
MIN_ODDS_RATIO = 0.0005


class FittedTrees(NamedTuple):
    nodes: StructArray[TreeNode]
    intercept: float
    min_linear_log_odds: float


def warm_up() -> None:
    """Import XGBoost and compile the kernels, which would otherwise slow the first refit."""
    xgboost.get_config()
    empty = np.zeros(0, np.float32)
    _compute_gradients(SampleEntry.create_array(0), np.zeros(0), empty, 1.0, 0.0, empty, empty)
    _compute_logarithm(1.0)


def fit_trees(sample: TreeSample, tree_count: int) -> FittedTrees | None:
    """Fit `tree_count` trees to `sample`. Return None if it lacks a class or a varying value."""
    entries, values = (
        sample.entries[: sample.header.row_count],
        sample.values[: sample.header.row_count],
    )
    is_positive, weights = entries["is_positive"], compute_sample_weights(sample)
    lows, highs = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    columns = np.flatnonzero((lows < highs) | ((lows == highs) & np.isnan(values).any(axis=0)))
    if is_positive.all() or not is_positive.any() or not len(columns):
        return None
    positive_weight = float(weights[is_positive].cumsum()[-1])
    negative_weight = float((weights * entries["exposure"])[~is_positive].cumsum()[-1])
    negative_factor = min(NEGATIVES_PER_POSITIVE * positive_weight / negative_weight, 1.0)
    base_odds = positive_weight / negative_weight
    offset = _compute_logarithm(base_odds / negative_factor)
    weights *= np.count_nonzero(is_positive) / positive_weight
    gradients, hessians = np.empty((2, len(weights)), np.float32)

    def compute_objective(margins: NDArray[np.float32], _: object) -> tuple[Any, Any]:
        margins = np.array(margins, np.float32).reshape(-1)
        _compute_gradients(entries, weights, margins, negative_factor, offset, gradients, hessians)
        return gradients, hessians

    inputs = values[:, columns].clip(-MAX_INPUT, MAX_INPUT)
    matrix = xgboost.QuantileDMatrix(inputs, max_bin=PARAMETERS["max_bin"], nthread=1)
    booster = xgboost.train(PARAMETERS, matrix, tree_count, obj=compute_objective)
    trees = msgspec.json.decode(booster.save_raw("json"))["learner"]["gradient_booster"]["model"][
        "trees"
    ]
    nodes = TreeNode.create_array(tree_count, NODES_PER_TREE)
    nodes["value_index"] = -1
    for tree_index, tree in enumerate(trees):
        _convert_tree(tree, columns, nodes[tree_index, :])
    return FittedTrees(
        nodes, _compute_logarithm(base_odds), _compute_logarithm(MIN_ODDS_RATIO * base_odds)
    )


def install_trees(ensemble: TreeEnsemble, trees: FittedTrees) -> None:
    header = ensemble.header
    ensemble.nodes[:], header.tree_count = trees.nodes, len(trees.nodes)
    header.intercept, header.min_linear_log_odds = trees.intercept, trees.min_linear_log_odds


def _convert_tree(
    tree: dict[str, Any], columns: NDArray[np.intp], nodes: StructArray[TreeNode]
) -> None:
    """Write a `tree` of XGBoost's JSON format, over the values `columns`, to `nodes`."""
    lefts, conditions, covers = tree["left_children"], tree["split_conditions"], tree["sum_hessian"]
    parents = [0, *tree["parents"][1:]]
    means = list(conditions)  # A leaf's condition is its value.
    for index, left in reversed(list(enumerate(lefts))):
        if left < 0:
            nodes[index] = -1, 0.0, means[index], 0, parents[index], False
            continue
        assert tree["right_children"][index] == left + 1
        total = covers[left] * means[left] + covers[left + 1] * means[left + 1]
        means[index] = total / (covers[left] + covers[left + 1])
        column, is_missing_right = (
            columns[tree["split_indices"][index]],
            not tree["default_left"][index],
        )
        nodes[index] = (
            column,
            conditions[index],
            means[index],
            left,
            parents[index],
            is_missing_right,
        )


@kernel
def _compute_logarithm(x: float) -> float:
    return compute_log(x)


@kernel
def _compute_gradients(
    entries: StructArray[SampleEntry],
    weights: NDArray[np.float64],
    margins: NDArray[np.float32],
    negative_factor: float,
    offset: float,
    gradients: NDArray[np.float32],
    hessians: NDArray[np.float32],
) -> None:
    """Write the objective's `gradients` and `hessians` at `margins` plus `offset`."""
    for index, entry in enumerate(entries):
        tilted, label = compute_sigmoid(min(margins[index] + offset, 30.0)), 1.0
        if not entry.is_positive:
            probability = tilted * negative_factor / (tilted * negative_factor + 1.0 - tilted)
            label = compute_posterior(probability, entry.exposure, False)
        negative = negative_factor * (1.0 - label)
        gradients[index] = weights[index] * (label * (tilted - 1.0) + negative * tilted)
        curvature = (label + negative) * max(entry.exposure, MIN_HESSIAN_EXPOSURE)
        hessians[index] = weights[index] * curvature * max(tilted * (1.0 - tilted), 1e-6)
