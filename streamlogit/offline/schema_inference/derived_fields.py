"""Writes the expressions that `init` proposes: time differences, a filter and conversions."""

import json
import keyword
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.errors import InputError
from streamlogit.offline.schema_inference.roles import EPOCH_SECONDS_RANGE, has_time_name
from streamlogit.offline.schema_inference.sample import SampledColumn

SECONDS_PER_DAY = 86400
EXPIRY_WORDS = "expiry expires expiration exp"
GENERIC_TIME_WORDS = {"time", "timestamp", "datetime", "date", "ts", "dt", "at", "on"}
DEBEZIUM_INSERT_OPERATIONS = ("c", "r")


class DerivedField(NamedTuple):
    name: str
    expression: str


def propose_time_difference(column: SampledColumn, time: SampledColumn) -> DerivedField | None:
    """Return the days between `column` and the event's `time`, if both are times.

    Returns None for a second clock, and for a later time other than an expiry date, since it was
    not known when the event happened.
    """
    if (other_times := _get_epoch_seconds(column)) is None:
        return None
    if (event_times := _get_epoch_seconds(time)) is None:
        return None
    days = (event_times - other_times) / SECONDS_PER_DAY
    days = days[~np.isnan(days)]
    if not len(days) or np.ptp(np.quantile(days, [0.01, 0.99])) <= 1:
        return None
    subject = "_".join(word for word in column.words if word not in GENERIC_TIME_WORDS) or "date"
    event, other = format_field(time.name), format_field(column.name)
    if column.has_name_word(EXPIRY_WORDS):
        return DerivedField(f"days_until_{subject}", f"({other} - {event}) / {SECONDS_PER_DAY}")
    if (days < 0).mean() > 0.01:
        return None
    return DerivedField(f"days_since_{subject}", f"({event} - {other}) / {SECONDS_PER_DAY}")


def select_event_types(type_column: SampledColumn) -> list[str]:
    """Return the values of an envelope's `type_column` to score: inserts, or the commonest."""
    values: list[str] = type_column.distinct_values.to_pylist()
    if type_column.words[-1:] == ["op"] and not set(values).isdisjoint(DEBEZIUM_INSERT_OPERATIONS):
        return list(DEBEZIUM_INSERT_OPERATIONS)
    return [values[np.bincount(type_column.codes)[1:].argmax()]]


def format_filter(name: str, values: list[str]) -> str:
    literals = ", ".join(map(_format_string, values))
    return f"{format_field(name)} " + (f"in ({literals})" if values[1:] else f"== {literals}")


def format_conversion_template(amount: SampledColumn, currency: SampledColumn) -> DerivedField:
    """Return the conversion of `amount` by `currency`, with RATE in place of each rate."""
    codes = sorted(currency.distinct_values.to_pylist())
    rates = ", ".join(f"{_format_string(code)}: RATE" for code in codes)
    expression = f"{format_field(amount.name)} * {{{rates}}}[{format_field(currency.name)}]"
    return DerivedField("converted_amount", expression)


def format_decimal_template(column: SampledColumn) -> DerivedField:
    """Return the decoding of the base64 decimals in `column`, with SCALE in place of the scale."""
    return DerivedField(column.name, f"decimal({format_field(column.name)}, SCALE)")


def format_days_conversion(column: SampledColumn) -> str:
    return f"{format_field(column.name)} * {SECONDS_PER_DAY}"


def format_field(name: str) -> str:
    """Return an expression that reads the field `name`."""
    parts = name.split(".")
    is_path = all(p.isascii() and p.isidentifier() and not keyword.iskeyword(p) for p in parts)
    return name if is_path else f"field({_format_string(name)})"


def _format_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _get_epoch_seconds(column: SampledColumn) -> NDArray[np.float64] | None:
    """Return the times in `column`; None if it has none, or if its date order is ambiguous."""
    if column.times is not None:
        try:
            return np.asarray(column.parse_as("time").values)
        except InputError:
            return None
    if column.numbers is None or not has_time_name(column):
        return None
    low, high = EPOCH_SECONDS_RANGE
    units = (unit for unit in (1, 1e3) if low < np.nanmedian(column.numbers) / unit < high)
    return next((column.numbers / unit for unit in units), None)
