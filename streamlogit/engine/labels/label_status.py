"""The mutable part of a stored event: its label, and how much of its silence has been learned."""

import numpy as np

from streamlogit.jit.decorators import cast_to_int64, jit_inline
from streamlogit.jit.structs import Int8, Struct, UInt8, UInt16, stored_as

# Stages. The values are stored.
UNLABELLED = 0
DEFERRED = 1  # only in state from format version 1: the label has not reached the weights
LEARNED = 2
DISCARDED = 3  # the label arrived while learning was frozen, or was rolled back
REPORTED = 4  # learned, and counted in the metrics when its unreported peers are

# Cohorts, which determine the probability of a report. The values are stored.
PASSED = 0
HISTORICAL = 1  # passed, and carries its own label
FLAGGED = 2  # blocked under `flags_block`
BLOCKED = 3  # blocked according to an action
UNOBSERVABLE = 4  # has no id, or was already older than `wait` when it arrived
SUPERSEDED = 5

PROBABILITY_UNIT = 1 / 0xFFFF
_ONE_BITS, _LEVEL_SHIFT = 0x3F800000, 20


class LabelStatus(Struct):
    stage: Int8 = stored_as("stage")
    label: Int8 = stored_as("label")
    cohort: Int8 = stored_as("cohort")
    score_level: UInt8 = stored_as("score_level")  # see `encode_score`
    # In PROBABILITY_UNIT: q, the probability that a positive would have been reported so far; and
    # the part of it that fell in a label outage or a freeze, which is never learned.
    exposure: UInt16 = stored_as("exposure")
    lost_exposure: UInt16 = stored_as("lost_exposure")


@jit_inline
def has_label(status: LabelStatus) -> bool:
    return status.stage != UNLABELLED and status.stage != DISCARDED


@jit_inline
def is_blocked(status: LabelStatus) -> bool:
    return status.cohort in (FLAGGED, BLOCKED)


@jit_inline
def encode_score(score: float) -> int:
    """Return −log2(`score`) in eighths, approximately, so that it fits in a byte."""
    bits = cast_to_int64(np.float32(score).view(np.uint32))
    return min((_ONE_BITS - bits) >> _LEVEL_SHIFT, 255)


@jit_inline
def decode_score(level: int) -> float:
    return float(np.uint32(_ONE_BITS - (level << _LEVEL_SHIFT)).view(np.float32))
