"""The demo's two scenarios: a config, simulated traffic and a formatted evaluation for each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.offline.simulation import simulator
from streamlogit.offline.simulation.traffic import (
    LABELLED_MAIL_COUNT,
    Burst,
    TrafficFaults,
    generate_mail_traffic,
    generate_payment_traffic,
)

BAR_WIDTH = 20
FAULTS = TrafficFaults()


class Scenario(ABC):
    """Holds the true label of each event, and evaluates the detector's decisions against it."""

    tables: ClassVar[dict[str, Any]]
    default_event_count: ClassVar[int]
    event_noun: ClassVar[str]
    positive_noun: ClassVar[str]
    period_heading: ClassVar[str]
    introduction: ClassVar[str]
    full_bar_loss: ClassVar[float]

    def __init__(self, event_count: int) -> None:
        self.event_count = event_count
        self.labels = np.zeros(event_count, np.bool_)
        self.flags = np.zeros(event_count, np.bool_)
        self.ready = np.zeros(event_count, np.bool_)
        self.scores = np.zeros(event_count)

    @abstractmethod
    def generate_bursts(self, settings: Settings) -> Iterator[Burst]: ...

    def is_example(self, row: int) -> bool:
        return bool(self.flags[row])

    def format_header(self) -> str:
        return _format_row(self.period_heading, "Log loss", "", "Caught", "False alarms")

    def format_period(self, rows: slice) -> str:
        loss = self._compute_log_loss(rows)
        bar = "█" * min(BAR_WIDTH, math.ceil(BAR_WIDTH * loss / self.full_bar_loss))
        rates = self._format_rates(rows) if self.ready[rows].any() else ("-", "-")
        return _format_row(self._format_period_name(rows), f"{loss:.4f}", bar, *rates)

    def format_summary(self) -> list[str]:
        last_quarter = slice(self.event_count * 3 // 4, self.event_count)
        totals_line = (
            f"Decided {self.event_count:,} {self.event_noun} and flagged {self.flags.sum():,}."
        )
        if not self.ready.any():
            return [totals_line, "That is too few to learn from: try more --events."]
        recall, false_positive_rate = self._format_rates(last_quarter)
        return [
            totals_line,
            f"In the last quarter: log loss {self._compute_log_loss(last_quarter):.4f},"
            f" {self.positive_noun} caught {recall}, false alarms {false_positive_rate}.",
        ]

    def _format_period_name(self, rows: slice) -> str:
        return f"{rows.stop:,}"

    def _compute_log_loss(self, rows: slice) -> float:
        likelihoods = np.where(self.labels[rows], self.scores[rows], 1 - self.scores[rows])
        return float(-np.log(np.maximum(likelihoods, 1e-15)).mean())

    def _format_rates(self, rows: slice) -> tuple[str, str]:
        labels, flags = self.labels[rows], self.flags[rows]
        return _format_rate(flags[labels]), _format_rate(flags[~labels], 2)


class FraudScenario(Scenario):
    DAYS = 84
    tables: ClassVar[dict[str, Any]] = {
        "name": "fraud",
        "events": simulator.EVENTS | {"action": "taken"},
        "features": simulator.FEATURES
        | {
            "entities": ["card", "terminal", "device"],
            "links": [["device", "card"]],
            "location": ["latitude", "longitude"],
        },
        "labels": {"wait": "21d", "unlabelled": "negative", "report_rate": FAULTS.report_rate},
    }
    default_event_count = 210_000
    event_noun = "payments"
    positive_noun = "fraud"
    period_heading = "Week"
    introduction = (
        "Twelve weeks of simulated payments, with stolen cards, card testing, account\n"
        "takeover and rings. A flag blocks a payment. Analysts label a few payments within\n"
        "hours, and most other fraud is charged back days or weeks later. Some events are\n"
        "redelivered, misdated or blocked by another system, and labels stop for four days.\n"
        "In week 7, most stolen cards switch to small online orders of gift cards."
    )
    full_bar_loss = 0.06

    def __init__(self, event_count: int) -> None:
        super().__init__(event_count)
        self._payments = simulator.simulate_payments(event_count, self.DAYS, attacks=True)
        self.labels = self._payments.fraud
        self._is_shifted = self._payments.kinds == simulator.GIFT_CARDS

    def generate_bursts(self, settings: Settings) -> Iterator[Burst]:
        # A burst spans under a day, so each payment is decided before its chargeback is due.
        burst_size = min(max(self.event_count // self.DAYS // 2, 1), 4000)
        return generate_payment_traffic(
            self._payments, burst_size, FAULTS, settings.events.action, self.flags
        )

    def is_example(self, row: int) -> bool:
        return super().is_example(row) and (row < self.event_count / 2 or self._is_shifted[row])

    def format_header(self) -> str:
        return f"{super().format_header()}  New pattern caught"

    def format_period(self, rows: slice) -> str:
        flags = self.flags[rows][self._is_shifted[rows]]
        return super().format_period(rows) + (
            f"{_format_rate(flags):>20}" if len(flags) >= 10 else ""
        )

    def format_summary(self) -> list[str]:
        amounts = self._payments.columns["amount"]
        blocked_amount, fraud_amount = (
            amounts[self.labels & self.flags].sum(),
            amounts[self.labels].sum(),
        )
        amount_line = f"Blocked ${blocked_amount:,.0f} of ${fraud_amount:,.0f} in attempted fraud."
        return super().format_summary() + [amount_line] * bool(blocked_amount)

    def _format_period_name(self, rows: slice) -> str:
        return str(round(rows.stop / self.event_count * self.DAYS / 7))


class SpamScenario(Scenario):
    tables: ClassVar[dict[str, Any]] = {
        "name": "spam",
        "kafka": {"format": "msgpack"},
        "events": {"time": "time"},
        "features": {"email": "raw"},
        "labels": {"wait": "2d", "unlabelled": "negative"},
        "threshold": {"value": 0.9},
    }
    default_event_count = 6000
    event_noun = "messages"
    positive_noun = "spam"
    period_heading = "Messages"
    introduction = (
        "Simulated raw mail, in several scripts, with spam campaigns that come and go."
        f"\nThe first {LABELLED_MAIL_COUNT} messages are labelled. After that, users report"
        f" {FAULTS.spam_report_rate:.0%} of the spam\nthat gets through, and some flagged ham."
    )
    full_bar_loss = 0.4

    def generate_bursts(self, settings: Settings) -> Iterator[Burst]:
        burst_size = min(max(self.event_count // 120, 1), 250)
        return generate_mail_traffic(
            self.event_count, burst_size, settings, FAULTS, self.flags, self.labels
        )


def _format_row(period: str, loss: str, bar: str, recall: str, false_positive_rate: str) -> str:
    return f"{period:>8}  {loss:>8} {bar:<{BAR_WIDTH}}  {recall:>6}  {false_positive_rate:>12}"


def _format_rate(flags: NDArray[np.bool_], decimal_count: int = 0) -> str:
    return f"{flags.mean():.{decimal_count}%}" if len(flags) else "-"
