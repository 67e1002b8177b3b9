"""Exports the design matrix for a batch fit, and imports the fitted weights."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features import encoder, kinds
from streamlogit.engine.features.row import Row
from streamlogit.engine.features.scales import SCALE_WINDOW_SIZE, update_scale
from streamlogit.engine.features.vector import SparseVector
from streamlogit.engine.model.optimizer import MAX_SQUARED_GRADIENT_SUM
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.engine.results import DesignMatrix
from streamlogit.jit.decorators import jit_inline, jit_internal

# The least squared gradient sum of a fitted weight, so that its first online step is small.
MIN_FITTED_SQUARED_SUM = 1.0


class _LinearTerms(NamedTuple):
    group_index: int
    slots: NDArray[np.int64]
    missing_slots: NDArray[np.int64]
    centers: NDArray[np.float64]
    units: NDArray[np.float64]  # the change in each number that changes its feature by one


def _get_linear_terms(state: EngineState) -> _LinearTerms:
    plan, scales, count = state.plan, state.scales, len(state.scales)
    group_index = int(np.argmax(plan.groups["kind"] == kinds.LINEAR))
    first_term = plan.groups["first_term"][group_index]
    salts = plan.terms["salt"][first_term : first_term + count]
    slots, missing_slots = (
        ((salts + np.uint64(offset)) & plan.slot_mask).astype(np.int64)
        for offset in (encoder.ZERO_OFFSET, encoder.MISSING_OFFSET)
    )
    if not plan.standardizes:
        return _LinearTerms(group_index, slots, missing_slots, np.zeros(count), np.ones(count))
    spreads = np.where(scales["spread"] > 0, scales["spread"], math.inf)
    units = spreads / plan.groups["scale"][group_index]
    return _LinearTerms(group_index, slots, missing_slots, scales["center"], units)


def get_linear_coefficients(state: EngineState, output: int) -> list[float]:
    """Return θ for each unscaled number, under the linear encoding."""
    terms, multipliers = _get_linear_terms(state), state.model.multipliers["value"][output]
    weights = state.model.weights["value"][terms.slots, output]
    return list((weights * multipliers[terms.group_index] * multipliers[-1] / terms.units).tolist())


def load_fitted_weights(
    state: EngineState,
    slots: NDArray[np.int32],
    theta: NDArray[np.float64],
    curvature: NDArray[np.float64],
    class_counts: NDArray[np.int64],
) -> None:
    """Set the weights of `slots` to `theta`, with step sizes that reflect their `curvature`."""
    model, group_scales = state.model, state.plan.groups["scale"]
    values, squared_sums = np.zeros(model.weights.shape), np.zeros(model.weights.shape)
    values[slots], squared_sums[slots] = theta, curvature

    # The design matrix has an intercept of 1 and unscaled numbers; the encoder scales both.
    terms = _get_linear_terms(state)
    center_terms = values[terms.slots] * terms.centers[:, None]
    values[0] = (values[0] + center_terms.sum(axis=0)) / group_scales[0]
    values[terms.missing_slots] -= center_terms / group_scales[terms.group_index]
    values[terms.slots] *= np.nan_to_num(terms.units, posinf=0.0)[:, None]
    squared_sums[terms.slots] = squared_sums[0]
    state.scales["count"][state.scales["spread"] > 0] = SCALE_WINDOW_SIZE

    model.weights["value"] = values
    squared_sums = np.clip(squared_sums, MIN_FITTED_SQUARED_SUM, MAX_SQUARED_GRADIENT_SUM)
    model.weights["squared_gradient_sum"] = squared_sums
    model.multipliers["value"] = 1.0
    model.multipliers["squared_gradient_sum"] = MAX_SQUARED_GRADIENT_SUM
    state.class_counts.example_counts[: len(class_counts)] = class_counts
    state.class_counts.is_ready, state.config.locks_weights = True, False
    state.counters.example_count += int(class_counts.sum())
    state.counters.model_version += 1


@jit_inline
def has_design_capacity(design: DesignMatrix, features: SparseVector, row_index: int) -> bool:
    end = design.ends[row_index - 1] if row_index else 0
    return bool(end + len(features.slots) <= len(design.slots))


@jit_internal
def append_design_row(state: EngineState, row: Row, design: DesignMatrix, row_index: int) -> None:
    """Write the features of `row` to row `row_index` of `design`, in place of a prediction."""
    layout, features, groups = state.plan.layout, state.features, state.plan.groups
    encoder.encode_row(state.plan, state.scales, row, features, False)
    for output in range(len(state.model.probabilities)):
        state.model.probabilities[output] = 0.5
    end = design.ends[row_index - 1] if row_index else 0
    for group in range(len(groups)):
        for index in range(features.starts[group], features.ends[group]):
            value = features.values[index] if group else 1.0
            if groups[group].kind == kinds.LINEAR:
                number_index = features.origins[index] - 1
                unscaled = row.values[layout.first_number + number_index]
                value = value if math.isnan(unscaled) else unscaled
                update_scale(state.scales[number_index], unscaled)
            design.slots[end], design.values[end] = features.slots[index], value
            end += 1
    design.ends[row_index], design.sequence_numbers[row_index] = end, state.store.queue.end
