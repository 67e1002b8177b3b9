"""The result of schema inference."""

from dataclasses import dataclass, field

from streamlogit.config.files import FilesConfig
from streamlogit.offline.schema_inference.classes import InferredClasses
from streamlogit.offline.schema_inference.derived_fields import DerivedField
from streamlogit.offline.schema_inference.feature_kinds import FeatureKind


@dataclass
class InferredConfig:
    name: str
    files: FilesConfig
    row_count: int = 0
    events: dict[str, str] = field(default_factory=dict)
    evidence: dict[str, str] = field(default_factory=dict)  # for each key of `events`
    features: dict[FeatureKind, list[str]] = field(default_factory=dict)
    links: list[tuple[str, str]] = field(default_factory=list)
    location: tuple[str, str] | None = None
    filter: str | None = None
    derived: dict[str, str] = field(default_factory=dict)  # the expression, by name
    templates: list[DerivedField] = field(default_factory=list)  # for the user to complete
    excluded: dict[str, str] = field(default_factory=dict)  # the reason, by column
    classes: InferredClasses = field(default_factory=InferredClasses)
    columns_with_errors: list[str] = field(default_factory=list)  # some cells fail to parse
    questions: list[str] = field(default_factory=list)  # what the values leave undecided
