"""Seeded card payments with fraud, for the demo, tests and benchmarks.

Each card has a home country, a median amount and preferred terminals, and pays about once a day.
About 1% of payments are fraud, and each kind overlaps with legitimate behaviour:

- a stolen card makes a burst of larger payments, often online or far from its home;
- a compromised terminal has fraud with normal features for some days, so only labels reveal it;
- at the midpoint, most stolen cards shift to small online orders of gift cards and games at night.

A span under 30 days is simulated as 30 days, with all durations scaled down equally.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.offline.simulation.attacks import AttackGenerator

Columns = dict[str, NDArray[Any]]

# The config tables that describe the payments.
EVENTS = {"time": "time", "amount": "amount"}
FEATURES = {
    "numbers": ["amount", "distance", "hour", "account_age", "attempts"],
    "categories": ["country", "category", "channel"],
    "entities": ["card", "terminal"],
}

NEW_YEAR_2025 = 1_735_689_600.0
FRAUD_RATE = 0.01
CHARGEBACK_DAYS = (1.0, 5.0)
COMPROMISE_DAYS = 12.0
STOLEN_CARD, COMPROMISED_TERMINAL, GIFT_CARDS = 1, 2, 3

COUNTRIES = {"US": 30, "GB": 18, "DE": 15, "FR": 12, "ES": 8, "NL": 7, "BR": 5, "JP": 5}
CATEGORIES = {
    "groceries": 30,
    "restaurants": 20,
    "fuel": 12,
    "clothing": 12,
    "pharmacy": 8,
    "travel": 6,
    "electronics": 6,
    "games": 4,
    "gift cards": 2,
}
CHANNELS = {"contactless": 45, "chip": 30, "online": 25}


class Payments(NamedTuple):
    """Payments in time order."""

    columns: Columns  # id, time (epoch seconds) and the ten FEATURES
    kinds: NDArray[np.int8]  # 0 if legitimate, else the kind of fraud
    chargeback_times: NDArray[np.float64]  # NaN if legitimate

    @property
    def fraud(self) -> NDArray[np.bool_]:
        return self.kinds > 0

    def chargebacks(self, blocked: NDArray[np.bool_] | None = None) -> NDArray[np.intp]:
        """Return the rows that get a chargeback, in arrival order, excluding `blocked` ones."""
        rows = np.flatnonzero(self.fraud if blocked is None else self.fraud & ~blocked)
        return rows[np.argsort(self.chargeback_times[rows], kind="stable")]

    def records(self, rows: slice = slice(None), labelled: bool = False) -> list[dict[str, Any]]:
        """Return `rows` as event dictionaries, with a `label` field if `labelled`."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        if labelled:
            columns["label"] = np.sign(self.kinds[rows])
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in values]


def simulate_payments(
    count: int,
    days: float = 60,
    seed: int = 0,
    end: float = NEW_YEAR_2025,
    shift: bool = True,
    attacks: bool = False,
) -> Payments:
    """Generate `count` payments in the `days` before the epoch time `end`.

    If `shift` is false, the fraud pattern does not change at the midpoint. `attacks` adds the
    `device`, `latitude` and `longitude` columns and the kinds of fraud in `attacks.py`.
    """
    generator = _PaymentGenerator(count, max(days, 30), np.random.default_rng(seed))
    generator.compromise_terminals(0.2 * FRAUD_RATE)
    generator.steal_cards(0.8 * FRAUD_RATE, shift_fraction=0.7 if shift else 0)
    day_seconds = 86400 * days / generator.days
    payments = generator.build_payments(end, day_seconds)
    return _add_attacks(payments, day_seconds, generator.rng) if attacks else payments


def _add_attacks(payments: Payments, day_seconds: float, rng: np.random.Generator) -> Payments:
    columns, kinds, _ = payments
    is_stolen = np.isin(kinds, (STOLEN_CARD, GIFT_CARDS))
    AttackGenerator(columns, kinds, is_stolen, day_seconds, rng).add_attacks()
    order = np.argsort(columns["time"], kind="stable")
    columns = {name: column[order] for name, column in columns.items()} | {"id": columns["id"]}
    return _add_chargebacks(columns, kinds[order], day_seconds, rng)


def _add_chargebacks(
    columns: Columns, kinds: NDArray[np.int8], day_seconds: float, rng: np.random.Generator
) -> Payments:
    delay = rng.uniform(*CHARGEBACK_DAYS, len(kinds)) * day_seconds
    return Payments(columns, kinds, np.where(kinds > 0, (columns["time"] + delay).round(3), np.nan))


class _PaymentGenerator:
    """Generates legitimate payments, then converts some to fraud. Times are in days."""

    def __init__(self, count: int, days: float, rng: np.random.Generator) -> None:
        self.days, self.rng = days, rng
        card_count = max(20, round(count / days))
        self.terminal_count = terminal_count = max(10, card_count // 3)
        self.median_amount = rng.lognormal(3.4, 0.6, card_count)
        self.home_country = self._sample_categories(COUNTRIES, card_count)
        self.account_age = rng.exponential(900, card_count)
        terminal_category = self._sample_categories(CATEGORIES, terminal_count)

        self.kinds = np.zeros(count, np.int8)
        self.time = self._apply_daily_cycle(rng.uniform(0, days, count))
        activity = rng.lognormal(0, 0.6, card_count)
        self.card = card = rng.choice(card_count, count, p=activity / activity.sum())
        preferred_terminal = card * terminal_count // card_count + rng.geometric(0.25, count)
        self.terminal = preferred_terminal % terminal_count
        self.category = terminal_category[self.terminal]
        resampled_rows = self._sample_rows(np.arange(count), 0.5)
        self.category[resampled_rows] = self._sample_categories(CATEGORIES, len(resampled_rows))
        self.channel = self._sample_categories(CHANNELS, count)
        self.amount = self.median_amount[card] * rng.lognormal(0, 0.5, count)
        self.amount[self._sample_rows(np.arange(count), 0.01)] *= 4
        self.attempts = rng.geometric(0.93, count)
        self.country = self.home_country[card]
        self.distance = rng.lognormal(1.7, 1.0, count)
        self._move_abroad(self._sample_rows(np.arange(count), 0.03))

    def compromise_terminals(self, fraction: float) -> None:
        """Convert `fraction` of the payments to fraud at compromised terminals.

        The terminals' periods are staggered, so that the fraud rate is constant.
        """
        concurrent_count = max(1, round(fraction * self.terminal_count / 0.8))
        rows = self.rng.choice(len(self.time), round(fraction * len(self.time)), replace=False)
        slot = self.rng.integers(concurrent_count, size=len(rows))
        period = (self.time[rows] / COMPROMISE_DAYS + slot / concurrent_count).astype(np.int64)
        period_count = int(self.days / COMPROMISE_DAYS) + 2
        self.terminal[rows] = self.rng.integers(
            self.terminal_count, size=(concurrent_count, period_count)
        )[slot, period]
        self.amount[rows] *= self.rng.lognormal(0.5, 0.3, len(rows))
        self.kinds[rows] = COMPROMISED_TERMINAL

    def steal_cards(
        self, fraction: float, shift_fraction: float, payments_per_theft: int = 4
    ) -> None:
        """Convert `fraction` of the payments to bursts on stolen cards.

        After the midpoint, `shift_fraction` of the bursts buy gift cards.
        """
        legitimate_rows = np.flatnonzero(self.kinds == 0)
        rows = self.rng.choice(legitimate_rows, round(fraction * len(self.time)), replace=False)
        theft_count = len(rows) // payments_per_theft + 1
        theft_indexes = self.rng.integers(theft_count, size=len(rows))
        start_times = (
            (np.arange(theft_count) + self.rng.random(theft_count)) * self.days / theft_count
        )
        self.time[rows] = (
            start_times[theft_indexes] + self.rng.exponential(0.1, len(rows))
        ) % self.days
        self.card[rows] = self.rng.integers(len(self.home_country), size=theft_count)[theft_indexes]
        self.country[rows] = self.home_country[self.card[rows]]
        self.terminal[rows] = self.rng.integers(self.terminal_count, size=len(rows))
        is_shifted = (
            (start_times > self.days / 2) & (self.rng.random(theft_count) < shift_fraction)
        )[theft_indexes]
        self._apply_large_purchases(rows[~is_shifted])
        self._apply_gift_card_purchases(rows[is_shifted])

    def build_payments(self, end: float, day_seconds: float) -> Payments:
        order = np.argsort(self.time, kind="stable")
        day, card, kinds = self.time[order], self.card[order], self.kinds[order]
        time = (end - (self.days - day) * day_seconds).round(3)
        columns = {
            "id": np.arange(1, len(order) + 1),
            "time": time,
            "card": card + 4_000_000,
            "terminal": self.terminal[order] + 100_000,
            "amount": self.amount[order].round(2),
            "distance": self.distance[order].round(1),
            "hour": (day % 1 * 24).astype(np.int64),
            "account_age": (self.account_age[card] + day).astype(np.int64),
            "attempts": self.attempts[order],
            "country": np.array(list(COUNTRIES), object)[self.country[order]],
            "category": np.array(list(CATEGORIES), object)[self.category[order]],
            "channel": np.array(list(CHANNELS), object)[self.channel[order]],
        }
        return _add_chargebacks(columns, kinds, day_seconds, self.rng)

    def _apply_large_purchases(self, rows: NDArray[np.intp]) -> None:
        self.kinds[rows] = STOLEN_CARD
        median_amounts = self.median_amount[self.card[rows]]
        self.amount[rows] = median_amounts * self.rng.lognormal(1.6, 0.6, len(rows))
        self.attempts[rows] = self.rng.geometric(0.55, len(rows))
        self.channel[self._sample_rows(rows, 0.5)] = list(CHANNELS).index("online")
        self.category[self._sample_rows(rows, 0.55)] = list(CATEGORIES).index("electronics")
        self._move_abroad(self._sample_rows(rows, 0.65))

    def _apply_gift_card_purchases(self, rows: NDArray[np.intp]) -> None:
        self.kinds[rows] = GIFT_CARDS
        self.amount[rows] = self.rng.lognormal(2.2, 0.35, len(rows))
        self.channel[rows] = list(CHANNELS).index("online")
        self.category[rows] = list(CATEGORIES).index("gift cards")
        self.category[self._sample_rows(rows, 0.25)] = list(CATEGORIES).index("games")
        night_rows = self._sample_rows(rows, 0.8)
        self.time[night_rows] = np.floor(self.time[night_rows]) + self.time[night_rows] % 1 / 4

    def _move_abroad(self, rows: NDArray[np.intp]) -> None:
        self.country[rows] = self.rng.integers(len(COUNTRIES), size=len(rows))
        self.distance[rows] = self.rng.lognormal(6.8, 0.8, len(rows))

    def _apply_daily_cycle(self, time: NDArray[np.float64]) -> NDArray[np.float64]:
        angle = 2 * np.pi * time
        warped_time = time + 0.5 * np.sin(angle) / (2 * np.pi)
        return np.asarray(warped_time % self.days)

    def _sample_categories(self, weights: dict[str, int], count: int) -> NDArray[np.int8]:
        probabilities = np.array(list(weights.values())) / sum(weights.values())
        return self.rng.choice(len(probabilities), count, p=probabilities).astype(np.int8)

    def _sample_rows(self, rows: NDArray[np.intp], fraction: float) -> NDArray[np.intp]:
        return rows[self.rng.random(len(rows)) < fraction]
