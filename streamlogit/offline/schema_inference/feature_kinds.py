"""Infers the feature kind of a column, or the reason to exclude it."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.offline.schema_inference.sample import SampledColumn

FeatureKind = Literal["numbers", "categories", "entities", "text", "email"]
ENTITY_WORDS = (
    "card pan cc customer cust client user account acct terminal merchant device ip email sender"
    " recipient payer payee phone iban wallet shop store"
)
CODE_WORDS = "id code type mcc zip postcode bin iin category country currency channel region status"
QUANTITY_WORDS = (
    "age count n total amount amt price score days hours minutes seconds balance limit size length"
    " income salary duration distance tenure qty quantity rate ratio pop population cents"
)
TEXT_WORDS = "text message body memo note notes comment description subject title content"
MAIL_PATTERN = r"(?is)^(From [^\n]*\n)?[!-9;-~]+:.*\n(from|subject|received|date|to|message-id):"
MIN_ENTITY_CARDINALITY = 128  # with fewer distinct values, one weight per value suffices
MIN_HASH_MAGNITUDE = 2**30


class ExcludedColumn(NamedTuple):
    reason: str


def infer_feature_kind(
    column: SampledColumn, positive: NDArray[np.bool_] | None, time: SampledColumn | None
) -> FeatureKind | ExcludedColumn:
    """Return the feature kind of `column`, or the reason to exclude it.

    `positive` masks the rows that should be flagged, and `time` is the `events.time` column.
    """
    distinct_count = len(column.distinct_values)
    if not distinct_count:
        return ExcludedColumn("it is empty")
    if distinct_count == 1 and column.value_count == len(column.strings) > 1:
        return ExcludedColumn("it is the same in every row")
    if pa.types.is_nested(column.source_type):
        return ExcludedColumn("it holds lists")
    if (
        column.compute_match_fraction(r"^\d\d?:\d\d") > 0.9
        and distinct_count >= MIN_ENTITY_CARDINALITY
    ):
        return ExcludedColumn("it holds times of day")
    if column.times is not None:
        return ExcludedColumn("it holds dates, which do not recur")
    if column.numbers is None:
        return _infer_string_kind(column)
    if not column.has_name_word("amount amt") and _increases_with_time(column.numbers, time):
        return ExcludedColumn("it only rises as time passes")
    if column.has_long_integers:
        return _infer_nominal_kind(column)
    if not column.is_integral or column.has_name_word(QUANTITY_WORDS):
        return "numbers"
    has_key_suffix = column.words[-1:] in (["id"], ["no"], ["num"], ["number"], ["key"])
    has_nominal_name = (
        has_key_suffix
        or (column.has_name_word(ENTITY_WORDS) and len(column.words) == 1)
        or column.has_name_word(CODE_WORDS)
    )
    is_counter = bool(np.all(np.diff(column.numbers) >= 0))
    if has_nominal_name or (not is_counter and _is_nominal(column.numbers, positive)):
        return _infer_nominal_kind(column)
    return "numbers"


def _infer_string_kind(column: SampledColumn) -> FeatureKind | ExcludedColumn:
    if column.compute_match_fraction(MAIL_PATTERN) > 0.7:
        return "email"
    has_high_cardinality = len(column.distinct_values) > min(
        MIN_ENTITY_CARDINALITY, column.value_count / 2
    )
    if column.compute_match_fraction(r"\S\s+\S+\s+\S+\s+\S|[\p{Han}\p{Hiragana}\p{Thai}]{6}") > 0.3:
        has_nominal_name = column.has_name_word(
            f"{ENTITY_WORDS} {CODE_WORDS}"
        ) and not column.has_name_word(TEXT_WORDS)
        has_repeats = len(column.distinct_values) <= column.value_count / 2
        return _infer_nominal_kind(column) if has_nominal_name and has_repeats else "text"
    if column.has_name_word(ENTITY_WORDS):
        return _infer_nominal_kind(column)
    has_spaces = column.compute_match_fraction(r"\pL\s+\S") > 0.5
    if (
        column.has_name_word(TEXT_WORDS)
        and (has_high_cardinality or has_spaces)
        and not column.has_name_word(CODE_WORDS)
    ):
        return "text"
    if has_spaces and len(column.distinct_values) > column.value_count / 2:
        return "text"
    return _infer_nominal_kind(column)


def _infer_nominal_kind(column: SampledColumn) -> FeatureKind | ExcludedColumn:
    if error := column.rounding_error:
        return ExcludedColumn(error)
    distinct_count = len(column.distinct_values)
    is_code = column.has_name_word(CODE_WORDS.removeprefix("id"))
    if column.has_name_word(ENTITY_WORDS) and not is_code and distinct_count >= 10:
        return "entities"  # Its values may repeat after the sample.
    if distinct_count > 0.98 * column.value_count and distinct_count > 10:
        return ExcludedColumn("nearly every row has its own value")
    return (
        "categories"
        if distinct_count < MIN_ENTITY_CARDINALITY or column.has_name_word("country mcc")
        else "entities"
    )


def _increases_with_time(numbers: NDArray[np.float64], time: SampledColumn | None) -> bool:
    if time is None:
        return len(numbers) > 20 and bool(np.all(np.diff(numbers) == 1))
    times = time.numbers if time.times is None else time.times
    assert times is not None
    differences = np.diff(numbers[np.lexsort((numbers, times))])
    return (
        len(numbers) > 50
        and bool(np.all(differences >= 0) and np.count_nonzero(differences) > 1)
        and len(np.unique(times)) > 50
    )


def _is_nominal(numbers: NDArray[np.float64], positive: NDArray[np.bool_] | None) -> bool:
    """Return whether the integers in `numbers` are identifiers and not quantities.

    A quantity has tails and a smooth histogram, and often correlates with `positive`. Identifiers
    are uniformly distributed, or all have the same number of digits.
    """
    known = ~np.isnan(numbers)
    values, counts = np.unique(numbers[known], return_counts=True)
    is_signed_hash = values[0] < -MIN_HASH_MAGNITUDE and values[-1] > MIN_HASH_MAGNITUDE
    if (values[0] < 0 and not is_signed_hash) or len(values) < 3:
        return False
    if positive is not None and _correlates_with_label(numbers[known], positive[known]):
        return False
    same_length = values[0] >= 1000 and len(f"{values[0]:.0f}") == len(f"{values[-1]:.0f}")
    if len(values) < MIN_ENTITY_CARDINALITY:
        return bool(same_length and np.diff(values).max() > 1 and len(values) < known.sum() / 5)
    normalized = (values - values[0]) / (values[-1] - values[0])
    is_nonuniform = (
        np.abs(normalized - np.linspace(0, 1, len(values))).max() > 0.05 + 1.5 / len(values) ** 0.5
    )
    log_counts = np.log(counts)
    is_smooth = log_counts.std() > 0 and np.corrcoef(log_counts[1:], log_counts[:-1])[0, 1] > 0.3
    is_code = not is_nonuniform or values[0] >= 1e8 or (same_length and counts.mean() > 3)
    return bool(is_code and not is_smooth)


def _correlates_with_label(numbers: NDArray[np.float64], positive: NDArray[np.bool_]) -> bool:
    """Return whether the distinct `numbers` of the `positive` rows rank mostly high or low."""
    positive_values = np.unique(numbers[positive])
    if len(positive_values) < 10:
        return False
    ranks = np.unique(numbers).searchsorted(positive_values) / len(np.unique(numbers))
    return bool(abs(ranks.mean() - 0.5) > max(0.05, 4 / (12 * len(positive_values)) ** 0.5))
