"""Lists a model's largest weights by name."""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.encoder import encode_row
from streamlogit.engine.features.reasons import ReasonFormatter
from streamlogit.engine.features.row import get_row
from streamlogit.engine.model.trees import APPLIED_WEIGHT
from streamlogit.engine.pipeline.attribution import add_contributions
from streamlogit.engine.pipeline.design_matrix import get_linear_coefficients
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.engine.results import Reason
from streamlogit.jit.decorators import kernel

TYPICAL_WORD_COUNT = 25  # A word's weight is given for a text of this length.


def get_top_weights(
    state: EngineState, pointer: EngineState, formatter: ReasonFormatter, count: int, output: int
) -> list[Reason]:
    """Return the `count` largest weights of the classifier `output`. `pointer` is for kernels."""
    source_names, names = formatter.source_names, state.names
    reasons = [
        Reason(source_names[1 + index], f"each unit of {source_names[1 + index]}", theta)
        for index, theta in enumerate(get_linear_coefficients(state, output))
    ]
    # A linear coefficient is per unit, so it is ranked by the effect of one deviation.
    importances = {
        reason.feature: abs(reason.weight) * spread
        for reason, spread in zip(reasons, state.scales["spread"], strict=True)
    }
    weights = np.zeros(len(names))
    _compute_name_weights(pointer, output, weights)
    listed = set()
    for index in np.argsort(-np.abs(weights), kind="stable")[: np.count_nonzero(weights)]:
        source_index = int(names["source_index"][index])
        source = formatter.sources[source_index]
        # A number has a weight at each of its values. Only the highest and lowest are listed.
        is_value = source_index < state.plan.layout.first_category_source
        identity = source_index, weights[index] > 0 if is_value else names["key"][index]
        if source_index <= len(state.scales) or identity in listed:
            continue
        listed.add(identity)
        name = names["name"][index, : names["length"][index]].tobytes()
        text = formatter.format_source(source, float(f"{names['value'][index]:.3g}"), name)
        reasons.append(Reason(source_names[source_index], text, float(weights[index])))
        if len(listed) == count:
            break
    reasons.sort(key=lambda reason: -importances.get(reason.feature, abs(reason.weight)))
    return reasons[:count]


@kernel
def _compute_name_weights(state: EngineState, output: int, weights: NDArray[np.float64]) -> None:
    """Set `weights` to the log-odds of each sampled name, in a row that has nothing else."""
    layout, row, contributions = state.plan.layout, get_row(state.row_bytes, 0), state.contributions
    state.trees.prediction[APPLIED_WEIGHT] = 0.0
    for name_index, entry in enumerate(state.names):
        source = entry.source_index
        if not source:
            continue
        for index in range(layout.first_length + layout.text_count):
            is_value = layout.first_number <= index < layout.first_length
            row.values[index] = math.nan if is_value else 0.0
        if source < layout.first_category_source:
            row.values[layout.first_number + source - 1] = entry.value
        elif source < layout.first_text_source:
            row.keys[layout.entity_count + source - layout.first_category_source] = entry.key
        else:
            row.values[layout.first_length + source - layout.first_text_source] = entry.length
            for index in range(entry.length):
                row.bytes[layout.text_offset + index] = entry.name[index]
        encode_row(state.plan, state.scales, row, state.features, False)
        add_contributions(state, output)

        weight = contributions[source] if source < layout.first_text_source else 0.0
        for index in range(layout.first_text_source):
            contributions[index] = 0.0
        first_byte = layout.first_text_source + layout.text_offset
        for index in range(first_byte, first_byte + entry.length * (layout.text_count > 0)):
            weight += contributions[index] / math.sqrt(TYPICAL_WORD_COUNT)
            contributions[index] = 0.0
        weights[name_index] = weight
