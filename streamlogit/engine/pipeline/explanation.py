"""Explains the decision for a stored event."""

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import (
    ACTIONS,
    NO_RULE,
    BinaryArray,
    EventBatch,
    create_empty_events,
)
from streamlogit.engine.features.reasons import ReasonFormatter
from streamlogit.engine.features.row import (
    HEADER_BYTES,
    MAX_CAUSES,
    Cause,
    RowHeader,
    copy_row,
    get_row,
)
from streamlogit.engine.labels import label_status
from streamlogit.engine.labels.event_store import find_event, get_stored_row
from streamlogit.engine.labels.id_index import NOT_FOUND
from streamlogit.engine.model import trees
from streamlogit.engine.pipeline.attribution import add_contributions, find_likeliest_positive_class
from streamlogit.engine.pipeline.state import EngineState, get_predicted_score
from streamlogit.engine.pipeline.training import predict_row
from streamlogit.engine.results import Explanation, Reason
from streamlogit.jit.decorators import kernel

MAX_CONTRIBUTION_COUNT = 10  # in each direction
UNKNOWN_NAME = b"(not retained)"
BINARY_LABEL_NAMES = ("negative", "positive")


def explain_event(
    state: EngineState,
    pointer: EngineState,
    settings: Settings,
    rule_names: tuple[str, ...],
    event_id: str,
) -> Explanation | None:
    """Explain the stored event `event_id`, if there is one. `pointer` is `state` for kernels."""
    ids = BinaryArray.from_values([event_id.encode(errors="replace")], 1, 1)
    row = np.zeros(state.plan.layout.max_row_size, np.uint8)
    contributions = np.zeros_like(state.contributions)
    sequence_number, score = read_stored_event(
        pointer, ids.compute_hashes()[0, 0], row, contributions
    )
    if sequence_number == NOT_FOUND:
        return None
    header, body = row[:HEADER_BYTES].view(RowHeader.dtype)[0], row[HEADER_BYTES:]
    status: Any = state.store.statuses[sequence_number % len(state.store.statuses)]
    has_label = status["stage"] not in (label_status.UNLABELLED, label_status.DISCARDED)
    label_names = settings.model.classes or BINARY_LABEL_NAMES
    explanation = Explanation(
        id=event_id,
        time=float(header["event_time"]),
        action=ACTIONS[header["action"]],
        flag=bool(header["flagged"]),
        rule=None if header["rule_index"] == NO_RULE else rule_names[header["rule_index"]],
        holdout=bool(header["is_holdout"]),
        score=float(header["score"]),
        threshold=float(header["threshold"]),
        model=int(header["model_version"]),
        ready=bool(header["ready"]),
        label=label_names[status["label"]] if has_label else None,
    )
    if not header["body_size"]:
        return explanation

    formatter = ReasonFormatter(settings)
    inputs, events = _read_inputs(state, settings, formatter, body)
    explanation.inputs, explanation.current_score = inputs, score
    if header["action"]:
        trailer = body[header["body_size"] :][: MAX_CAUSES * Cause.dtype.itemsize]
        causes = trailer.view(Cause.dtype).reshape(1, -1)
        explanation.reasons = formatter.format_reasons(events, np.ones(1, np.bool_), causes)[0]
    terms = _format_contributions(state, formatter, events, body, contributions)
    explanation.raised_by = [term for term in terms if term.weight > 0][:MAX_CONTRIBUTION_COUNT]
    explanation.lowered_by = [term for term in terms if term.weight < 0][:MAX_CONTRIBUTION_COUNT]
    listed = explanation.raised_by + explanation.lowered_by
    log_odds = contributions.sum() + _get_tree_intercept(state.trees)
    explanation.other_weight = float(log_odds - sum(term.weight for term in listed))
    return explanation


def _get_tree_intercept(ensemble: trees.TreeEnsemble) -> float:
    """Return the part of the trees' last contribution that no split accounts for."""
    if not (weight := ensemble.prediction[trees.APPLIED_WEIGHT]):
        return 0.0
    root_means = ensemble.nodes["mean"][: ensemble.header.tree_count, 0]
    intercept = ensemble.header.intercept + ensemble.header.offset
    return float(weight * (intercept + root_means.sum(dtype=np.float64)))


@kernel
def read_stored_event(
    state: EngineState,
    key: np.uint64,
    target: NDArray[np.uint8],
    contributions: NDArray[np.float64],
) -> tuple[int, float]:
    """Copy the row with the id `key` to `target`, and score it with the current weights.

    Fills `contributions`. Returns the row's sequence number, or NOT_FOUND, and the score.
    """
    sequence_number = find_event(state.store, key)
    if sequence_number == NOT_FOUND:
        return sequence_number, math.nan
    row = get_row(target, 0)
    copy_row(get_stored_row(state.store, sequence_number), row)
    if not row.body_size:
        return sequence_number, math.nan
    predict_row(state, row, False)
    add_contributions(state, find_likeliest_positive_class(state))
    for index in range(len(contributions)):
        contributions[index], state.contributions[index] = state.contributions[index], 0.0
    return sequence_number, get_predicted_score(state)


def _read_inputs(
    state: EngineState, settings: Settings, formatter: ReasonFormatter, body: NDArray[np.uint8]
) -> tuple[dict[str, float | str | None], EventBatch]:
    """Return the values in a row's `body` by name, and as a batch of one event."""
    layout, features, values = state.plan.layout, settings.features, body.view(np.float32)
    inputs: dict[str, float | str | None] = {}
    for index in range(1, 1 + len(state.plan.tree_sources)):
        value = values[layout.first_number + index - 1]
        inputs[formatter.source_names[index]] = None if np.isnan(value) else float(str(value))
    keys = body.view(np.uint64)[layout.entity_count :][: layout.category_count]
    categories = [_find_category_name(state, key) for key in keys]
    lengths = values[layout.first_length :][: layout.text_count].astype(np.intp)
    texts = [text.tobytes() for text in np.split(body[layout.text_offset :], lengths.cumsum())[:-1]]
    names = features.categories + features.text_columns
    for name, text in zip(names, categories + texts, strict=True):
        inputs[name] = text.decode(errors="ignore") or None
    events = create_empty_events(0, 0, 0, 0)._replace(
        numbers=np.array([[inputs.get(name) for name in features.number_columns]], np.float64),
        categories=BinaryArray.from_values(categories, 1, len(categories)),
        texts=BinaryArray.from_values(texts, 1, len(texts)),
    )
    return inputs, events


def _find_category_name(state: EngineState, key: np.uint64) -> bytes:
    """Return the category with the hash `key`, if the sample of recent names has it."""
    if not key:
        return b""
    names = state.names
    is_category = names["source_index"] >= state.plan.layout.first_category_source
    for entry in names[is_category & (names["key"] == key)]:
        return bytes(entry["name"][: entry["length"]])
    return UNKNOWN_NAME


def _format_contributions(
    state: EngineState,
    formatter: ReasonFormatter,
    events: EventBatch,
    body: NDArray[np.uint8],
    contributions: NDArray[np.float64],
) -> list[Reason]:
    """Describe the largest `contributions` of either sign, to the row with `body` and `events`."""
    layout = state.plan.layout
    first_text = int(layout.first_text_source)
    terms = [(contributions[index], index, 0, 0) for index in range(1, first_text)]
    byte_weights = contributions[first_text + layout.text_offset :]
    for column in range(layout.text_count):
        text, words = events.texts.get_value(0, column), dict[bytes, tuple[float, int, int, int]]()
        for match in re.finditer(rb"\s*(\S+)", text):
            weight = byte_weights[slice(*match.span())].sum() + words.get(match[1], (0.0,))[0]
            words[match[1]] = weight, first_text + column, *match.span(1)
        terms += words.values()
        byte_weights = byte_weights[len(text) :]
    terms.sort()
    terms = list(dict.fromkeys(terms[:MAX_CONTRIBUTION_COUNT] + terms[-MAX_CONTRIBUTION_COUNT:]))
    causes, values = np.zeros((1, 1), Cause.dtype), body.view(np.float32)
    reasons = []
    for weight, index, start, end in sorted(terms, key=lambda term: -abs(term[0])):
        is_value = index < layout.first_category_source
        causes["value"] = values[layout.first_number + index - 1] if is_value else 0.0
        causes["weight"], causes["source_index"] = weight, index
        causes["start"], causes["end"] = start, end
        reasons += formatter.format_reasons(events, np.ones(1, np.bool_), causes)[0]
    return reasons
