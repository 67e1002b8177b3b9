"""Finds the largest contributions to a score, from the features and weights that produced it."""

import math

import numpy as np

from streamlogit.engine.features.name_index import get_category_key, get_source_value, is_entity_key
from streamlogit.engine.features.row import MAX_CAUSES, NO_SOURCE, Cause, Row
from streamlogit.engine.features.tokenizer import find_next_word
from streamlogit.engine.model import trees
from streamlogit.engine.model.logistic_regression import get_multiplier
from streamlogit.engine.pipeline import mail
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.hashing import finalize_hash
from streamlogit.jit.structs import StructArray


@jit_internal
def find_causes(state: EngineState, row: Row, causes: StructArray[Cause]) -> None:
    """Write the largest contributions to the last prediction, which is for `row`, to `causes`."""
    for cause in causes:
        cause.weight, cause.source_index, cause.value = -math.inf, NO_SOURCE, 0.0
        cause.start, cause.end, cause.is_secret = 0, 0, False
    add_contributions(state, find_likeliest_positive_class(state))
    layout, contributions = state.plan.layout, state.contributions
    contributions[NO_SOURCE] = 0.0
    for source_index in range(1, layout.first_text_source):
        weight, contributions[source_index] = contributions[source_index], 0.0
        if weight and weight > causes[MAX_CAUSES - 1].weight:
            cause = _insert_cause(causes, weight, source_index)
            cause.value = get_source_value(layout, row, source_index)
            key = get_category_key(layout, row, source_index)
            cause.is_secret = is_entity_key(layout, row, key)

    # A word gets its own weight, and that of the pairs and 4-grams that start in or just before it.
    byte_weights, text_start = contributions[layout.first_text_source :], layout.text_offset
    for text_index in range(layout.text_count):
        offset, text_end = (
            text_start,
            text_start + int(row.values[layout.first_length + text_index]),
        )
        while offset < text_end:
            start, end, word = find_next_word(row.bytes, offset, text_end)
            weight = 0.0
            for byte_offset in range(offset, end):
                weight += byte_weights[byte_offset]
                byte_weights[byte_offset] = 0.0
            offset = end
            if start < end and weight and weight > causes[MAX_CAUSES - 1].weight:
                cause = _insert_cause(causes, weight, layout.first_text_source + text_index)
                cause.start, cause.end, cause.value = start - text_start, end - text_start, 0.0
                if state.config.reads_mail and text_index == layout.text_count + mail.BODY:
                    cause.value = float(mail.read_trailer(state, row, mail.PASSAGE_OFFSET))
                cause.is_secret = is_entity_key(layout, row, finalize_hash(word, end - start))
        text_start = text_end


@jit_internal
def add_contributions(state: EngineState, output: int) -> None:
    """Add the parts of the last prediction of the classifier `output` to `state.contributions`."""
    features, plan, weights = state.features, state.plan, state.model.weights
    trees.add_tree_contributions(state.trees, plan.tree_sources, state.contributions)
    linear_weight = 1.0 - state.trees.prediction[trees.APPLIED_WEIGHT]
    slots, values, origins = features.slots, features.values, features.origins
    for group in range(len(plan.groups)):
        multiplier = linear_weight * get_multiplier(state.model, output, group)
        first_index = plan.layout.first_text_source if plan.groups[group].is_text else 0
        contributions = state.contributions[first_index:]
        for index in range(np.uint64(features.starts[group]), np.uint64(features.ends[group])):
            theta = multiplier * weights[slots[index], output].value
            contributions[origins[index]] += theta * values[index]


@jit_inline
def find_likeliest_positive_class(state: EngineState) -> int:
    best_output, max_probability = 0, -1.0
    for output, probability in enumerate(state.model.probabilities):
        if state.config.is_positive[output] and probability > max_probability:
            best_output, max_probability = output, probability
    return best_output


@jit_inline
def _insert_cause(causes: StructArray[Cause], weight: float, source_index: int) -> Cause:
    index = MAX_CAUSES - 1
    while index > 0 and causes[index - 1].weight < weight:
        causes[index] = causes[index - 1]
        index -= 1
    causes[index].weight, causes[index].source_index = weight, source_index
    return causes[index]


@jit_internal
def add_report_cause(causes: StructArray[Cause], source_index: int, weight: float) -> None:
    """Put first in `causes` that a report, `source_index`, added `weight` log-odds."""
    _insert_cause(causes, math.inf, source_index).weight = weight
