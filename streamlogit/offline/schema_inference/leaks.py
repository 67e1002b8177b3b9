"""Detects columns that leak the label, because they were written after it became known."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.batch import NO_LABEL
from streamlogit.offline.leakage import LeakDetector
from streamlogit.offline.schema_inference.feature_kinds import MAIL_PATTERN
from streamlogit.offline.schema_inference.sample import SampledColumn

OUTCOME_WORDS = (
    "fraud spam chargeback chargebacks dispute disputed refund refunded scenario label verdict"
    " outcome investigation review reviewed confirmed reported loss resolution"
)
HISTORY_WORDS = "prior previous past history historical last"
MAX_DISTINCT_COUNT = 50
# The uncertainty coefficient from which a column is a leak, without and with a suspicious name.
LEAK_THRESHOLD = 0.95
SUSPICIOUS_LEAK_THRESHOLD = 0.3


def find_leaks(
    columns: list[SampledColumn],
    labels: NDArray[np.intp],
    positive: NDArray[np.bool_],
    positive_rate: float,
) -> dict[str, str]:
    """Return how each leaking one of `columns` leaks the class indexes `labels`, by name.

    `positive` masks the rows that should be flagged, whose rate in the file is `positive_rate`.
    """
    rows = np.flatnonzero(labels != NO_LABEL)
    detector, leaks = LeakDetector(positive[rows], positive_rate), {}
    for column in columns if len(rows) else ():
        if reason := _detect_outcome_column(column, column.codes[rows], labels[rows]):
            leaks[column.name] = reason
        elif _separates_classes(column, rows, detector):
            leaks[column.name] = "it separates the classes almost perfectly, so it leaks the label"
    return leaks


def _separates_classes(
    column: SampledColumn, rows: NDArray[np.intp], detector: LeakDetector
) -> bool:
    if not column.value_count or column.compute_match_fraction(MAIL_PATTERN) > 0.7:
        return False
    if detector.is_category_leak(column.codes[rows]):
        return True
    if column.numbers is not None:
        return detector.is_number_leak(column.numbers[rows])
    is_text = column.times is None and column.compute_match_fraction(r"\S\s+\S") > 0.3
    return is_text and detector.is_text_leak(column.strings.take(rows).fill_null("").to_pylist())


def _detect_outcome_column(
    column: SampledColumn, codes: NDArray[np.intp], labels: NDArray[np.intp]
) -> str | None:
    """Return how the value `codes` of `column` reveal some of the `labels`, if they do."""
    counts = np.bincount(labels)
    if len(labels) < 20 or len(labels) - counts.max() < 3:
        return None
    is_suspicious = column.has_name_word(OUTCOME_WORDS) and not column.has_name_word(HISTORY_WORDS)
    threshold = SUSPICIOUS_LEAK_THRESHOLD if is_suspicious else LEAK_THRESHOLD
    is_present = codes > 0
    only_in_minority = _is_only_in_minority(is_present, labels)
    if _compute_uncertainty_coefficient(is_present, labels) >= (
        SUSPICIOUS_LEAK_THRESHOLD if only_in_minority else threshold
    ) or (only_in_minority and (is_suspicious or column.times is not None)):
        return "whether it is empty leaks the label"
    differs_from_mode = codes != np.bincount(codes).argmax()
    if len(column.distinct_values) > min(MAX_DISTINCT_COUNT, len(labels) // 10):
        codes = differs_from_mode
    if _compute_uncertainty_coefficient(codes, labels) >= threshold or (
        is_suspicious and _is_only_in_minority(differs_from_mode, labels)
    ):
        return "its value leaks the label"
    return None


def _is_only_in_minority(rows: NDArray[np.bool_], labels: NDArray[np.intp]) -> bool:
    return bool(rows.sum() >= 5 and (labels[rows] == np.bincount(labels).argmax()).mean() < 0.01)


def _compute_uncertainty_coefficient(
    groups: NDArray[np.intp] | NDArray[np.bool_], labels: NDArray[np.intp]
) -> float:
    pairs = groups * (labels.max() + 1) + labels
    return 1 - (_compute_entropy(pairs) - _compute_entropy(groups)) / _compute_entropy(labels)


def _compute_entropy(codes: NDArray[np.intp] | NDArray[np.bool_]) -> float:
    counts = np.bincount(codes)
    probabilities = counts[counts > 0] / len(codes)
    return float(-(probabilities * np.log(probabilities)).sum())
