"""The config sections that affect decisions."""

import math
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta

from streamlogit.config.duration import parse_duration
from streamlogit.config.mail import MAIL_PARTS
from streamlogit.config.section import Section, require

MAX_FIELDS = 2000
MAX_CLASSES = 100
MAX_LINKS = 32

FieldName = Annotated[str, Meta(min_length=1)]
Policy = Literal["fixed", "budget", "false_positive_rate", "cost"]


def _require_distinct(names: tuple[str, ...], key: str) -> None:
    for name, count in Counter(names).items():
        require(count == 1, f'"{name}" is named twice in {key}')


class EventsConfig(Section, frozen=True):
    id: FieldName = "id"
    label: FieldName = "label"
    time: FieldName | None = None
    amount: FieldName | None = None
    action: FieldName | None = None
    filter: str | None = None


class FeaturesConfig(Section, frozen=True):
    numbers: tuple[FieldName, ...] = ()
    categories: tuple[FieldName, ...] = ()
    entities: tuple[FieldName, ...] = ()
    text: tuple[FieldName, ...] = ()
    email: FieldName | None = None
    crosses: tuple[tuple[FieldName, FieldName], ...] = ()
    encoding: Literal["auto", "linear"] = "auto"
    max_entities: Annotated[int, Meta(ge=16, le=1 << 30)] = 4_000_000
    derived: frozendict[FieldName, str] = frozendict()
    links: tuple[tuple[FieldName, FieldName], ...] = ()
    location: tuple[FieldName, ...] = ()  # empty, or the latitude and the longitude in degrees

    def __post_init__(self) -> None:
        require(self.fields, "name at least one of numbers, categories, entities, text or email")
        require(len(self.fields) <= MAX_FIELDS, f"more than {MAX_FIELDS} fields")
        for kind in ("numbers", "categories", "entities", "text"):
            _require_distinct(getattr(self, kind), kind)
        for name in (name for pair in self.crosses for name in pair):
            require(
                name in self.numbers + self.categories,
                f'crosses names "{name}", which is not one of the numbers or categories',
            )
        self._validate_links()
        require(
            not self.location or len(self.location) == len(set(self.location)) == 2,
            f"location is {list(self.location)}; expected a latitude field and a longitude field",
        )
        require(
            self.entities or not self.location,
            "location needs entities: the distance is from an entity's previous event",
        )

    def _validate_links(self) -> None:
        require(
            len(self.links) <= MAX_LINKS,
            f"links has {len(self.links)} pairs; the limit is {MAX_LINKS}",
        )
        for pair in self.links:
            require(
                pair[0] != pair[1]
                and set(pair) <= {*self.entities, *self.categories}
                and not set(pair).isdisjoint(self.entities),
                f"links has {list(pair)}; expected one of the entities, and another entity or one"
                " of the categories",
            )
        _require_distinct(tuple(" and ".join(sorted(pair)) for pair in self.links), "links")

    @property
    def has_default_features(self) -> bool:
        """Whether there are tabular fields, from which the automatic encoding derives more."""
        return self.encoding == "auto" and bool(self.numbers or self.categories or self.entities)

    @property
    def number_columns(self) -> tuple[str, ...]:
        """The names of a batch's number columns: `numbers`, then the rest of `location`."""
        return self.numbers + tuple(name for name in self.location if name not in self.numbers)

    @property
    def fields(self) -> tuple[str, ...]:
        mail = (self.email,) if self.email else ()
        return self.number_columns + self.categories + self.entities + self.text + mail

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The names of a batch's text columns: the text fields, then the parts of the mail."""
        return self.text + tuple(f"{self.email}.{part}" for part in MAIL_PARTS if self.email)


class LabelsConfig(Section, frozen=True):
    wait: str | None = None
    unlabelled: Literal["negative", "ignore"] | None = None
    flags_block: bool = True
    report_rate: Annotated[float, Meta(gt=0, le=1)] | None = None
    # The fields of a label record, where they differ from the standard ones and the event's.
    id: FieldName | None = None
    label: FieldName | None = None
    action: FieldName | None = None
    time: FieldName | None = None

    def __post_init__(self) -> None:
        require(self.wait_seconds > 0, "wait must be longer than zero")

    @property
    def wait_seconds(self) -> float:
        return parse_duration("30d" if self.wait is None else self.wait)

    @property
    def field_names(self) -> dict[str, str]:
        """The configured names of a label record's fields, by standard name."""
        names = {"id": self.id, "label": self.label, "action": self.action, "time": self.time}
        return {key: name for key, name in names.items() if name}


class ModelConfig(Section, frozen=True):
    classes: tuple[FieldName, ...] = ()
    flag_classes: tuple[FieldName, ...] = ()
    default_class: FieldName | None = None
    optimiser: Literal["adaptive", "sgd"] = "adaptive"
    learning_rate: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    l2: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    guard: bool = True
    trees: Annotated[int, Meta(ge=0, le=500)] = 80

    def __post_init__(self) -> None:
        require(len(self.classes) != 1, "classes needs at least two names")
        require(len(self.classes) <= MAX_CLASSES, f"more than {MAX_CLASSES} classes")
        _require_distinct(tuple(name.casefold() for name in self.classes), "classes")
        for name in (*self.flag_classes, *filter(None, [self.default_class])):
            require(name in self.classes, f'"{name}" is not one of the classes')
        require(
            (self.optimiser == "sgd") == (self.learning_rate is not None),
            'optimiser = "sgd" needs a learning_rate, and the adaptive one takes none',
        )

    @property
    def negative_label(self) -> int | None:
        """The label of an event that is never reported."""
        if not self.classes:
            return 0
        if self.default_class:
            return self.classes.index(self.default_class)
        unflagged = [
            index for index, name in enumerate(self.classes) if name not in self.flag_classes
        ]
        return unflagged[0] if self.flag_classes and unflagged else None


class ThresholdConfig(Section, frozen=True):
    policy: Policy = "fixed"
    value: float | None = None
    review: float | None = None
    holdout: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.review is None or 0 < self.review <= 1,
            f"review is a score above 0 and at most 1, got {self.review}",
        )
        require(
            0 <= self.holdout < 1, f"holdout is a fraction from 0 to below 1, got {self.holdout}"
        )
        require(self.policy == "fixed" or self.value is not None, f"{self.policy} needs a value")
        if self.policy == "cost":
            require(0 < self.target < math.inf, "value is what a false alarm costs: above 0")
        elif self.policy == "fixed":
            require(0 <= self.target <= 1, "value is a probability: from 0 to 1")
        else:
            require(0 < self.target < 1, "value is a share of traffic: between 0 and 1")

    @property
    def target(self) -> float:
        return 0.5 if self.value is None else self.value
