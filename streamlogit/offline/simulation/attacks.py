"""Device and location columns for simulated payments, and the attacks that they reveal.

- Card testing: one device makes small online payments with many cards, seconds apart.
- Account takeover: an unknown, distant device uses a card minutes after its owner did.
- Ring: a few devices share a set of cards for days, with normal amounts.

Legitimate traffic overlaps with each: households share devices, and owners replace them and travel.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

CARD_TESTING, ACCOUNT_TAKEOVER, RING = 4, 5, 6
ATTACK_COLUMNS = frozenset(("device", "latitude", "longitude"))
ATTACK_FRACTION = 0.0015  # of all payments, for each kind
KILOMETRES_PER_DEGREE = 111.2
COUNTRY_CENTRES = {
    "US": (39, -98),
    "GB": (53, -2),
    "DE": (51, 10),
    "FR": (47, 2),
    "ES": (40, -4),
    "NL": (52, 5),
    "BR": (-15, -48),
    "JP": (36, 138),
}


class AttackGenerator:
    """Converts legitimate rows of `columns` and `kinds` to attacks, in place.

    `columns` must be in time order, and are not afterwards. `day_seconds` is the length of a
    simulated day, and `is_stolen` marks the rows where the card is not used by its owner.
    """

    def __init__(
        self,
        columns: dict[str, NDArray[Any]],
        kinds: NDArray[np.int8],
        is_stolen: NDArray[np.bool_],
        day_seconds: float,
        rng: np.random.Generator,
    ) -> None:
        self._columns, self._kinds, self._day_seconds, self._rng = columns, kinds, day_seconds, rng
        self._original = {name: column.copy() for name, column in columns.items()}
        cards, first_rows, self._card_indexes = np.unique(
            columns["card"], return_index=True, return_inverse=True
        )
        row_count, card_count = len(kinds), len(cards)
        centres = [COUNTRY_CENTRES[country] for country in columns["country"][first_rows]]
        self._homes = np.reshape(centres, (-1, 2)) + rng.normal(0, 1.5, (card_count, 2))

        households = rng.integers(max(1, 3 * card_count), size=card_count)
        device = 2 * households[self._card_indexes] + (rng.random(row_count) < 0.2)
        self._next_device = 6 * card_count + 2
        new_device_rows = np.flatnonzero(is_stolen | (rng.random(row_count) < 0.02))
        device[new_device_rows] = self._create_devices(len(new_device_rows))
        columns["device"] = device
        self._bearings = rng.uniform(0, 2 * np.pi, row_count)

    def add_attacks(self) -> None:
        """Add the three kinds of attack, then the `latitude` and `longitude` columns."""
        columns, rng = self._columns, self._rng
        for rows, anchor_row in self._iterate_incidents(CARD_TESTING, mean_size=25):
            self._schedule_online(rows, anchor_row, mean_interval_days=15 / 86400)
            columns["device"][rows] = self._create_devices(1)
            columns["amount"][rows] = rng.uniform(1, 9, len(rows)).round(2)
        for rows, anchor_row in self._iterate_incidents(ACCOUNT_TAKEOVER, mean_size=3):
            self._schedule_online(rows, anchor_row, mean_interval_days=0.007)
            self._assign_cards(rows, np.full(len(rows), anchor_row))
            columns["device"][rows] = self._create_devices(1)
            columns["distance"][rows] = round(rng.lognormal(7.3, 0.6), 1)
            self._bearings[rows] = self._bearings[rows[0]]
            columns["amount"][rows] = (2 * columns["amount"][rows]).round(2)
        for rows, anchor_row in self._iterate_incidents(RING, mean_size=50):
            self._schedule_online(rows, anchor_row, mean_interval_days=0.2)
            member_rows = rng.integers(len(self._kinds), size=12)
            self._assign_cards(rows, rng.choice(member_rows, len(rows)))
            columns["device"][rows] = rng.choice(self._create_devices(3), len(rows))
        self._add_locations()

    def _iterate_incidents(
        self, kind: int, mean_size: int
    ) -> Iterator[tuple[NDArray[np.intp], int]]:
        """Yield the rows of each incident of `kind`, and the row whose time it starts at."""
        row_count = len(self._kinds)
        legitimate_rows = np.flatnonzero(self._kinds == 0)
        rows = self._rng.choice(legitimate_rows, int(ATTACK_FRACTION * row_count), replace=False)
        self._kinds[rows] = kind
        incidents = np.array_split(rows, -(-len(rows) // mean_size)) if len(rows) else []
        for index, incident_rows in enumerate(incidents):
            yield incident_rows, int((index + self._rng.random()) * row_count / len(incidents))

    def _schedule_online(
        self, rows: NDArray[np.intp], anchor_row: int, mean_interval_days: float
    ) -> None:
        """Make `rows` a Poisson sequence of online payments that follows `anchor_row`."""
        times, hours = self._original["time"], self._original["hour"]
        days = self._rng.exponential(mean_interval_days, len(rows)).cumsum()
        new_times = times[anchor_row] + days * self._day_seconds
        wrapped_times = np.where(new_times > times[-1], times[rows], new_times)
        self._columns["time"][rows] = wrapped_times.round(3)
        self._columns["hour"][rows] = hours[np.searchsorted(times, wrapped_times)]
        self._columns["channel"][rows] = "online"

    def _assign_cards(self, rows: NDArray[np.intp], source_rows: NDArray[np.intp]) -> None:
        self._card_indexes[rows] = self._card_indexes[source_rows]
        for name in ("card", "account_age", "country"):
            self._columns[name][rows] = self._original[name][source_rows]

    def _create_devices(self, count: int) -> NDArray[np.int64]:
        self._next_device += count
        return np.arange(self._next_device - count, self._next_device)

    def _add_locations(self) -> None:
        """Locate each payment at its `distance` from the card's home (equirectangular)."""
        latitude, longitude = self._homes[self._card_indexes].T
        degrees = self._columns["distance"] / KILOMETRES_PER_DEGREE
        longitude = longitude + degrees * np.sin(self._bearings) / np.cos(np.radians(latitude))
        latitude = latitude + degrees * np.cos(self._bearings)
        self._columns["latitude"] = latitude.clip(-85, 85).round(3)
        self._columns["longitude"] = ((longitude + 180) % 360 - 180).round(3)
