"""The table of feature kinds.

A kind's id is hashed into weight indexes and stored in model files, so it never changes. A new
kind takes the next unused id.
"""

from typing import NamedTuple

BIAS = 0
KNOTS = 1
LOGARITHM = 2
LINEAR = 3
BINS = 4
CATEGORY = 5
CROSS = 6
WORDS = 7
PAIRS = 8
GRAMS = 9
LOG_RATE = 10


class FeatureKind(NamedTuple):
    is_text: bool = False
    # AdaGrad's epsilon. That of text is small, so that a rare word takes a full first step.
    epsilon: float = 1e-3


FEATURE_KINDS = {
    BIAS: FeatureKind(),
    KNOTS: FeatureKind(),
    LOGARITHM: FeatureKind(),
    LINEAR: FeatureKind(),
    BINS: FeatureKind(),
    CATEGORY: FeatureKind(),
    CROSS: FeatureKind(),
    LOG_RATE: FeatureKind(),
    WORDS: FeatureKind(is_text=True, epsilon=1e-7),
    PAIRS: FeatureKind(is_text=True, epsilon=1e-7),
    GRAMS: FeatureKind(is_text=True, epsilon=1e-7),
}
