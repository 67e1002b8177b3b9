"""A whole config, and the part of it that a model carries."""

import re

from streamlogit.config.expressions import parse_event_expressions
from streamlogit.config.files import FilesConfig
from streamlogit.config.model import (
    EventsConfig,
    FeaturesConfig,
    LabelsConfig,
    ModelConfig,
    ThresholdConfig,
)
from streamlogit.config.rules import ListsConfig, RuleConfig, validate_rules
from streamlogit.config.section import Section, require
from streamlogit.config.server import ServerConfig
from streamlogit.config.service import KafkaConfig, MetricsConfig, StateConfig

DEFAULT_MAIL_REPORT_RATE = 0.1


class Settings(Section, frozen=True):
    """Everything that affects decisions. It is stored with a model, and holds no secret.

    Events wait for late labels only when `labels` is set.
    """

    name: str
    features: FeaturesConfig
    events: EventsConfig = EventsConfig()
    labels: LabelsConfig | None = None
    model: ModelConfig = ModelConfig()
    threshold: ThresholdConfig = ThresholdConfig()
    rules: tuple[RuleConfig, ...] = ()
    lists: ListsConfig = frozendict()

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"[A-Za-z0-9][\w.-]{0,199}", self.name, re.ASCII),
            'name becomes part of topic names: use letters, digits, ".", "_" and "-"',
        )
        require(
            self.events.label not in self.features.fields,
            f'the label, "{self.events.label}", cannot also be a feature',
        )
        require(
            self.threshold.policy != "cost" or self.events.amount,
            "the cost policy needs events.amount, the field with the money at stake",
        )
        parse_event_expressions(self.events, self.features)
        validate_rules(self.rules, self.lists)
        if self.labels and self.labels.unlabelled == "negative":
            require(
                self.model.negative_label is not None,
                'unlabelled = "negative" needs model.default_class: what an unlabelled event is',
            )

    @property
    def tree_count(self) -> int:
        """`model.trees`, or zero for a model that has no use for trees."""
        is_plain = self.model.optimiser == "sgd" or self.model.classes
        return self.model.trees if self.features.has_default_features and not is_plain else 0

    @property
    def report_rate(self) -> float:
        """`labels.report_rate`, or its default: most missed spam is never reported."""
        default = DEFAULT_MAIL_REPORT_RATE if self.features.email else 1.0
        return (self.labels and self.labels.report_rate) or default


class Config(Settings, frozen=True):
    kafka: KafkaConfig = KafkaConfig()
    state: StateConfig = StateConfig()
    metrics: MetricsConfig = MetricsConfig()
    server: ServerConfig = ServerConfig()
    files: FilesConfig = FilesConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.features.email or not self.server.spamd_listen,
            "server.spamd_listen needs features.email, the field that holds the message",
        )
        require(
            not self.kafka.labels or (self.labels and self.labels.unlabelled),
            'kafka.labels needs labels.unlabelled: "negative" if an event that gets no label is'
            ' legitimate, "ignore" if nothing is known of it',
        )

    @property
    def settings(self) -> Settings:
        return Settings(**{name: getattr(self, name) for name in Settings.__struct_fields__})
