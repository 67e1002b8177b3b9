"""Formats settings and event times for display."""

from datetime import UTC, datetime

import msgspec

from streamlogit.config import Settings


def describe_settings(settings: Settings) -> list[tuple[str, str]]:
    """Return the dotted key and the formatted value of each non-empty entry of `settings`."""
    entries = [
        (f"{name}.{key}", msgspec.json.format(msgspec.json.encode(value), indent=0).decode())
        for name, section in msgspec.to_builtins(settings).items()
        if isinstance(section, dict) and name != "lists"
        for key, value in section.items()
        if value not in (None, (), {})
    ]
    entries += [(f"rule {rule.name}", f"{rule.action} if {rule.when}") for rule in settings.rules]
    return entries


def format_time(seconds: float) -> str:
    """Format epoch `seconds` in UTC, or return a dash if it is NaN or out of range."""
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
    except ValueError, OverflowError, OSError:
        return "–"


def escape_control_characters(text: str) -> str:
    """Escape the unprintable characters of `text`, which could otherwise control a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
