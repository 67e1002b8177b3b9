"""Matches column names regardless of case, spaces and underscores."""

from collections.abc import Sequence

from streamlogit.errors import InputError


def normalize_column_name(name: str) -> str:
    """Return `name` in a form that is equal for `Order Id` and `order_id`."""
    return " ".join(name.casefold().replace("_", " ").split())


def find_column(name: str, columns: Sequence[str], source: object) -> str | None:
    """Return the member of `columns` that equals `name`, exactly or else after normalization.

    Raises `InputError`, which names `source`, if several match.
    """
    normalized_name = normalize_column_name(name)
    matches = [column for column in columns if column == name] or [
        column for column in columns if normalize_column_name(column) == normalized_name
    ]
    if len(matches) > 1:
        raise InputError(f'{source}: {len(matches)} columns are called "{name}"')
    return matches[0] if matches else None
