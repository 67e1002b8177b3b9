"""Encodes text as distinct words, word pairs and byte 4-grams, each kind scaled to unit length."""

import math

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.features.plan import MAX_GRAM_TEXT_BYTES, FeaturePlan
from streamlogit.engine.features.vector import SparseVector
from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.hashing import FNV_OFFSET, GOLDEN, mix_hash, update_hash

SEPARATOR, LETTER, IDEOGRAPH = range(3)
# UTF-8 sequences from this lead byte up are symbols, emoji and scripts that have no spaces. Each
# such character is a word.
FIRST_IDEOGRAPH_BYTE = 0xE2
BYTE_CLASSES = np.array(
    [
        IDEOGRAPH if byte >= FIRST_IDEOGRAPH_BYTE else byte >= 0x80 or chr(byte).isalnum()
        for byte in range(256)
    ],
    np.uint8,
)


@jit_inline
def find_next_word(text: NDArray[np.uint8], offset: int, end: int) -> tuple[int, int, np.uint64]:
    """Return the start, end and hash of the first word in `text[offset:end]`; empty if none."""
    while offset < end and BYTE_CLASSES[text[np.uint64(offset)]] == SEPARATOR:
        offset += 1
    start, word = offset, FNV_OFFSET
    if offset < end and BYTE_CLASSES[text[np.uint64(offset)]] == IDEOGRAPH:
        stop = min(end, offset + (4 if text[np.uint64(offset)] >= 0xF0 else 3))
        while offset < stop:
            word = update_hash(word, text[np.uint64(offset)])
            offset += 1
    else:
        while offset < end and BYTE_CLASSES[text[np.uint64(offset)]] == LETTER:
            word = update_hash(word, text[np.uint64(offset)])
            offset += 1
    return start, offset, word


@jit_internal
def encode_text(
    plan: FeaturePlan,
    vector: SparseVector,
    group_index: int,
    text: NDArray[np.uint8],
    bounds: tuple[int, int],
) -> None:
    """Encode the `bounds` of `text` as the three groups of `vector` from `group_index` on."""
    start, end = bounds
    slots, origins, seen_bits, mask = vector.slots, vector.origins, vector.seen_bits, plan.slot_mask
    first_term = plan.groups[group_index].first_term
    word_salt, pair_salt = plan.terms[first_term].salt, plan.terms[first_term + 1].salt
    gram_salt = plan.terms[first_term + 2].salt

    word_index = first_word = np.uint64(vector.ends[group_index - 1])
    pair_index = first_pair = first_word + np.uint64(end - start + 1)
    offset, previous_word, previous_start = start, np.uint64(0), -1
    while True:
        word_start, offset, word = find_next_word(text, offset, end)
        if word_start == offset:
            break
        slots[word_index], origins[word_index] = mix_hash(word_salt, word) & mask, word_start
        word_index += _mark_seen(seen_bits, slots[word_index])
        if previous_start >= 0:
            slots[pair_index] = mix_hash(pair_salt ^ previous_word * GOLDEN, word) & mask
            origins[pair_index] = previous_start
            pair_index += _mark_seen(seen_bits, slots[pair_index])
        previous_word, previous_start = word, word_start

    gram_index, gram = pair_index, np.uint64(0)
    for offset in range(start, min(end, start + MAX_GRAM_TEXT_BYTES)):
        gram = (gram << np.uint64(8) | np.uint64(text[np.uint64(offset)])) & np.uint64(0xFFFFFFFF)
        if offset >= start + 3:
            slots[gram_index], origins[gram_index] = mix_hash(gram_salt, gram) & mask, offset - 2
            gram_index += _mark_seen(seen_bits, slots[gram_index])

    _normalize_group(plan, vector, group_index, first_word, word_index)
    _normalize_group(plan, vector, group_index + 1, first_pair, pair_index)
    _normalize_group(plan, vector, group_index + 2, pair_index, gram_index)


@jit_inline
def _mark_seen(seen_bits: NDArray[np.uint8], slot: np.uint32) -> np.uint64:
    """Set the bit of `slot`, and return 1 if it was clear."""
    byte, bit = np.uint64(slot) >> np.uint64(3), np.uint64(slot) & np.uint64(7)
    before = np.uint64(seen_bits[byte])
    seen_bits[byte] = before | np.uint64(1) << bit
    return ~before >> bit & np.uint64(1)


@jit_inline
def _normalize_group(
    plan: FeaturePlan, vector: SparseVector, group_index: int, start: np.uint64, end: np.uint64
) -> None:
    """Give the features from `start` to `end` equal values, and clear their seen bits."""
    vector.starts[group_index], vector.ends[group_index] = start, end
    slots, values, seen_bits = vector.slots, vector.values, vector.seen_bits
    value = plan.groups[group_index].scale / math.sqrt(max(float(end - start), 1.0))
    for index in range(start, end):
        values[index] = value
        seen_bits[np.uint64(slots[index]) >> np.uint64(3)] = 0
