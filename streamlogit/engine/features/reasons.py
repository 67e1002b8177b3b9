"""Formats contributions to a score as sentences."""

import calendar
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import EventBatch
from streamlogit.engine.features import links, profile
from streamlogit.engine.features.category_table import CATEGORY_VALUE_NAMES
from streamlogit.engine.features.layout import (
    AMOUNT,
    EVENT_VALUE_NAMES,
    HOUR,
    FeatureSource,
    get_amount_field,
    list_sources,
)
from streamlogit.engine.features.row import NO_SOURCE, REPORTED_COPY_SOURCE, REPORTED_SENDER_SOURCE
from streamlogit.engine.results import Reason

MAX_QUOTED_CHARACTERS = 60
REPORT_REASONS = {
    REPORTED_COPY_SOURCE: ("report.copy", "a copy of this message was reported"),
    REPORTED_SENDER_SOURCE: ("report.sender", "this recipient reported this sender"),
}
# The minimum duration for a unit, the unit in seconds, and its name.
DURATION_UNITS = ((172_800, 86_400, "days"), (7200, 3600, "hours"), (120, 60, "minutes"))
# What an undefined profile value means, by family.
MISSING_TEMPLATES = {
    "velocity": "this {entity} has no history",
    "history": "this {entity} has no history",
    "windows": "this {entity} has no recent {amount}",
    "habit": "{amount} is not unusually high for this {entity}",
    "known": "this {entity} has no recent bad label",
    "rate": "this {entity} has no history",
    "travel": "this {entity} has no earlier location",
}
# Profile values that state the same fact about their entity.
TOPICS = {
    "frequency": ("pace", "burst", "busy", "count_hour", "count_day", "count_week"),
    "amount": ("ratio", "deviations"),
    "recent amounts": ("previous_amount", "mean_hour", "mean_day", "mean_week", "outliers", "peak"),
    "labels": ("recent_rate", "long_rate", "run", "positive_rate"),
    "travel": ("distance", "speed"),
}


class ReasonFormatter:
    def __init__(self, settings: Settings) -> None:
        self._features = settings.features
        self._amount_field = get_amount_field(settings)
        self.sources = list_sources(settings)
        self.source_names = [
            _get_source_name(source, self._amount_field) for source in self.sources
        ]
        self._topics = [
            _get_topic(*pair) for pair in zip(self.sources, self.source_names, strict=True)
        ]
        fields = {*settings.features.fields, *filter(None, [self._amount_field])}
        self._last_part_counts = Counter(
            field.rpartition(".")[2] for field in fields - {settings.features.email}
        )

    def format_reasons(
        self, events: EventBatch, flags: NDArray[np.bool_], causes: Any
    ) -> dict[int, list[Reason]]:
        """Return the reasons of each flagged row, from its row of the `Cause` array `causes`."""
        rows = flags.nonzero()[0]
        reasons_by_row: dict[int, list[Reason]] = {}
        for row, row_causes in zip(rows.tolist(), causes[rows].tolist(), strict=True):
            reasons: dict[str, Reason] = {}  # by topic
            for weight, source_index, value, start, end, is_secret in row_causes:
                # Only positive contributions are listed, unless there are none.
                if source_index == NO_SOURCE or (reasons and weight <= 0):
                    break
                if source_index in REPORT_REASONS:
                    reasons[str(source_index)] = Reason(*REPORT_REASONS[source_index], weight)
                    continue
                source = self.sources[source_index]
                if source.kind == "cross":
                    operands = (self._format_field(events, row, name) for name in source.fields)
                    text = " and ".join(operands)
                elif source.kind == "category":
                    name = None if is_secret else events.categories.get_value(row, source.column)
                    text = self.format_source(source, name=name)
                elif source.kind == "text":
                    word = events.texts.get_value(row, source.column)[int(value) :][start:end]
                    text = self.format_source(source, name=None if is_secret else word)
                else:
                    text = self.format_source(source, value)
                # Causes that state the same fact are one reason, with the sum of their weights.
                same_text = (key for key, reason in reasons.items() if reason.text == text)
                topic = next(same_text, self._topics[source_index] or text)
                first = reasons.get(topic, Reason(self.source_names[source_index], text, 0.0))
                reasons[topic] = Reason(first.feature, first.text, first.weight + weight)
            reasons_by_row[row] = sorted(reasons.values(), key=lambda reason: -reason.weight)
        return reasons_by_row

    def format_source(
        self, source: FeatureSource, value: float = math.nan, name: bytes | None = None
    ) -> str:
        """Describe `source` by its `value`, or by the `name` of its category or word.

        A `name` of None is one that must not be shown.
        """
        if source.kind in ("profile", "category_value", "link", "event"):
            return self._format_derived_value(source, value)
        field = self._shorten_name(source.fields[0])
        if source.kind == "number":
            return f"{field} is missing" if math.isnan(value) else f"{field} is {value:.7g}"
        if name is None:
            return f"this {field}"
        if not name:
            return f"{field} is missing"
        verb = "is" if source.kind == "category" else "contains"
        return f'{field} {verb} "{name.decode(errors="ignore")[:MAX_QUOTED_CHARACTERS]}"'

    def _format_derived_value(self, source: FeatureSource, value: float) -> str:
        names = [self._shorten_name(field) for field in source.fields]
        amount = self._shorten_name(self._amount_field or "amount")
        if source.kind == "link":
            return _format_link_value(names, source.column, value)
        if source.kind == "event":
            return _format_event_value(amount, source.column, value)
        if source.kind == "category_value":
            if math.isnan(value):
                return f"this {names[0]} is new"
            return f"{amount} is {_format_number(value)}× the mean for this {names[0]}"
        kind = profile.VALUES[source.column]
        if math.isnan(value):
            return MISSING_TEMPLATES[kind.family].format(entity=names[0], amount=amount)
        if source.column in (profile.COUNT, profile.AGE) and not value:
            return f"this {names[0]} is new"
        formats = {key: format_value(value) for key, format_value in VALUE_FORMATS.items()}
        return kind.template.format(entity=names[0], amount=amount, **formats)

    def _shorten_name(self, field: str) -> str:
        """Return the last part of the path `field`, unless another field ends the same way."""
        last_part = field.rpartition(".")[2]
        return last_part if self._last_part_counts[last_part] == 1 else field

    def _format_field(self, events: EventBatch, row: int, field: str) -> str:
        features = self._features
        if field in features.entities:
            return f"this {field}"
        if field in features.categories:
            name = events.categories.get_value(row, features.categories.index(field))
            return self.format_source(FeatureSource("category", (field,), 0), name=name)
        value = events.numbers[row, features.numbers.index(field)]
        return self.format_source(FeatureSource("number", (field,), 0), value)


def _get_link_direction[Field](pair: Sequence[Field], column: int) -> tuple[Field, Field, str]:
    """Return the side, the partner and the window of the link value at `column`."""
    side, window = divmod(column - 1, len(links.WINDOW_NAMES))
    return pair[side], pair[1 - side], links.WINDOW_NAMES[window]


def _get_source_name(source: FeatureSource, amount_field: str | None) -> str:
    if source.kind == "profile":
        return f"{source.fields[0]}.{profile.VALUES[source.column].name}"
    if source.kind == "category_value":
        return f"{source.fields[0]}.{CATEGORY_VALUE_NAMES[source.column]}"
    if source.kind == "event":
        is_amount = source.column == AMOUNT
        return amount_field or "amount" if is_amount else f"time.{EVENT_VALUE_NAMES[source.column]}"
    if source.kind == "link" and source.column == links.PAIR_COUNT:
        return "{}.pairs.{}".format(*source.fields)
    if source.kind == "link":
        side, partner, window = _get_link_direction(source.fields, source.column)
        return f"{side}.distinct{'' if window == 'day' else f'_{window}'}.{partner}"
    return " × ".join(source.fields)


def _get_topic(source: FeatureSource, name: str) -> str | None:
    """Return a key that is equal for sources that state the same fact, or None for a word."""
    if source.kind == "link" and source.column != links.PAIR_COUNT:
        return " distinct ".join(_get_link_direction(source.fields, source.column)[:2])
    if source.kind == "profile":
        value_name = profile.VALUES[source.column].name
        topic = next((key for key, names in TOPICS.items() if value_name in names), value_name)
        return f"{source.fields[0]} {topic}"
    return None if source.kind == "text" else name


def _format_link_value(pair: Sequence[str], column: int, value: float) -> str:
    if math.isnan(value):
        return f"{pair[0]} or {pair[1]} is missing"
    if column == links.PAIR_COUNT:
        history = (
            f"were seen together {_format_count(value, 'time')} before"
            if value
            else "are a new pair"
        )
        return f"this {pair[0]} and {pair[1]} {history}"
    side, partner, window = _get_link_direction(pair, column)
    partners = _format_count(value, f"distinct {partner} value")
    return f"this {side} had {partners} in about {profile.WINDOW_PHRASES[window]}"


def _format_event_value(amount_field: str, column: int, value: float) -> str:
    if column == AMOUNT:
        return (
            f"{amount_field} is missing" if math.isnan(value) else f"{amount_field} is {value:.7g}"
        )
    if math.isnan(value):
        return "the time is missing"
    if column == HOUR:
        return f"the hour is {int(value):02}:00 UTC"
    return f"the day is {calendar.Day(int(value) % 7).name.title()}"


def _format_count(value: float, noun: str) -> str:
    count = max(round(value), 1)
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _format_number(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def _format_duration(seconds: float) -> str:
    for min_seconds, unit_seconds, unit in DURATION_UNITS:
        if seconds >= min_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{_format_number(seconds)} seconds"


# By placeholder in a profile value's template.
VALUE_FORMATS: dict[str, Callable[[float], str]] = {
    "number": _format_number,
    "duration": _format_duration,
    "share": lambda value: f"{value:.0%}",
    "count": lambda value: _format_count(value, "event"),
    "times": lambda value: _format_count(value, "time"),
}
