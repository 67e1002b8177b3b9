"""Selects the part of a mail's body that is scored, so that filler cannot dilute spam.

The prefix of the body is used, unless a short passage anywhere in the body or in its hidden text is
much more positive under the current weights. The selected text is stored in the row, so the event
is learned from with the features that it was scored with.
"""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import MAX_BODY_BYTES
from streamlogit.engine.features.plan import FeaturePlan
from streamlogit.engine.features.tokenizer import encode_text, find_next_word
from streamlogit.engine.features.vector import SparseVector
from streamlogit.engine.model.logistic_regression import LogisticRegression, get_multiplier
from streamlogit.jit.decorators import jit_internal
from streamlogit.jit.hashing import GOLDEN, mix_hash
from streamlogit.jit.structs import Float64, Int64, Struct, StructArray

BLOCK_BYTES = 64
PASSAGE_BLOCK_COUNTS = (4, 8, 16)
# A passage must add this many log-odds, and this many more than the prefix does. The maximum over
# many passages is positive by chance, even in legitimate mail.
MIN_PASSAGE_LOG_ODDS = 2.5


class Block(Struct):
    """A run of whole words, of about BLOCK_BYTES."""

    start: Int64
    prefix_sum: Float64  # of the weights of all words and word pairs before it


def create_blocks(is_enabled: bool) -> StructArray[Block]:
    return Block.create_array((MAX_BODY_BYTES // BLOCK_BYTES + 2) * is_enabled)


@jit_internal
def find_passage(
    plan: FeaturePlan,
    model: LogisticRegression,
    blocks: StructArray[Block],
    indexes: tuple[int, int],
    text: NDArray[np.uint8],
    bounds: tuple[int, int],
) -> tuple[int, int]:
    """Return the bounds of the passage within `bounds` of `text` with the highest weight.

    `indexes` are the classifier's output and the body's first feature group.
    """
    (output, group_index), (offset, end) = indexes, bounds
    end, first_term = min(end, offset + MAX_BODY_BYTES), plan.groups[group_index].first_term
    word_salt, pair_salt = plan.terms[first_term].salt, plan.terms[first_term + 1].salt
    word_multiplier = get_multiplier(model, output, group_index)
    pair_multiplier = get_multiplier(model, output, group_index + 1)
    weights, mask = model.weights, plan.slot_mask
    block_count, block_end, total, previous_word = 0, offset, 0.0, np.uint64(0)
    while True:
        start, offset, word = find_next_word(text, offset, end)
        if start >= block_end or start == offset:
            blocks[block_count].start, blocks[block_count].prefix_sum = start, total
            if start == offset:
                break
            block_count, block_end = block_count + 1, start + BLOCK_BYTES
        pair_slot = mix_hash(pair_salt ^ previous_word * GOLDEN, word) & mask
        total += word_multiplier * weights[mix_hash(word_salt, word) & mask, output].value
        total += pair_multiplier * weights[pair_slot, output].value
        previous_word = word

    best_weight, best_start, best_end = -math.inf, end, end
    for max_count in PASSAGE_BLOCK_COUNTS:
        count = min(max_count, block_count)
        for index in range(block_count - count + 1):
            first, last = blocks[index], blocks[index + count]
            weight = (last.prefix_sum - first.prefix_sum) / math.sqrt(max_count)
            if weight > best_weight:
                best_weight, best_start, best_end = weight, first.start, last.start
    return best_start, best_end


@jit_internal
def compute_text_log_odds(
    plan: FeaturePlan,
    model: LogisticRegression,
    vector: SparseVector,
    indexes: tuple[int, int],
    text: NDArray[np.uint8],
    bounds: tuple[int, int],
) -> float:
    """Return the log-odds that `bounds` of `text` would add as the body. Overwrites `vector`."""
    (output, first_group), log_odds = indexes, 0.0
    vector.ends[first_group - 1] = 0
    encode_text(plan, vector, first_group, text, bounds)
    for group_index in range(first_group, first_group + 3):
        total = 0.0
        for index in range(vector.starts[group_index], vector.ends[group_index]):
            total += model.weights[vector.slots[index], output].value * vector.values[index]
        log_odds += total * get_multiplier(model, output, group_index)
    return log_odds
