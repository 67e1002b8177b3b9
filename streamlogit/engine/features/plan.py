"""Compiles the settings into the tables that tell the encoder how to turn a row into features.

A *term* turns one value of a row into features. A *group* is a range of terms that share a
multiplier in the model. Hashes are salted with names, never positions, so weights stay valid when
the list of features changes.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import BinaryArray
from streamlogit.engine.features import category_table, kinds, links, profile
from streamlogit.engine.features.layout import (
    AMOUNT,
    HOUR,
    TREE_MARGIN,
    WEEKDAY,
    FeatureSource,
    RowLayout,
    create_layout,
    get_amount_field,
    list_sources,
)
from streamlogit.engine.features.links import LINK_VALUE_COUNT, Link
from streamlogit.jit.structs import Bool, Float32, Int32, Struct, StructArray, UInt64, stored_as

# Salts. They determine the weight indexes of stored models, and must never change.
BIAS_SALT = "bias"
NUMBERS_SALT = "numbers {kind} {shift}"
ENTITY_SALT = "entity"
CATEGORY_SALT = "category"
CROSS_SALT = "cross"
TEXT_SALT = "text"
DEVIATION_OUTLIER_CROSS_SALT = "spree"
MONOTONE_SALT = "monotone"
RATE_SALT = "rate"
CALENDAR_SALT = "calendar"
CATEGORY_AMOUNT_SALT = "category amount"
LINK_SALT = "link"
# Features that format version 1 lacks hash into a range of their own, after the main one. So a
# model from that version scores as it did until it has learned them.
EXTENSION_SIZE_DIVISOR = 4

# A float32's high bits approximate its logarithm: dropping 23 bits leaves one bin per octave.
OCTAVE_SHIFT = 23
KNOT_SHIFTS = (OCTAVE_SHIFT + 1, OCTAVE_SHIFT - 2, OCTAVE_SHIFT - 6)
CROSS_SHIFT = OCTAVE_SHIFT - 1
INTEGER_SHIFT = OCTAVE_SHIFT - 4  # Each integer up to 32 has its own bin.
CATEGORY_SHIFT = -1  # marks an operand that is a key, not a value
MAX_GRAM_TEXT_BYTES = 512

# A feature's value is its group's scale, so that no kind dominates an untrained model.
BIAS_SCALE = 0.6
CATEGORY_SCALE = 0.3
PROFILE_SCALE = 0.3
DERIVED_SCALE = 0.3
MONOTONE_SCALES = {kinds.LOGARITHM: 0.07, kinds.LOG_RATE: 0.1}


class Term(Struct):
    salt: UInt64
    source_index: Int32
    column: Int32  # of the row's values, or of its keys for a category
    shift: Int32
    other_column: Int32  # the second operand of a cross
    other_shift: Int32


class Group(Struct):
    name: UInt64 = stored_as("name")
    kind: Int32 = stored_as("kind")
    first_term: Int32 = stored_as("first_term")
    end_term: Int32 = stored_as("end_term")
    scale: Float32 = stored_as("scale")
    epsilon: Float32 = stored_as("floor")
    is_text: Bool = stored_as("is_text")
    is_extension: Bool = stored_as("is_extension")


class FeaturePlan(NamedTuple):
    layout: RowLayout
    groups: StructArray[Group]
    terms: StructArray[Term]
    entity_salts: NDArray[np.uint64]
    category_salts: NDArray[np.uint64]
    links: StructArray[Link]
    tree_sources: NDArray[np.int64]  # for each input of the trees, the source that reasons name
    slot_mask: np.uint64  # of the main range
    standardizes: bool  # linear numbers


def compute_salt(*names: str) -> np.uint64:
    joined = BinaryArray.from_values(["\0".join(names).encode()], 1, 1)
    return np.uint64(joined.compute_hashes()[0, 0])


def _get_main_slot_count(settings: Settings) -> int:
    return 1 << (20 if len(settings.model.classes) <= 32 else 18)


def get_slot_count(settings: Settings) -> int:
    count = _get_main_slot_count(settings)
    has_extension = (
        settings.features.has_default_features
        or settings.features.links
        or settings.features.location
    )
    return count + (count // EXTENSION_SIZE_DIVISOR if has_extension else 0)


def get_max_feature_count(plan: FeaturePlan) -> int:
    layout = plan.layout
    text_bytes = layout.max_row_size - layout.text_offset
    return int(2 * len(plan.terms) + 2 * text_bytes + layout.text_count * (MAX_GRAM_TEXT_BYTES + 4))


def create_plan(settings: Settings) -> FeaturePlan:
    builder, features = _PlanBuilder(settings), settings.features
    builder.add_group(kinds.BIAS, (BIAS_SALT,), BIAS_SCALE, [(0, 0, 0, 0, 0, 0)])
    builder.add_numbers()
    for entity_index, name in enumerate(features.entities):
        builder.add_profile(entity_index, name)
    builder.add_categories()
    builder.add_derived_features(settings)
    builder.add_texts()
    groups, terms = Group.create_array(len(builder.groups)), Term.create_array(len(builder.terms))
    groups[:], terms[:] = builder.groups, builder.terms
    return FeaturePlan(
        builder.layout,
        groups,
        terms,
        np.array([compute_salt(ENTITY_SALT, name) for name in features.entities], np.uint64),
        np.array([compute_salt(CATEGORY_SALT, name) for name in features.categories], np.uint64),
        builder.create_links(),
        builder.list_tree_sources(),
        np.uint64(_get_main_slot_count(settings) - 1),
        settings.model.optimiser == "adaptive",
    )


type _TermFields = tuple[np.uint64 | int, int, int, int, int, int]


class _PlanBuilder:
    def __init__(self, settings: Settings) -> None:
        self.layout = create_layout(settings)
        self.groups: list[tuple[np.uint64, int, int, int, float, float, bool, bool]] = []
        self.terms: list[_TermFields] = []
        self._features = settings.features
        self._amount_field = get_amount_field(settings)
        self._is_sgd = settings.model.optimiser == "sgd"
        self._source_indexes = {source: i for i, source in enumerate(list_sources(settings))}

    def add_group(
        self,
        kind: int,
        name: tuple[str, ...],
        scale: float,
        terms: list[_TermFields],
        is_extension: bool = False,
    ) -> None:
        is_text, epsilon = kinds.FEATURE_KINDS[kind]
        term_range = len(self.terms), len(self.terms) + len(terms)
        scale = 1.0 if self._is_sgd else scale
        self.groups.append(
            (compute_salt(*name), kind, *term_range, scale, epsilon, is_text, is_extension)
        )
        self.terms += terms

    def add_numbers(self) -> None:
        numbers, first_column = self._features.numbers, self.layout.first_number
        levels = [(kinds.KNOTS, shift) for shift in KNOT_SHIFTS] + [(kinds.LOGARITHM, 0)]
        for kind, shift in [(kinds.LINEAR, 0)] if self._features.encoding == "linear" else levels:
            level = NUMBERS_SALT.format(kind=kind, shift=shift)
            terms: list[_TermFields] = [
                (compute_salt(level, name), 1 + index, first_column + index, shift, 0, 0)
                for index, name in enumerate(numbers)
            ]
            if terms:
                self.add_group(kind, (level,), 1 / math.sqrt(3 * len(numbers)), terms)

    def add_profile(self, entity_index: int, name: str) -> None:
        column = self.layout.first_profile + entity_index * profile.VALUE_COUNT
        source = self._source_indexes[FeatureSource("profile", (name,), 0)]
        for family in profile.BASIC_FAMILIES:
            self.add_group(
                kinds.BINS, (name, family), PROFILE_SCALE, self._list_profile_terms(name, family)
            )
        # A large amount is more significant for an entity that has had other recent outliers.
        names = name, DEVIATION_OUTLIER_CROSS_SALT
        deviations = column + profile.DEVIATIONS, OCTAVE_SHIFT
        outliers = column + profile.OUTLIERS, OCTAVE_SHIFT + 1
        term = (compute_salt(*names), source + profile.DEVIATIONS, *deviations, *outliers)
        self.add_group(kinds.CROSS, names, PROFILE_SCALE, [term])

    def add_categories(self) -> None:
        for index, name in enumerate(self._features.categories):
            source = self._source_indexes[FeatureSource("category", (name,), index)]
            term = (compute_salt(CATEGORY_SALT, name), source, *self._get_operand(name), 0, 0)
            self.add_group(kinds.CATEGORY, (CATEGORY_SALT, name), CATEGORY_SCALE, [term])
        for first, second in self._features.crosses:
            names = CROSS_SALT, first, second
            source = self._source_indexes[FeatureSource("cross", (first, second), 0)]
            operands = *self._get_operand(first), *self._get_operand(second)
            term = (compute_salt(*names), source, *operands)
            self.add_group(kinds.CROSS, names, CATEGORY_SCALE, [term])

    def add_derived_features(self, settings: Settings) -> None:
        """Add the features of the extension range: defaults, links and travel."""
        features = self._features
        families = profile.DEFAULT_FAMILIES * features.has_default_features
        for name in features.entities:
            for family in families + (profile.TRAVEL_FAMILY,) * bool(features.location):
                self._add_extension(
                    kinds.BINS, (name, family), self._list_profile_terms(name, family)
                )
            if features.has_default_features:
                sources = [FeatureSource("profile", (name,), i) for i in profile.MONOTONE_VALUES]
                self._add_values(kinds.LOGARITHM, (name, MONOTONE_SALT), sources, 0)
                sources = [FeatureSource("profile", (name,), i) for i in profile.MONOTONE_DURATIONS]
                self._add_values(kinds.LOG_RATE, (name, RATE_SALT), sources, 0)
        for pair in features.links:
            self._add_link(pair)
        if features.has_default_features and settings.events.time:
            sources = [FeatureSource("event", (), index) for index in (HOUR, WEEKDAY)]
            self._add_values(kinds.BINS, (CALENDAR_SALT,), sources, INTEGER_SHIFT)
        if self._amount_field:
            for index in range(self.layout.described_category_count):
                self._add_category_amount(index)

    def create_links(self) -> StructArray[Link]:
        key_fields = self._features.entities + self._features.categories
        array = Link.create_array(len(self._features.links))
        for index, pair in enumerate(self._features.links):
            array[index] = compute_salt(LINK_SALT, *pair), *map(key_fields.index, pair)
        return array

    def list_tree_sources(self) -> NDArray[np.int64]:
        """Return the source of each tree input. A code or a copy has its field's."""
        indexes, layout = [], self.layout
        for source, index in self._source_indexes.items():
            if source.kind == "category_value" and source.column != category_table.AMOUNT_RATIO:
                index = layout.first_category_source + self._features.categories.index(
                    source.fields[0]
                )
            elif (
                source == FeatureSource("event", (), AMOUNT)
                and self._amount_field in self._features.numbers
            ):
                index = 1 + self._features.numbers.index(self._amount_field)
            indexes.append(index)
        return np.array(
            indexes[1 : 1 + layout.first_event_value + TREE_MARGIN - layout.first_number], np.int64
        )

    def _add_link(self, pair: tuple[str, str]) -> None:
        names = LINK_SALT, *pair
        sources = [FeatureSource("link", pair, index) for index in range(LINK_VALUE_COUNT)]
        self._add_values(kinds.BINS, names, sources, OCTAVE_SHIFT - 1)
        self._add_values(kinds.LOGARITHM, (*names, MONOTONE_SALT), sources[1:], 0)
        # A new pair is significant only if one side already has other partners.
        pair_column = self._get_column(sources[links.PAIR_COUNT])
        for source in sources[len(links.WINDOW_NAMES) :: len(links.WINDOW_NAMES)]:
            cross_names = *names, CROSS_SALT, str(source.column)
            operands = pair_column, OCTAVE_SHIFT + 3, self._get_column(source), OCTAVE_SHIFT
            term = (
                compute_salt(*cross_names),
                self._source_indexes[sources[links.PAIR_COUNT]],
                *operands,
            )
            self._add_extension(kinds.CROSS, cross_names, [term])

    def _add_category_amount(self, category_index: int) -> None:
        name = self._features.categories[category_index]
        names, source_index = (
            (CATEGORY_AMOUNT_SALT, name),
            self.layout.first_category_source + category_index,
        )
        amount = self.layout.first_event_value + AMOUNT, CROSS_SHIFT
        term = compute_salt(*names), source_index, *self._get_operand(name), *amount
        self._add_extension(kinds.CROSS, names, [term])
        ratio = FeatureSource("category_value", (name,), category_table.AMOUNT_RATIO)
        self._add_values(kinds.BINS, (*names, str(ratio.column)), [ratio], OCTAVE_SHIFT - 1)

    def _add_values(
        self, kind: int, name: tuple[str, ...], sources: list[FeatureSource], shift: int
    ) -> None:
        terms: list[_TermFields] = [
            (
                compute_salt(*name, str(source.column)),
                self._source_indexes[source],
                self._get_column(source),
                shift,
                0,
                0,
            )
            for source in sources
        ]
        self._add_extension(kind, name, terms)

    def _add_extension(self, kind: int, name: tuple[str, ...], terms: list[_TermFields]) -> None:
        scale = MONOTONE_SCALES.get(kind, DERIVED_SCALE)
        self.add_group(kind, name, scale, terms, is_extension=True)

    def _list_profile_terms(self, name: str, family: str) -> list[_TermFields]:
        first = FeatureSource("profile", (name,), 0)
        source, column = self._source_indexes[first], self._get_column(first)
        return [
            (compute_salt(name, value.name, str(bins)), source + i, column + i, shift, 0, 0)
            for i, value in enumerate(profile.VALUES)
            for bins in value.bins_per_octave
            for shift in [OCTAVE_SHIFT + 1 - bins.bit_length()]
            if value.family == family
        ]

    def _get_column(self, source: FeatureSource) -> int:
        """Return the index in a row's values of `source`, which is a value."""
        return int(self.layout.first_number) + self._source_indexes[source] - 1

    def add_texts(self) -> None:
        """Add three groups for each text. The tokenizer relies on their order."""
        columns = self._features.text_columns
        for index, name in enumerate(columns):
            for kind in (kinds.WORDS, kinds.PAIRS, kinds.GRAMS):
                names = TEXT_SALT, name, str(kind)
                term = (compute_salt(*names), self.layout.first_text_source + index, index, 0, 0, 0)
                self.add_group(kind, names, 1 / math.sqrt(3 * len(columns)), [term])

    def _get_operand(self, name: str) -> tuple[int, int]:
        """Return the column and shift of the category or number `name`."""
        if name in self._features.categories:
            return self.layout.entity_count + self._features.categories.index(name), CATEGORY_SHIFT
        return self.layout.first_number + self._features.numbers.index(name), CROSS_SHIFT
