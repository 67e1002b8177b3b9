"""Builds and compares the part of a config that is stored in the log."""

import msgspec
from msgspec.structs import replace

from streamlogit.config import Config, Settings
from streamlogit.config.model import ThresholdConfig
from streamlogit.storage.snapshot import SharedConfig


def build_shared_config(config: Config) -> SharedConfig:
    kafka = config.kafka
    kafka_settings = {
        "events": kafka.events,
        "labels": kafka.labels,
        "flags": kafka.flags,
        "dead_letters": kafka.dead_letters or f"{config.name}-dead-letters",
        "format": kafka.format,
    }
    return SharedConfig(config.settings, kafka_settings)


def find_differences(old: SharedConfig, new: SharedConfig) -> list[str]:
    """Return the keys that differ between `old` and `new`, except those that may change live."""
    if old == new:
        return []
    old_values, new_values = _flatten_config(old), _flatten_config(new)
    return [key for key in old_values | new_values if old_values.get(key) != new_values.get(key)]


def is_same_threshold(first: ThresholdConfig, second: ThresholdConfig) -> bool:
    """Compare `first` and `second`, treating an omitted value as its default."""
    return replace(first, value=first.target) == replace(second, value=second.target)


def has_same_rules(first: Settings, second: Settings) -> bool:
    return (first.rules, first.lists) == (second.rules, second.lists)


def _flatten_config(config: SharedConfig) -> dict[str, object]:
    sections = msgspec.to_builtins(config.settings) | {"kafka": config.kafka}
    del sections["name"], sections["threshold"], sections["rules"], sections["lists"]
    return {
        f"{section}.{key}": value
        for section, table in sections.items()
        for key, value in (table or {}).items()
    }
