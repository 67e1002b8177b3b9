"""Encodes a row as features. Slot 0 is the intercept.

A number becomes a piecewise-linear function of itself, at three resolutions: its weight is shared
between the two nearest knots of a logarithmic grid. So the model can learn any shape at any scale,
and an extreme value affects only its own weights.
"""

import math

import numpy as np

from streamlogit.engine.features import kinds
from streamlogit.engine.features.plan import (
    CATEGORY_SHIFT,
    EXTENSION_SIZE_DIVISOR,
    OCTAVE_SHIFT,
    FeaturePlan,
    Term,
)
from streamlogit.engine.features.row import Row
from streamlogit.engine.features.scales import INITIAL_SAMPLE_SIZE, MAX_DEVIATIONS, Scale
from streamlogit.engine.features.tokenizer import encode_text
from streamlogit.engine.features.vector import SparseVector, put_feature
from streamlogit.jit.decorators import cast_to_int64, jit_inline, jit_internal
from streamlogit.jit.hashing import mix_hash
from streamlogit.jit.struct_pointer import load_struct
from streamlogit.jit.structs import StructArray

# Bit patterns of a float32.
MAGNITUDE_MASK = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000
ONE_BITS = 0x3F800000
MAX_LOGARITHM = 8.0
LN_2 = 0.6931471805599453
MIN_INTERVAL_SECONDS = 0.02
# Plain SGD learns from a number unscaled, unless it is more than this many deviations out.
MAX_RAW_DEVIATIONS = 50.0
MAX_VALUE = 1e30
# The offsets of a number's slots from its salt. Negative knots lie far from positive ones.
ZERO_OFFSET, MISSING_OFFSET, FIRST_KNOT_OFFSET, NEGATIVE_KNOT_OFFSET = 0, 1, 2, 104_729


@jit_internal
def encode_row(
    plan: FeaturePlan, scales: StructArray[Scale], row: Row, output: SparseVector, clip: bool
) -> bool:
    """Write the features of `row` to `output`. Return whether a linear number is an outlier.

    With `clip`, such outliers are clipped, as they must be for learning.
    """
    layout, groups, terms = plan.layout, plan.groups, plan.terms
    vector, end, text_start, has_outlier = load_struct(output), 0, layout.text_offset, False
    for group_index in range(np.uint64(len(groups))):
        group = groups[group_index]
        kind, scale = group.kind, group.scale
        first_term, end_term = np.uint64(group.first_term), np.uint64(group.end_term)
        term = terms[first_term]
        if group.is_text:
            if kind == kinds.WORDS:
                text_end = text_start + int(row.values[layout.first_length + term.column])
                encode_text(plan, output, int(group_index), row.bytes, (text_start, text_end))
                text_start = text_end
            continue

        vector.starts[group_index], start, mask = end, end, plan.slot_mask
        if group.is_extension:
            mask //= np.uint64(EXTENSION_SIZE_DIVISOR)
        if kind == kinds.KNOTS:
            for index in range(first_term, end_term):
                end = _put_knots(vector, end, terms[index], row, scale, mask)
        elif kind == kinds.BINS:
            for index in range(first_term, end_term):
                end = _put_bin(vector, end, terms[index], row, scale, mask)
        elif kind == kinds.LOGARITHM:
            for index in range(first_term, end_term):
                end = _put_logarithm(vector, end, terms[index], row, scale, mask)
        elif kind == kinds.LOG_RATE:
            for index in range(first_term, end_term):
                end = _put_log_rate(vector, end, terms[index], row, scale, mask)
        elif kind == kinds.LINEAR:
            for index in range(first_term, end_term):
                term, number_scale = terms[index], scales[np.uint64(index) - first_term]
                value, offset = float(row.values[term.column]), ZERO_OFFSET
                if math.isnan(value):
                    value, offset = 1.0, MISSING_OFFSET
                else:
                    clipped = _clip_number(number_scale, value, plan.standardizes)
                    has_outlier |= clipped != value
                    value = _scale_number(
                        number_scale, clipped if clip else value, plan.standardizes
                    )
                slot = _get_slot(term, offset, mask)
                end = put_feature(vector, end, slot, scale * value, term.source_index)
        elif kind == kinds.CATEGORY:
            slot = mix_hash(term.salt, row.keys[term.column]) & mask
            end = put_feature(vector, end, slot, scale, term.source_index)
        elif kind == kinds.CROSS:
            key = mix_hash(term.salt, _get_operand(row, term.column, term.shift))
            key = mix_hash(key, _get_operand(row, term.other_column, term.other_shift))
            end = put_feature(vector, end, key & mask, scale, term.source_index)
        elif kind == kinds.BIAS:
            end = put_feature(vector, end, np.uint64(0), scale, 0)
        vector.ends[group_index] = end
        for index in range(np.uint64(start), np.uint64(end if group.is_extension else start)):
            vector.slots[index] += plan.slot_mask + np.uint64(1)
    return has_outlier


@jit_inline
def _get_bits(value: float | np.float32) -> int:
    return cast_to_int64(np.float32(value).view(np.uint32))


@jit_inline
def _get_slot(term: Term, offset: int, mask: np.uint64) -> np.uint64:
    return np.uint64((term.salt + np.uint64(offset)) & mask)


@jit_inline
def _put_knots(
    vector: SparseVector, index: int, term: Term, row: Row, scale: float, mask: np.uint64
) -> int:
    bits, shift = _get_bits(row.values[np.uint64(term.column)]), term.shift
    magnitude, source = bits & MAGNITUDE_MASK, term.source_index
    if magnitude == 0 or magnitude >= INFINITY_BITS:
        slot = _get_slot(term, MISSING_OFFSET if magnitude else ZERO_OFFSET, mask)
        return put_feature(vector, index, slot, scale, source)
    knot = FIRST_KNOT_OFFSET + (magnitude >> shift) + (bits >> 31) * NEGATIVE_KNOT_OFFSET
    # The bits below the knot are the fraction of the distance to the next knot.
    upper = np.float32((magnitude << (24 - shift)) & 0xFFFFFF) * (scale * np.float32(2.0**-24))
    index = put_feature(vector, index, _get_slot(term, knot, mask), scale - upper, source)
    return put_feature(vector, index, _get_slot(term, knot + 1, mask), upper, source)


@jit_inline
def _put_bin(
    vector: SparseVector, index: int, term: Term, row: Row, scale: float, mask: np.uint64
) -> int:
    magnitude = _get_bits(row.values[np.uint64(term.column)]) & MAGNITUDE_MASK
    slot = _get_slot(term, magnitude >> term.shift, mask)
    put_feature(vector, index, slot, scale, term.source_index)
    return index + (magnitude < INFINITY_BITS)


@jit_inline
def _put_logarithm(
    vector: SparseVector, index: int, term: Term, row: Row, scale: float, mask: np.uint64
) -> int:
    """Put sign(x)·ln(1 + |x|), approximately. It extrapolates where no knot has been trained."""
    value = row.values[np.uint64(term.column)]
    signed = math.copysign(min(_approximate_log1p(abs(value)), MAX_LOGARITHM), value)
    put_feature(
        vector, index, _get_slot(term, ZERO_OFFSET, mask), scale * signed, term.source_index
    )
    return index + (not math.isnan(value))


@jit_inline
def _put_log_rate(
    vector: SparseVector, index: int, term: Term, row: Row, scale: float, mask: np.uint64
) -> int:
    """Put ln(1 + events an hour) for an interval. It is near zero for a slow entity."""
    seconds = row.values[np.uint64(term.column)]
    rate = _approximate_log1p(np.float32(3600 / (seconds + MIN_INTERVAL_SECONDS)))
    put_feature(vector, index, _get_slot(term, ZERO_OFFSET, mask), scale * rate, term.source_index)
    return index + (not math.isnan(seconds))


@jit_inline
def _approximate_log1p(value: np.float32) -> float:
    return (_get_bits(np.float32(1) + value) - ONE_BITS) / (1 << OCTAVE_SHIFT) * LN_2


@jit_inline
def _clip_number(scale: Scale, value: float, standardizes: bool) -> float:
    if not standardizes and scale.count < INITIAL_SAMPLE_SIZE:
        return value
    radius = scale.spread * (MAX_DEVIATIONS if standardizes else MAX_RAW_DEVIATIONS)
    return min(max(value, scale.center - radius), scale.center + radius)


@jit_inline
def _scale_number(scale: Scale, value: float, standardizes: bool) -> float:
    if standardizes:
        value = (value - scale.center) / scale.spread if scale.spread else 0.0
    return min(max(value, -MAX_VALUE), MAX_VALUE)


@jit_inline
def _get_operand(row: Row, column: int, shift: int) -> np.uint64:
    if shift == CATEGORY_SHIFT:
        return np.uint64(row.keys[column])
    value = row.values[column]
    return np.uint64(MAGNITUDE_MASK if math.isnan(value) else _get_bits(value) >> shift)
