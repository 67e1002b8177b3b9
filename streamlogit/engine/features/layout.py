"""Where each field lies in a row's body, and the sources that a reason can name."""

from typing import Literal, NamedTuple

from streamlogit.config import Settings
from streamlogit.engine.batch import MAX_TEXT_BYTES
from streamlogit.engine.features import profile
from streamlogit.engine.features.category_table import CATEGORY_VALUE_NAMES
from streamlogit.engine.features.links import ENTRIES_PER_LINK, LINK_VALUE_COUNT
from streamlogit.engine.features.row import (
    CAUSE_BYTES,
    HEADER_BYTES,
    MAIL_TRAILER_WORD_COUNT,
    MAX_CAUSES,
    MAX_ROW_TEXT_BYTES,
    ROW_ALIGNMENT,
)
from streamlogit.engine.results import STATE_VERSION
from streamlogit.jit.structs import Bool, Int64, Struct

# The values of the event itself. The last two are its log-odds by the trees and by the linear
# model, and are not inputs of the trees.
AMOUNT, HOUR, WEEKDAY, TREE_MARGIN, LINEAR_MARGIN = range(5)
EVENT_VALUE_NAMES = ("amount", "hour", "weekday", "trees", "linear")
MAX_DESCRIBED_CATEGORIES = 64  # Later categories get no statistics.


class RowLayout(Struct):
    number_count: Int64
    entity_count: Int64
    category_count: Int64
    text_count: Int64
    class_count: Int64  # zero for a two-class model
    amount_number_index: Int64  # the number that profiles use as the amount; -1 for events.amount
    described_category_count: Int64
    has_calendar: Bool
    max_new_profiles: Int64  # entries of the entity table that one event can add
    latitude_column: Int64  # of the batch's numbers, like the longitude; -1 without a location
    longitude_column: Int64
    # Indexes into a row's `values`.
    first_number: Int64
    first_profile: Int64
    first_category_value: Int64
    first_link_value: Int64
    first_event_value: Int64
    first_probability: Int64
    first_length: Int64
    text_offset: Int64  # into a row's `bytes`
    max_row_size: Int64
    first_category_source: Int64
    first_text_source: Int64


class FeatureSource(NamedTuple):
    kind: Literal[
        "bias", "number", "profile", "category_value", "link", "event", "category", "cross", "text"
    ]
    fields: tuple[str, ...]
    column: int  # in the event batch; for a derived value, its index among those of its kind


def get_amount_field(settings: Settings) -> str | None:
    """Return the field that profiles use as the amount: `events.amount`, or else a number."""
    numbers = settings.features.numbers
    named = (name for name in numbers if "amount" in name.casefold())
    return settings.events.amount or next(named, numbers[0] if numbers else None)


def list_value_sources(settings: Settings, version: int = STATE_VERSION) -> list[FeatureSource]:
    """Return the sources of the values in a row of format `version`, in order."""
    features = settings.features
    profile_count = profile.VERSION_1_VALUE_COUNT if version == 1 else profile.VALUE_COUNT
    sources = [FeatureSource("number", (name,), i) for i, name in enumerate(features.numbers)]
    sources += [
        FeatureSource("profile", (name,), i)
        for name in features.entities
        for i in range(profile_count)
    ]
    if version == 1:
        return sources
    for name in _list_described_categories(settings):
        sources += [
            FeatureSource("category_value", (name,), i) for i in range(len(CATEGORY_VALUE_NAMES))
        ]
    for pair in features.links:
        sources += [FeatureSource("link", pair, i) for i in range(LINK_VALUE_COUNT)]
    return sources + [FeatureSource("event", (), i) for i in range(len(EVENT_VALUE_NAMES))]


def _list_described_categories(settings: Settings) -> tuple[str, ...]:
    features = settings.features
    return features.categories[: MAX_DESCRIBED_CATEGORIES * features.has_default_features]


def list_sources(settings: Settings, version: int = STATE_VERSION) -> list[FeatureSource]:
    """Return all sources. After the intercept come those of a row's values."""
    features = settings.features
    return [
        FeatureSource("bias", (), 0),
        *list_value_sources(settings, version),
        *(FeatureSource("category", (name,), i) for i, name in enumerate(features.categories)),
        *(FeatureSource("cross", pair, 0) for pair in features.crosses),
        *(FeatureSource("text", (name,), i) for i, name in enumerate(features.text_columns)),
    ]


def create_layout(settings: Settings, version: int = STATE_VERSION) -> RowLayout:
    """Return the layout of rows. For an old `version`, only the sections that it has are valid."""
    features, layout = settings.features, RowLayout.create()
    layout.number_count, layout.entity_count = len(features.numbers), len(features.entities)
    layout.category_count, layout.text_count = len(features.categories), len(features.text_columns)
    amount_field = None if settings.events.amount else get_amount_field(settings)
    layout.amount_number_index = features.numbers.index(amount_field) if amount_field else -1
    layout.described_category_count = len(_list_described_categories(settings))
    layout.has_calendar = bool(settings.events.time)
    layout.max_new_profiles = layout.entity_count + ENTRIES_PER_LINK * len(features.links)
    location_columns = [features.number_columns.index(name) for name in features.location]
    layout.latitude_column, layout.longitude_column = location_columns or (-1, -1)
    layout.first_number = 2 * (layout.entity_count + layout.category_count)
    layout.first_profile = layout.first_number + layout.number_count
    layout.first_category_value = layout.first_profile + layout.entity_count * profile.VALUE_COUNT
    category_value_count = layout.described_category_count * len(CATEGORY_VALUE_NAMES)
    layout.first_link_value = layout.first_category_value + category_value_count
    layout.first_probability = layout.first_number + len(list_value_sources(settings, version))
    layout.first_event_value = layout.first_probability - len(EVENT_VALUE_NAMES)
    layout.class_count = len(settings.model.classes)
    layout.first_length = layout.first_probability + layout.class_count
    layout.text_offset = 4 * (layout.first_length + layout.text_count)
    body_size = layout.text_offset + min(layout.text_count * MAX_TEXT_BYTES, MAX_ROW_TEXT_BYTES)
    body_size += 8 * (MAIL_TRAILER_WORD_COUNT + 1) * bool(features.email)
    size = HEADER_BYTES + body_size + MAX_CAUSES * CAUSE_BYTES + 8 * layout.class_count
    layout.max_row_size = (size // ROW_ALIGNMENT + 2) * ROW_ALIGNMENT
    layout.first_category_source = 1 + layout.first_probability - layout.first_number
    layout.first_text_source = len(list_sources(settings, version)) - layout.text_count
    return layout
