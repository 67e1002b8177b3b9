"""The engine's behaviour for `features.email`: passage selection, and the effect of users' reports.

A mail's row ends with a trailer of 64-bit keys, after its texts. Rows that were stored by version 1
or converted from other features have none, and reports of them only take a gradient step.
"""

import math

import numpy as np

from streamlogit.config.mail import MAIL_PARTS
from streamlogit.engine.batch import (
    HIDDEN_TEXT_SEPARATOR,
    MAX_TEXT_BYTES,
    RETRACTION,
    BinaryArray,
)
from streamlogit.engine.features.row import (
    MAIL_TRAILER_WORD_COUNT,
    REPORTED_COPY_SOURCE,
    REPORTED_SENDER_SOURCE,
    Row,
)
from streamlogit.engine.labels.report_memory import (
    NOT_REPORTED,
    REPORTED_NEGATIVE,
    REPORTED_POSITIVE,
    charge_reporter,
    get_report,
    set_report,
)
from streamlogit.engine.model.passage import (
    BLOCK_BYTES,
    MIN_PASSAGE_LOG_ODDS,
    PASSAGE_BLOCK_COUNTS,
    compute_text_log_odds,
    find_passage,
)
from streamlogit.engine.pipeline.state import EngineState, get_predicted_score
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.hashing import hash_bytes, mix_hash

# Text columns, relative to the end of MAIL_PARTS. MAIL_KEYS follow them.
SUBJECT, BODY, LINKS = (
    MAIL_PARTS.index(name) - len(MAIL_PARTS) for name in ("subject", "body", "links")
)
SENDER_KEY, RECIPIENT_KEY = range(2)
# Positions in the trailer.
FINGERPRINT, SENDER, RECIPIENT, PASSAGE_OFFSET = range(MAIL_TRAILER_WORD_COUNT)
MIN_FINGERPRINT_BYTES = 100  # a shorter body is hashed together with its sender and subject

# The error of one report is at most FULL_STEP_EXAMPLE_COUNT / examples, down to MIN_ERROR_BOUND.
FULL_STEP_EXAMPLE_COUNT = 200
MIN_ERROR_BOUND = 0.05
MIN_CONTRADICTION_ERROR = 0.8
# Further reports of a sender by one reporter mostly express that reporter's preference.
REPEATED_SENDER_WEIGHT = 0.02
MIN_FINGERPRINT_WEIGHT = 0.01  # a reporter below this weight no longer affects other recipients
# Relative to the threshold's odds, a reported copy or sender has at least these odds.
REPORTED_ODDS_RATIO = 8.0
TRUSTED_SENDER_ODDS_RATIO = 0.05  # for a sender whose mail the recipient reported as ham


@jit_internal
def select_body(state: EngineState, texts: BinaryArray, row_index: int) -> tuple[int, int]:
    """Return the bounds in `texts.data` of the body text to score. See `model.passage`."""
    column, data = state.plan.layout.text_count + BODY, texts.data
    start = cast_to_int64(texts.starts[row_index, column])
    end, prefix_end = cast_to_int64(texts.ends[row_index, column]), start
    while (
        prefix_end < min(end, start + MAX_TEXT_BYTES) and data[prefix_end] != HIDDEN_TEXT_SEPARATOR
    ):
        prefix_end += 1
    while start < prefix_end < end and data[prefix_end] & 0xC0 == 0x80:  # inside a character
        prefix_end -= 1
    prefix = start, prefix_end
    is_short = prefix_end == end and end - start <= 2 * BLOCK_BYTES * PASSAGE_BLOCK_COUNTS[0]
    if is_short or not state.class_counts.selects_passages:
        return prefix
    plan, model, config = state.plan, state.model, state.config
    selected, max_gain = prefix, MIN_PASSAGE_LOG_ODDS
    for output in range(len(model.probabilities)):
        if config.is_one_vs_all and not config.is_positive[output]:
            continue
        indexes = output, config.body_group_index
        passage = find_passage(plan, model, state.passage_blocks, indexes, data, (start, end))
        passage = passage[0], min(passage[1], passage[0] + MAX_TEXT_BYTES)
        gain = compute_text_log_odds(plan, model, state.features, indexes, data, passage)
        if gain > max_gain:
            gain -= max(
                compute_text_log_odds(plan, model, state.features, indexes, data, prefix), 0
            )
        if gain > max_gain:
            selected, max_gain = passage, gain
    return selected


@jit_inline
def _hash_text(texts: BinaryArray, row_index: int, column: int) -> np.uint64:
    if column >= texts.starts.shape[1]:  # a version 1 log has no MAIL_KEYS
        return np.uint64(0)
    return hash_bytes(texts.data, texts.starts[row_index, column], texts.ends[row_index, column])


@jit_internal
def append_trailer(
    state: EngineState, row: Row, text_end: int, texts: BinaryArray, source: tuple[int, int]
) -> int:
    """Write the trailer of `row` after `text_end`, and return the size of the row's body.

    `source` is the event's row index in `texts`, and the offset of its selected body text.
    """
    (row_index, body_offset), text_count = source, state.plan.layout.text_count
    first_word = (text_end + 7) // 8
    for offset in range(text_end, 8 * first_word):
        row.bytes[offset] = 0
    body_start = texts.starts[row_index, text_count + BODY]
    sender = _hash_text(texts, row_index, text_count + SENDER_KEY)
    # A phishing message can copy legitimate text, and differ only in its links.
    links = _hash_text(texts, row_index, text_count + LINKS)
    fingerprint = mix_hash(_hash_text(texts, row_index, text_count + BODY), links)
    if texts.ends[row_index, text_count + BODY] - body_start < MIN_FINGERPRINT_BYTES:
        subject = _hash_text(texts, row_index, text_count + SUBJECT)
        fingerprint = mix_hash(mix_hash(fingerprint, subject), sender)
    row.keys[first_word + FINGERPRINT], row.keys[first_word + SENDER] = fingerprint, sender
    row.keys[first_word + RECIPIENT] = _hash_text(texts, row_index, text_count + RECIPIENT_KEY)
    row.keys[first_word + PASSAGE_OFFSET] = body_offset - body_start
    return 8 * (first_word + MAIL_TRAILER_WORD_COUNT)


@jit_internal
def read_trailer(state: EngineState, row: Row, position: int) -> np.uint64:
    """Return the word at `position` of the trailer of `row`, or 0 if it has no trailer."""
    layout = state.plan.layout
    text_end = layout.text_offset
    for column in range(layout.text_count):
        text_end += int(row.values[layout.first_length + column])
    first_word = (text_end + 7) // 8
    has_trailer = row.body_size >= 8 * (first_word + MAIL_TRAILER_WORD_COUNT)
    return np.uint64(row.keys[first_word + position] if has_trailer else np.uint64(0))


@jit_inline
def _get_preference_key(user: np.uint64, sender: np.uint64) -> np.uint64:
    return mix_hash(mix_hash(user, 0), sender)


@jit_internal
def apply_reports(state: EngineState, row: Row) -> tuple[int, float]:
    """Adjust `row.score` by the reports of its copies and its sender.

    Return the cause's source index and the added log-odds, or zeros if the score did not rise.
    """
    memory, score = state.reports, row.score
    key = _get_preference_key(read_trailer(state, row, RECIPIENT), read_trailer(state, row, SENDER))
    preference = get_report(memory, key)
    if preference == REPORTED_NEGATIVE:
        row.score = _multiply_odds(score, TRUSTED_SENDER_ODDS_RATIO)
        return 0, 0.0
    is_copy = get_report(memory, read_trailer(state, row, FINGERPRINT)) == REPORTED_POSITIVE
    if is_copy or preference == REPORTED_POSITIVE:
        row.score = max(score, _multiply_odds(min(row.threshold, 1.0), REPORTED_ODDS_RATIO))
    if row.score == score:
        return 0, 0.0
    odds_ratio = row.score * (1.0 - score) / max(score * (1.0 - row.score), 1e-300)
    return REPORTED_COPY_SOURCE if is_copy else REPORTED_SENDER_SOURCE, math.log(odds_ratio)


@jit_inline
def _multiply_odds(probability: float, ratio: float) -> float:
    return ratio * probability / (ratio * probability + 1.0 - probability)


@jit_inline
def get_error_bound(state: EngineState) -> float:
    """Return the largest error that one report may be learned with."""
    return max(FULL_STEP_EXAMPLE_COUNT / (state.counters.example_count + 1.0), MIN_ERROR_BOUND)


@jit_internal
def record_report(
    state: EngineState, row: Row, label: int, reporter: np.uint64, is_repeat: bool
) -> float:
    """Remember that `reporter`, which is 0 if unknown, gave `row` a `label` or a RETRACTION.

    The model's last prediction must be for `row`. Return the largest error to learn the label with.
    """
    memory, bound, weight, value = state.reports, get_error_bound(state), 1.0, NOT_REPORTED
    if label != RETRACTION:
        value = REPORTED_POSITIVE if state.config.is_positive[label] else REPORTED_NEGATIVE
    if reporter:
        error = abs((value == REPORTED_POSITIVE) - get_predicted_score(state))
        is_new = value != NOT_REPORTED and not is_repeat
        is_contradiction = is_new and bound < 1.0 and error > MIN_CONTRADICTION_ERROR
        weight, is_corpus = charge_reporter(
            memory, reporter, state.clock.elapsed, is_contradiction, value != REPORTED_NEGATIVE
        )
        sender = read_trailer(state, row, SENDER)
        if sender:
            key = _get_preference_key(reporter, sender)
            is_repeated_sender = value == REPORTED_POSITIVE and get_report(memory, key) == value
            if is_repeated_sender and bound < 1.0 and not is_corpus:
                bound *= REPEATED_SENDER_WEIGHT
            set_report(memory, key, value)
    fingerprint = read_trailer(state, row, FINGERPRINT)
    if fingerprint and weight >= MIN_FINGERPRINT_WEIGHT:
        set_report(memory, fingerprint, value if value == REPORTED_POSITIVE else NOT_REPORTED)
    return min(bound, 1.0) * weight
