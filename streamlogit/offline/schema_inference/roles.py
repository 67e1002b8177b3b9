"""Selects the label, id, time, amount and action columns.

A name suggests a role, and the values must support it.
"""

import numpy as np

from streamlogit.config.model import MAX_CLASSES
from streamlogit.engine.batch import ACTIONS
from streamlogit.offline.files.number_parser import MISSING_MARKERS
from streamlogit.offline.files.time_parser import SERIAL_DATE_RANGE
from streamlogit.offline.formatting import format_time
from streamlogit.offline.schema_inference.currency import CONVERTED_WORDS
from streamlogit.offline.schema_inference.sample import SampledColumn
from streamlogit.serde.parsing.label_vocabulary import BINARY_LABELS

LABEL_WORDS = (
    "label labels target class y fraud isfraud fraudulent spam isspam phishing churn churned"
    " attrition exited chargeback outcome verdict result default defaulted anomaly admitted"
    " betrug fraude frode"
)
STRONG_LABEL_WORDS = "label fraud isfraud spam isspam target"
FRAUD_VALUES = {"spam", "ham", "fraud", "legit"}
POSITIVE_STATUSES = {"fraud", "fraudulent", "chargeback", "spam", "phishing"}
ID_WORDS = "id uuid guid key ref reference no num number nr txid index unnamed"
EVENT_WORDS = "transaction trans tx txn event payment order message row record"
TIME_WORDS = "time timestamp datetime ts date dt when epoch unix created"
OTHER_TIME_WORDS = "birth dob chargeback dispute report reported label updated signup opened expiry"
AMOUNT_WORDS = "amount amt betrag montant importe valor"
WEAK_AMOUNT_WORDS = "price total sum value cost spend paid"
NON_MONEY_WORDS = (
    "count n days time minutes calls index idx rate ratio score percent pct rank flag has is id"
)
EPOCH_SECONDS_RANGE = (9e8, 2.5e9)  # the years 1998 to 2049
MIN_EPOCH_DAY = 10_000  # in 1997
MIN_DISTINCT_TIME_COUNT = 10
BASE64_PATTERN = r"^([A-Za-z\d+/]{4})*([A-Za-z\d+/]{2}==|[A-Za-z\d+/]{3}=)?$"


def find_label(columns: list[SampledColumn]) -> SampledColumn | None:
    def rank_column(column: SampledColumn) -> tuple[bool, int, bool, int]:
        is_named = column.has_name_word(LABEL_WORDS)
        is_clear = column.has_name_word(STRONG_LABEL_WORDS) or _has_fraud_values(column)
        extra_word_count = is_named * len(set(column.words) - {*LABEL_WORDS.split(), "is"})
        return column.words == ["label"], is_named + is_clear, _is_binary(column), -extra_word_count

    possible = list(filter(_could_be_label, columns))
    # Without a matching name: a status that can be fraud, a boolean column, or the only
    # low-cardinality column beside free text.
    candidates = (
        [c for c in possible if c.has_name_word(LABEL_WORDS) or _has_fraud_values(c)]
        or [c for c in possible if _get_normalized_values(c) & POSITIVE_STATUSES]
        or [c for c in possible if _is_binary(c) and len(c.distinct_values) > 1]
    )
    if not candidates and len(possible) == 1:
        has_text = any(c.value_count and c.compute_match_fraction(r"\s.*\s") > 0.5 for c in columns)
        candidates = possible if has_text else []
    return max(reversed(candidates), key=rank_column, default=None)


def is_certain_label(column: SampledColumn) -> bool:
    has_label_values = bool(_get_normalized_values(column) & (POSITIVE_STATUSES | FRAUD_VALUES))
    return column.has_name_word(LABEL_WORDS) or has_label_values


def find_id(columns: list[SampledColumn]) -> SampledColumn | None:
    def rank_column(column: SampledColumn) -> tuple[bool, bool, bool]:
        is_default = column.words == ["id"]
        return is_default, column.has_name_word(EVENT_WORDS), column.has_name_word(ID_WORDS)

    # A column named "id" is the default, so it applies even if its values repeat.
    default = next((column for column in columns if column.words == ["id"]), None)
    return max(filter(_is_unique_key, columns), key=rank_column, default=default)


def is_mostly_unique(column: SampledColumn) -> bool:
    """Return whether `column` repeats no more values than redeliveries and updates explain."""
    return len(column.distinct_values) >= 0.9 * column.value_count


def find_time(columns: list[SampledColumn]) -> SampledColumn | None:
    def rank_column(column: SampledColumn) -> tuple[bool, bool, bool, int]:
        is_complete = column.value_count > 0.99 * len(column.strings)
        is_date = column.times is not None
        return is_complete, _is_increasing(column), is_date, len(column.distinct_values)

    candidates = (
        column
        for column in columns
        if column.value_count > len(column.strings) / 2
        and not column.has_name_word(OTHER_TIME_WORDS)
        and (column.times is not None or _is_numeric_time(column))
    )
    return max(candidates, key=rank_column, default=None)


def has_time_name(column: SampledColumn) -> bool:
    return column.has_name_word(TIME_WORDS) or column.words[-1:] == ["at"]


def has_epoch_days(column: SampledColumn) -> bool:
    """Return whether `column` holds days since 1970, as Kafka Connect writes a date."""
    if not (column.has_name_word("date day") and column.is_integral and column.numbers is not None):
        return False
    minimum, maximum = np.nanquantile(column.numbers, [0, 1])
    return bool(MIN_EPOCH_DAY <= minimum <= maximum < SERIAL_DATE_RANGE[0])


def has_base64_decimals(column: SampledColumn) -> bool:
    """Return whether `column` holds amounts in base64, as Kafka Connect writes a decimal."""
    return (
        column.value_count > 0
        and column.has_name_word(f"{AMOUNT_WORDS} {WEAK_AMOUNT_WORDS} balance fee")
        and column.compute_match_fraction(BASE64_PATTERN) == 1
        and column.compute_match_fraction("=$") > 0
    )


def find_amount(columns: list[SampledColumn]) -> SampledColumn | None:
    def rank_column(column: SampledColumn) -> tuple[bool, int]:
        return not column.has_name_word(CONVERTED_WORDS), len(column.words)

    numbers = [
        column
        for column in columns
        if column.numbers is not None
        and _get_normalized_values(column) - {"0", "1"}
        and len(column.distinct_values) > 1
        and not (column.has_name_word(NON_MONEY_WORDS) or column.has_long_integers)
    ]
    named = [column for column in numbers if column.has_name_word(AMOUNT_WORDS)] or [
        column
        for column in numbers
        if column.has_name_word(WEAK_AMOUNT_WORDS) and _has_money_distribution(column, 2)
    ]
    if named:
        return min(named, key=rank_column)
    money = [
        column
        for column in numbers
        if column.compute_match_fraction(r"[.,]\d\d$") > 0.7 and _has_money_distribution(column, 3)
    ]
    return money[0] if len(money) == 1 else None


def find_action(columns: list[SampledColumn]) -> SampledColumn | None:
    """Return the column whose values are "allow", "block" and perhaps "review"."""
    return next(
        (c for c in columns if {"allow", "block"} <= _get_normalized_values(c) <= set(ACTIONS)),
        None,
    )


def describe_values(role: str, column: SampledColumn) -> str:
    """Summarize the values of `column` that support its `role`, a key of [events]."""
    if role == "time" and column.times is not None:
        start, end = map(format_time, np.nanquantile(column.parse_as("time").values, [0, 1]))
        return f"{start} to {end}"
    if role in ("time", "amount") and column.numbers is not None:
        minimum, median, maximum = np.nanquantile(column.numbers, [0, 0.5, 1])
        return f"{minimum:,.13g} to {maximum:,.13g}, median {median:,.13g}"
    return f"{len(column.distinct_values):,} distinct values in {len(column.strings):,} rows"


def _get_normalized_values(column: SampledColumn) -> set[str]:
    values = column.distinct_values[: 3 * MAX_CLASSES].to_pylist()
    return {value.casefold().removesuffix(".0") for value in values} - MISSING_MARKERS


def _could_be_label(column: SampledColumn) -> bool:
    if column.words == ["label"]:
        return True
    max_class_count = min(MAX_CLASSES, max(2, column.value_count // 2))
    if not 0 < len(_get_normalized_values(column)) <= max_class_count:
        return False
    return column.times is None and (column.numbers is None or column.is_integral)


def _is_binary(column: SampledColumn) -> bool:
    return _get_normalized_values(column) <= BINARY_LABELS.keys()


def _has_fraud_values(column: SampledColumn) -> bool:
    return _is_binary(column) and not _get_normalized_values(column).isdisjoint(FRAUD_VALUES)


def _is_unique_key(column: SampledColumn) -> bool:
    if column.value_count < len(column.strings) or column.times is not None:
        return False
    is_named = column.has_name_word(ID_WORDS)
    if not (
        is_mostly_unique(column)
        if is_named and (column.words == ["id"] or column.has_name_word(EVENT_WORDS))
        else len(column.distinct_values) >= 0.999 * column.value_count
    ):
        return False
    if column.numbers is None:
        is_token = column.compute_match_fraction(r"^[^\s@]{1,100}$") == 1
        return is_token and (is_named or column.compute_match_fraction(r"\d") > 0.9)
    is_hash = column.has_long_integers and bool(np.nanmin(column.numbers) < 0)
    return column.is_integral and (
        is_named or is_hash or set(np.diff(column.numbers)) in ({1}, {-1})
    )


def _is_increasing(column: SampledColumn) -> bool:
    """Return whether nearly all changes between adjacent values of `column` are increases."""
    values = column.numbers if column.times is None else column.times
    if values is None:
        return False
    differences = np.diff(values)
    return bool((differences > 0).sum() > 9 * (differences < 0).sum())


def _is_numeric_time(column: SampledColumn) -> bool:
    """Return whether `column` has two of: a time's name, an epoch's magnitude, a time's order."""
    if column.numbers is None or column.has_name_word(f"days hours {ID_WORDS}"):
        return False
    if has_epoch_days(column):
        return True
    minimum, median, maximum = np.nanquantile(column.numbers, [0.01, 0.5, 0.99])
    low, high = EPOCH_SECONDS_RANGE
    is_epoch = any(low < minimum / unit <= maximum / unit < high for unit in (1, 1e3))
    is_named = has_time_name(column)
    if is_named and (
        is_epoch or SERIAL_DATE_RANGE[0] <= minimum <= maximum <= SERIAL_DATE_RANGE[1]
    ):
        return True
    if len(column.distinct_values) < min(MIN_DISTINCT_TIME_COUNT, column.value_count):
        return False
    if _is_increasing(column):
        return is_named or is_epoch
    # Shuffled seconds since the start are spread evenly, whereas durations are skewed.
    is_uniform = maximum - minimum > 3600 and 0.3 < (median - minimum) / (maximum - minimum) < 0.7
    return column.words in (["time"], ["timestamp"]) and bool(is_uniform)


def _has_money_distribution(column: SampledColumn, min_tail_ratio: float) -> bool:
    """Return whether `column` has at most two decimals, no negative values and a long tail.

    The tail is long if the 99th percentile exceeds the median by the factor `min_tail_ratio`.
    """
    assert column.numbers is not None
    minimum, median, high = np.nanquantile(column.numbers, [0, 0.5, 0.99])
    has_cents = np.allclose(column.numbers, column.numbers.round(2), 0, 1e-4, equal_nan=True)
    return bool(has_cents and minimum >= 0 and median > 1 and high > min_tail_ratio * median)
