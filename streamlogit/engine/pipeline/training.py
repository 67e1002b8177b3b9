"""Turns a piece of evidence about a row into a gradient step. See `model.likelihood`."""

import math

from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.features.encoder import encode_row
from streamlogit.engine.features.layout import LINEAR_MARGIN, TREE_MARGIN
from streamlogit.engine.features.row import Row
from streamlogit.engine.features.scales import update_scale
from streamlogit.engine.labels.delay_distribution import get_blocked_report_rate
from streamlogit.engine.labels.label_status import PROBABILITY_UNIT, LabelStatus
from streamlogit.engine.model import guard, trees
from streamlogit.engine.model.counters import update_digest
from streamlogit.engine.model.likelihood import compute_posterior
from streamlogit.engine.model.logistic_regression import (
    apply_gradient,
    convert_to_probability,
    predict_probabilities,
)
from streamlogit.engine.pipeline import mail
from streamlogit.engine.pipeline.state import EngineState, get_predicted_score
from streamlogit.engine.policy.threshold import get_guard_threshold
from streamlogit.jit.arithmetic import draw_uniform
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal

# Above this, the variance of a holdout's steps costs more accuracy than the weight gains.
MAX_HOLDOUT_WEIGHT = 4.0
MIN_READY_EXAMPLES = 100
MIN_READY_EXAMPLES_PER_SIDE = 10


@jit_internal
def predict_row(state: EngineState, row: Row, is_training: bool) -> bool:
    """Encode and score `row`. Return whether it has an outlier.

    If `is_training`, outliers are clipped, and the trees' margin is the one that `row` was first
    scored with. Otherwise that margin is computed and written to `row`.
    """
    model, layout = state.model, state.plan.layout
    has_outlier = encode_row(state.plan, state.scales, row, state.features, is_training)
    predict_probabilities(model, state.features)
    if len(state.trees.nodes):
        linear, margin_index = model.log_odds[0, -1], layout.first_event_value + TREE_MARGIN
        if not is_training:
            values = row.values[layout.first_number :]
            row.values[margin_index] = trees.compute_margin(state.trees, values, linear)
            row.values[layout.first_event_value + LINEAR_MARGIN] = linear
        log_odds = trees.blend_log_odds(state.trees, linear, float(row.values[margin_index]))
        if log_odds != linear:
            model.probabilities[0] = convert_to_probability(log_odds)
    return has_outlier


@jit_internal
def train_on_label(
    state: EngineState, row: Row, status: LabelStatus, is_predicted: bool, max_error: float
) -> None:
    """Learn `status.label`, the first label of `row`, with an error of at most `max_error`.

    `is_predicted` says that the model's last prediction is for this row and is still current.
    """
    config, label = state.config, cast_to_int64(status.label)
    if config.locks_weights:
        return
    if not is_predicted:
        predict_row(state, row, True)
    _set_errors(state, row, label, (status.exposure * PROBABILITY_UNIT, 0.0), 1.0, max_error)
    _apply_errors(state, row, draw_uniform(_sum_example_counts(state)))
    _update_scales(state, row)
    count_example(state, label)
    if not config.is_positive[label]:
        _collect_canary(state, row)
    elif row.score < get_guard_threshold(state.threshold) / 2:
        state.guard.state.last_check_step -= guard.CONTRADICTION_STEPS


@jit_internal
def train_on_correction(
    state: EngineState, row: Row, label: int, previous_label: int, max_error: float
) -> None:
    """Step along the difference of the two labels' gradients, which is the same at any θ."""
    if state.config.locks_weights:
        return
    errors = state.model.errors
    predict_row(state, row, True)
    for output in range(len(errors)):
        previous_target = _get_target(state, output, previous_label)
        errors[output] = max_error * (_get_target(state, output, label) - previous_target)
    _apply_errors(state, row, draw_uniform(_sum_example_counts(state)))


@jit_internal
def train_on_retraction(state: EngineState, row: Row, label: int, max_error: float) -> None:
    """Step against the gradient that `label` had when `row` was scored."""
    if state.config.locks_weights:
        return
    errors, first_probability = state.model.errors, state.plan.layout.first_probability
    predict_row(state, row, True)
    for output in range(len(errors)):
        score = row.values[first_probability + output] if state.config.is_one_vs_all else row.score
        errors[output] = min(max(score - _get_target(state, output, label), -max_error), max_error)
    _apply_errors(state, row, draw_uniform(_sum_example_counts(state)))


@jit_internal
def train_on_silence(
    state: EngineState, row: Row, old_exposure: float, new_exposure: float, weight: float
) -> None:
    """Learn that `row` had no report while q went from `old_exposure` to `new_exposure`.

    `weight` is the importance weight of this step.
    """
    predict_row(state, row, True)
    if state.config.reads_mail:
        # Silence is scaled down as much as a report would be, or it would outweigh the reports.
        weight *= min(
            mail.get_error_bound(state) / max(1.0 - get_predicted_score(state), 1e-9), 1.0
        )
    _set_errors(state, row, NO_LABEL, (old_exposure, new_exposure), weight, 1.0)
    _apply_errors(state, row, draw_uniform(state.counters.digest))
    _update_scales(state, row)
    if new_exposure >= state.config.report_rate / 2:
        _collect_canary(state, row)


@jit_inline
def count_example(state: EngineState, label: int) -> None:
    state.counters.example_count += 1
    state.class_counts.example_counts[label] += 1
    update_readiness(state)


@jit_internal
def update_readiness(state: EngineState) -> None:
    counts, config = state.class_counts, state.config
    if counts.is_ready:
        return
    total = positive_count = largest_count = 0.0
    for label in range(len(counts.example_counts)):
        count = float(counts.example_counts[label])
        if label == config.negative_label:
            count = max(count, counts.silent_count)
        total += count
        positive_count += count * config.is_positive[label]
        largest_count = max(largest_count, count)
    one_side = positive_count if config.can_flag and positive_count < total else largest_count
    has_both_sides = min(one_side, total - one_side) >= MIN_READY_EXAMPLES_PER_SIDE
    counts.is_ready = total >= MIN_READY_EXAMPLES and has_both_sides


@jit_inline
def counts_silence(state: EngineState) -> bool:
    return state.config.negative_label != NO_LABEL


@jit_inline
def _get_class(state: EngineState, output: int) -> int:
    return output if state.config.is_one_vs_all else 1


@jit_inline
def _get_target(state: EngineState, output: int, label: int) -> float:
    return 1.0 if label == _get_class(state, output) else 0.0


@jit_inline
def _compute_error(
    state: EngineState, output: int, probability: float, label: int, exposures: tuple[float, float]
) -> float:
    """Return the change in the posterior from the first of `exposures` to `label` or the second."""
    is_default_class = _get_class(state, output) == state.config.negative_label
    before = compute_posterior(probability, exposures[0], is_default_class)
    if label == NO_LABEL:
        return compute_posterior(probability, exposures[1], is_default_class) - before
    return _get_target(state, output, label) - before


@jit_internal
def _set_errors(
    state: EngineState,
    row: Row,
    label: int,
    exposures: tuple[float, float],
    weight: float,
    max_error: float,
) -> None:
    """Set the model's errors for the last prediction, and update the trees' weight.

    The linear model learns from the mean of its own error and the blend's. The first keeps it
    accurate alone, and the second lets it overrule trees that do not know a new pattern yet.
    """
    model, prediction = state.model, state.trees.prediction
    for output in range(len(model.errors)):
        error = weight * _compute_error(
            state, output, model.probabilities[output], label, exposures
        )
        model.errors[output] = min(max(error, -max_error), max_error)
    values = row.values[state.plan.layout.first_event_value :]
    # The current linear model has learned from this event's neighbors, so it is not compared.
    difference = float(values[TREE_MARGIN] - values[LINEAR_MARGIN]) + state.trees.header.offset
    if len(state.trees.nodes) and not math.isnan(difference):
        log_odds = values[LINEAR_MARGIN] + state.trees.header.weight * difference
        error = weight * _compute_error(
            state, 0, convert_to_probability(log_odds), label, exposures
        )
        error = min(max(error, -max_error), max_error)
        trees.update_tree_weight(state.trees.header, error * difference)
        trees.update_tree_offset(state.trees.header, error)
    if prediction[trees.APPLIED_WEIGHT]:
        probability = convert_to_probability(prediction[trees.LINEAR_LOG_ODDS])
        error = weight * _compute_error(state, 0, probability, label, exposures)
        model.errors[0] = (model.errors[0] + min(max(error, -max_error), max_error)) / 2


@jit_inline
def _sum_example_counts(state: EngineState) -> int:
    """Return the examples behind the current weights, which a rollback reduces."""
    total = 0
    for label in range(max(len(state.model.errors), 2)):
        total += state.class_counts.example_counts[label]
    return total


@jit_inline
def _get_holdout_weight(state: EngineState, row: Row) -> float:
    """Return the truncated inverse of the probability that an event like `row` is observed."""
    blocked_fraction = min(get_blocked_report_rate(state.delays) / state.config.report_rate, 1.0)
    probability = row.holdout_rate + (1.0 - row.holdout_rate) * blocked_fraction
    return min(1.0 / probability, MAX_HOLDOUT_WEIGHT)


@jit_internal
def _apply_errors(state: EngineState, row: Row, draw: float) -> None:
    model, features, guard_state = state.model, state.features, state.guard.state
    if row.is_holdout and state.config.flags_block:
        for output in range(len(model.errors)):
            model.errors[output] *= _get_holdout_weight(state, row)
    count = max(_sum_example_counts(state), int(state.class_counts.silent_count))
    state.counters.model_version += apply_gradient(model, state.plan.groups, features, count, draw)
    update_digest(state.counters, model.errors[0])
    state.class_counts.selects_passages = True
    guard_state.step_count += 1
    guard_state.feature_count += cast_to_int64(features.ends[len(features.ends) - 1])


@jit_inline
def _update_scales(state: EngineState, row: Row) -> None:
    for index in range(len(state.scales)):
        update_scale(state.scales[index], row.values[state.plan.layout.first_number + index])


@jit_inline
def _collect_canary(state: EngineState, row: Row) -> None:
    """Give the guard the negative `row`, if both its stored and its current score are low."""
    score = max(row.score, get_predicted_score(state))
    if guard.needs_canary(state.guard.state) and score < get_guard_threshold(state.threshold) / 2:
        guard.add_canary(state.guard, row)
