"""Logistic regression by gradient descent: one classifier, or one for each class.

A feature's θ is its weight times two multipliers: its group's, and a global one. Plain SGD leaves
the multipliers at 1. The adaptive optimizer gives weights AdaGrad steps, which find a direction,
and learns the multipliers by descending the same cost, which finds the step size. They rise while
scores are underconfident, and fall while scores are overconfident or a group is only noise.

Each step also shrinks the weight as much as the step size has just shrunk, as dual averaging does,
so a word's first occurrence does not outweigh the rest. Sums of squared gradients are capped, so
the step size never decays to zero.

Most events have tiny errors. An error below `min_error` is sampled: it is rounded up to that with
a probability proportional to its size, and otherwise down to zero. The expected gradient is the
same, and under a calibrated model its variance grows by a fraction of at most `min_error`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config.model import ModelConfig
from streamlogit.engine.features.plan import Group
from streamlogit.engine.features.vector import SparseVector
from streamlogit.engine.model.optimizer import (
    LANE_COUNT,
    UpdateBuffer,
    Weight,
    add_update,
    apply_updates,
    create_update_buffer,
)
from streamlogit.jit.arithmetic import compute_sigmoid
from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.struct_pointer import load_struct
from streamlogit.jit.structs import Float32, Float64, Int64, Struct, StructArray, stored_as

GLOBAL_MULTIPLIER_RATE, GROUP_MULTIPLIER_RATE = 0.1, 0.15
MAX_MULTIPLIER = 50.0
MAX_MULTIPLIER_SQUARED_SUM = 1e4
# Within this bound, a score is never exactly 0 or 1.
MAX_LOG_ODDS = 36.0
# `min_error` ramps up over this many examples, since a new model needs every step.
SAMPLING_WARM_UP_EXAMPLES = 1 << 18


class Multiplier(Struct):
    value: Float64 = stored_as("value")
    squared_gradient_sum: Float64 = stored_as("squares")
    negative_gradient: Float64 = stored_as("gradient")


class OptimizerConfig(Struct):
    learning_rate: Float64  # zero selects the adaptive optimizer
    l2: Float32
    batch_size: Int64
    min_error: Float64


class MinibatchCounts(Struct):
    example_count: Int64 = stored_as("examples")
    slot_count: Int64 = stored_as("slots")


class LogisticRegression(NamedTuple):
    config: OptimizerConfig
    weights: StructArray[Weight]  # (slots, outputs)
    updates: UpdateBuffer
    multipliers: StructArray[Multiplier]  # (outputs, groups + 1): the last is the global one
    # The results of the last `predict_probabilities`.
    log_odds: NDArray[np.float64]  # (outputs, groups + 1): by group, and then their sum
    probabilities: NDArray[np.float64]
    errors: NDArray[np.float64]  # y − h by output: the input of `apply_gradient`
    # The current minibatch. The arrays are empty if batch_size is 1.
    batch: MinibatchCounts
    batch_gradient: NDArray[np.float32]  # (slots, outputs): summed, and negated
    batch_slots: NDArray[np.uint32]
    batch_groups: NDArray[np.int32]  # by slot: its group index + 1, or 0 if it is not in the batch


def create_model(
    config: ModelConfig, slot_count: int, groups: StructArray[Group], max_feature_count: int
) -> LogisticRegression:
    output_count = max(len(config.classes), 1)
    optimizer = OptimizerConfig.create()
    optimizer.learning_rate, optimizer.l2 = config.learning_rate or 0.0, config.l2 or 0.0
    optimizer.batch_size = config.batch_size
    if not (optimizer.learning_rate or optimizer.l2):
        # Well below the square root of epsilon, an AdaGrad step is proportional to its error.
        optimizer.min_error = math.sqrt(groups["epsilon"].min()) / 4
    multipliers = Multiplier.create_array(output_count, len(groups) + 1)
    multipliers["value"] = 1.0
    batch_capacity = slot_count if config.batch_size > 1 else 0
    weights = Weight.create_array(slot_count, output_count)
    return LogisticRegression(
        optimizer,
        weights,
        create_update_buffer(weights, max_feature_count),
        multipliers,
        np.zeros(multipliers.shape),
        np.zeros(output_count),
        np.zeros(output_count),
        MinibatchCounts.create(),
        np.zeros((batch_capacity, output_count), np.float32),
        np.zeros(batch_capacity, np.uint32),
        np.zeros(batch_capacity, np.int32),
    )


def discard_minibatch(model: LogisticRegression) -> None:
    model.batch.example_count = model.batch.slot_count = 0
    model.batch_gradient[:] = model.batch_groups[:] = model.multipliers["negative_gradient"] = 0


@jit_inline
def get_multiplier(model: LogisticRegression, output: int, group_index: int) -> float:
    """Return the product of a group's multiplier and the global one."""
    multipliers = model.multipliers
    global_multiplier = multipliers[output, multipliers.shape[1] - 1]
    return multipliers[output, group_index].value * global_multiplier.value


@jit_inline
def convert_to_probability(log_odds: float) -> float:
    return compute_sigmoid(min(max(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS))


@jit_internal
def predict_probabilities(model: LogisticRegression, features: SparseVector) -> None:
    """Set `model.log_odds` and `model.probabilities` from `features`."""
    weights, slots, values = model.weights, features.slots, features.values
    group_count, log_odds = np.uint64(len(features.starts)), model.log_odds
    for output in range(np.uint64(weights.shape[1])):
        total, multipliers = 0.0, model.multipliers[output, :]
        global_multiplier = multipliers[group_count].value
        for group in range(group_count):
            product = 0.0
            for index in range(np.uint64(features.starts[group]), np.uint64(features.ends[group])):
                product += np.float64(weights[slots[index], output].value) * values[index]
            log_odds[output, group] = product * (multipliers[group].value * global_multiplier)
            total += log_odds[output, group]
        log_odds[output, group_count] = total
        model.probabilities[output] = convert_to_probability(total)


@jit_internal
def apply_gradient(
    model: LogisticRegression,
    groups: StructArray[Group],
    features: SparseVector,
    example_count: int,
    draw: float,
) -> bool:
    """Learn from `model.errors` for the last prediction. Return whether that ended a minibatch.

    `example_count` is the number of earlier examples, and the uniform `draw` samples small errors.
    """
    config, batch = model.config, model.batch
    min_error = config.min_error * min(example_count / SAMPLING_WARM_UP_EXAMPLES, 1.0)
    for output in range(len(model.errors)):
        error = model.errors[output]
        if abs(error) < min_error * draw:
            continue
        error = math.copysign(max(abs(error), min_error), error)
        multipliers, log_odds = model.multipliers[output, :], model.log_odds[output]
        for group in range(np.uint64(len(multipliers))):
            multipliers[group].negative_gradient += error * log_odds[group]
        if config.batch_size > 1:
            _add_to_minibatch(model, features, output, np.float32(error))
        else:
            _update_weights(model, groups, features, output, np.float32(error))
            _update_multipliers(model, output)
    batch.example_count += 1
    if batch.example_count < config.batch_size:
        return False
    if config.batch_size > 1:
        _apply_minibatch(model, groups)
    batch.example_count = 0
    return True


@jit_inline
def _update_weights(
    model: LogisticRegression,
    groups: StructArray[Group],
    features: SparseVector,
    output: int,
    error: np.float32,
) -> None:
    slots, values, output_count = features.slots, features.values, np.uint64(len(model.errors))
    count, updates = np.uint64(0), load_struct(model.updates)
    for group in range(np.uint64(len(groups))):
        epsilon = groups[group].epsilon
        l2 = np.float32(model.config.l2 if group else np.float32(0))
        for index in range(np.uint64(features.starts[group]), np.uint64(features.ends[group])):
            weight_index = slots[index] * output_count + np.uint64(output)
            count = add_update(updates, count, weight_index, error * values[index], l2, epsilon)
    apply_updates(model.updates, count, model.config.learning_rate)


@jit_inline
def _update_multipliers(model: LogisticRegression, output: int) -> None:
    multipliers, is_adaptive = model.multipliers[output, :], not model.config.learning_rate
    for group, multiplier in enumerate(multipliers):
        gradient = multiplier.negative_gradient
        if gradient and is_adaptive:
            total = multiplier.squared_gradient_sum + gradient**2
            is_global = group == len(multipliers) - 1
            rate = GLOBAL_MULTIPLIER_RATE if is_global else GROUP_MULTIPLIER_RATE
            step = rate * (np.float32(gradient) / np.sqrt(np.float32(1.0 + total)))
            value = multiplier.value * (1.0 + step * (1.0 + step / 2))  # about exp(step)
            multiplier.value = min(max(value, 1 / MAX_MULTIPLIER), MAX_MULTIPLIER)
            multiplier.squared_gradient_sum = min(total, MAX_MULTIPLIER_SQUARED_SUM)
        multiplier.negative_gradient = 0.0


@jit_internal
def _add_to_minibatch(
    model: LogisticRegression, features: SparseVector, output: int, error: np.float32
) -> None:
    for group in range(len(features.starts)):
        for index in range(features.starts[group], features.ends[group]):
            slot = features.slots[index]
            model.batch_gradient[slot, output] += error * features.values[index]
            if not model.batch_groups[slot]:
                model.batch_groups[slot] = group + 1
                model.batch_slots[model.batch.slot_count] = slot
                model.batch.slot_count += 1


@jit_internal
def _apply_minibatch(model: LogisticRegression, groups: StructArray[Group]) -> None:
    # The gradient is a sum. Plain SGD divides it by the size; AdaGrad is invariant to its scale.
    size, updates = model.config.batch_size, model.updates
    learning_rate = model.config.learning_rate / size
    output_count, count = len(model.errors), np.uint64(0)
    for slot in model.batch_slots[: model.batch.slot_count]:
        group = model.batch_groups[slot] - 1
        l2, epsilon = np.float32(model.config.l2 * size if group else 0), groups[group].epsilon
        for output in range(output_count):
            index, gradient = np.uint64(slot * output_count + output), model.batch_gradient[slot]
            count = add_update(updates, count, index, gradient[output], l2, epsilon)
            if count == LANE_COUNT:
                apply_updates(updates, count, learning_rate)
                count = np.uint64(0)
            gradient[output] = 0
        model.batch_groups[slot] = 0
    apply_updates(updates, count, learning_rate)
    model.batch.slot_count = 0
    for output in range(output_count):
        _update_multipliers(model, output)
