"""The config file: its sections, and how it is read and checked."""

from streamlogit.config.detector import Config, Settings
from streamlogit.config.duration import format_duration, parse_duration
from streamlogit.config.loading import load_config, parse_config

__all__ = [
    "Config",
    "Settings",
    "format_duration",
    "load_config",
    "parse_config",
    "parse_duration",
]
