"""Parses and formats durations such as "90s", "15m", "7d"."""

import re

from streamlogit.errors import InputError

UNIT_SECONDS = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
PART = re.compile(r"(\d+(?:\.\d+)?)\s*(ms|[wdhms])\s*")


def parse_duration(text: str) -> float:
    """Return the seconds in the duration `text`.

    >>> parse_duration("1h30m")
    5400.0
    """
    normalized = text.strip().lower()
    if normalized != "0" and (not normalized or PART.sub("", normalized)):
        raise InputError(f'"{text}" is not a duration: write it like "90s", "15m", "12h" or "7d"')
    return sum((float(count) * UNIT_SECONDS[unit] for count, unit in PART.findall(normalized)), 0.0)


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that fits, to one decimal.

    >>> format_duration(5400)
    '1.5h'
    """
    unit = next((unit for unit in "dhms" if seconds >= UNIT_SECONDS[unit]), "ms")
    return f"{round(seconds / UNIT_SECONDS[unit], 1):g}{unit}"
