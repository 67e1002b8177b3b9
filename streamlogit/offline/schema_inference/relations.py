"""Proposes links between entities, and a location."""

import numpy as np

from streamlogit.offline.schema_inference.sample import SampledColumn

# Each is in order of preference.
ACCOUNT_WORDS = ("card pan cc", "account acct iban wallet", "customer cust client user", "email")
ACCESS_WORDS = ("device fingerprint", "ip", "phone")
LATITUDE_WORDS, LONGITUDE_WORDS = "lat latitude", "lon long lng longitude"
MAX_LINK_COUNT = 4


def propose_links(entities: list[SampledColumn]) -> list[tuple[str, str]]:
    """Link the main account among `entities` to its devices, addresses and other accounts.

    A pair whose values correspond one to one carries no information, and is omitted.
    """
    if not (accounts := _select_by_name(entities, ACCOUNT_WORDS)):
        return []
    account, *other_accounts = accounts
    access_points = [c for c in _select_by_name(entities, ACCESS_WORDS) if c not in accounts]
    return [
        (column.name, account.name)
        for column in (*access_points, *other_accounts)
        if _varies_within(column, account) or _varies_within(account, column)
    ][:MAX_LINK_COUNT]


def propose_location(
    numbers: list[SampledColumn], entities: list[SampledColumn]
) -> tuple[str, str] | None:
    """Return a latitude and longitude among `numbers` that change between an entity's events."""
    account = next(iter(_select_by_name(entities, ACCOUNT_WORDS) or entities), None)
    for latitude in numbers:
        if not (account and _is_coordinate(latitude, LATITUDE_WORDS, 90)):
            continue
        qualifier = set(latitude.words) - set(LATITUDE_WORDS.split())
        for longitude in numbers:
            is_pair = set(longitude.words) - set(LONGITUDE_WORDS.split()) == qualifier
            if (
                is_pair
                and _is_coordinate(longitude, LONGITUDE_WORDS, 180)
                and _varies_within(latitude, account)
            ):
                return latitude.name, longitude.name
    return None


def _select_by_name(columns: list[SampledColumn], groups: tuple[str, ...]) -> list[SampledColumn]:
    matches = (column for words in groups for column in columns if column.has_name_word(words))
    return list(dict.fromkeys(matches))


def _is_coordinate(column: SampledColumn, words: str, max_degrees: int) -> bool:
    if not column.has_name_word(words) or column.numbers is None or column.is_integral:
        return False
    return bool(np.nanmax(np.abs(column.numbers)) <= max_degrees)


def _varies_within(column: SampledColumn, key: SampledColumn) -> bool:
    """Return whether some value of `key` occurs with several values of `column`."""
    rows = column.is_present & key.is_present
    pairs = key.codes[rows] * (len(column.distinct_values) + 1) + column.codes[rows]
    return len(np.unique(pairs)) > len(np.unique(key.codes[rows]))
