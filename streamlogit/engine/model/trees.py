"""Evaluates boosted trees over a row's values, and blends their margin with the linear model's.

The score's log-odds are (1 − w)·linear + w·(trees + offset). The weight w and the offset start at
zero, and are learned from margins that were computed before their events were labelled. So trees
that do not generalize get no weight, and the blend stays calibrated.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.structs import (
    Bool,
    Float32,
    Float64,
    Int16,
    Int32,
    Int64,
    Struct,
    StructArray,
    UInt8,
    stored_as,
)

MAX_LEAF_COUNT = 16
NODES_PER_TREE = 2 * MAX_LEAF_COUNT
MAX_TREE_WEIGHT = 0.7
WEIGHT_LEARNING_RATE = 0.05
MAX_WEIGHT_SQUARED_SUM = 2000.0
MAX_OFFSET = 2.0
OFFSET_LEARNING_RATE = 0.25


class TreeNode(Struct):
    value_index: Int32 = stored_as("value_index")  # from a row's first number; -1 in a leaf
    threshold: Float32 = stored_as("threshold")  # A smaller value goes to the left.
    mean: Float32 = stored_as("mean")  # of the leaves below
    left: Int16 = stored_as("left")  # The right child follows the left.
    parent: UInt8 = stored_as("parent")
    is_missing_right: Bool = stored_as("missing_right")


class EnsembleHeader(Struct):
    tree_count: Int64 = stored_as("trees")
    intercept: Float64 = stored_as("intercept")
    min_linear_log_odds: Float64 = stored_as("min_linear")  # The trees skip an event below it.
    weight: Float64 = stored_as("weight")
    squared_gradient_sum: Float64 = stored_as("squares")
    offset: Float64 = stored_as("offset")
    offset_squared_gradient_sum: Float64 = stored_as("offset_squares")


class TreeEnsemble(NamedTuple):
    header: EnsembleHeader
    nodes: StructArray[TreeNode]  # (maximum trees, NODES_PER_TREE)
    # Scratch space: the last prediction's LINEAR_LOG_ODDS and APPLIED_WEIGHT.
    prediction: NDArray[np.float64]
    leaves: NDArray[np.uint8]  # by tree: the node that the last margin ended in


LINEAR_LOG_ODDS, APPLIED_WEIGHT = range(2)


def create_ensemble(max_tree_count: int) -> TreeEnsemble:
    nodes = TreeNode.create_array(max_tree_count, NODES_PER_TREE)
    return TreeEnsemble(
        EnsembleHeader.create(), nodes, np.zeros(2), np.zeros(max_tree_count, np.uint8)
    )


@jit_inline
def _find_child(node: TreeNode, values: NDArray[np.float32]) -> np.uint64:
    value = values[np.uint64(node.value_index)]
    is_right = (value >= node.threshold) | (math.isnan(value) & node.is_missing_right)
    return np.uint64(cast_to_int64(node.left) + is_right)


@jit_internal
def compute_margin(ensemble: TreeEnsemble, values: NDArray[np.float32], linear: float) -> float:
    """Return the trees' log-odds for `values`, or NaN if `linear` log-odds skip the trees."""
    header = ensemble.header
    if not header.tree_count or linear < header.min_linear_log_odds:
        return math.nan
    margin = header.intercept
    for tree_index in range(np.uint64(header.tree_count)):
        nodes, index = ensemble.nodes[tree_index, :], np.uint64(0)
        while nodes[index].value_index >= 0:
            index = _find_child(nodes[index], values)
        margin += nodes[index].mean
        ensemble.leaves[tree_index] = index
    return margin


@jit_inline
def blend_log_odds(ensemble: TreeEnsemble, linear: float, margin: float) -> float:
    """Return the blend of `linear` and the trees' `margin`, and record it as the prediction."""
    prediction = ensemble.prediction
    weight = 0.0 if math.isnan(margin) else ensemble.header.weight
    prediction[LINEAR_LOG_ODDS], prediction[APPLIED_WEIGHT] = linear, weight
    return linear + weight * (margin + ensemble.header.offset - linear) if weight else linear


@jit_inline
def update_tree_weight(header: EnsembleHeader, negative_gradient: float) -> None:
    """Take an AdaGrad step on the trees' weight."""
    total = header.squared_gradient_sum + negative_gradient * negative_gradient
    weight = header.weight + WEIGHT_LEARNING_RATE * negative_gradient / math.sqrt(1.0 + total)
    header.weight = min(max(weight, 0.0), MAX_TREE_WEIGHT)
    header.squared_gradient_sum = min(total, MAX_WEIGHT_SQUARED_SUM)


@jit_inline
def update_tree_offset(header: EnsembleHeader, error: float) -> None:
    """Take an AdaGrad step on the offset of the trees' margin."""
    total = header.offset_squared_gradient_sum + error * error
    offset = header.offset + OFFSET_LEARNING_RATE * header.weight * error / math.sqrt(1.0 + total)
    header.offset = min(max(offset, -MAX_OFFSET), MAX_OFFSET)
    header.offset_squared_gradient_sum = min(total, MAX_WEIGHT_SQUARED_SUM)


@jit_internal
def add_tree_contributions(
    ensemble: TreeEnsemble, source_indexes: NDArray[np.int64], contributions: NDArray[np.float64]
) -> None:
    """Attribute the last margin: each split's change in the mean goes to its value's source."""
    weight = ensemble.prediction[APPLIED_WEIGHT]
    for tree_index in range(ensemble.header.tree_count if weight else 0):
        nodes, index = ensemble.nodes[tree_index, :], ensemble.leaves[tree_index]
        while index:
            node, index = nodes[index], nodes[index].parent
            change = np.float64(node.mean) - nodes[index].mean
            contributions[source_indexes[nodes[index].value_index]] += weight * change
