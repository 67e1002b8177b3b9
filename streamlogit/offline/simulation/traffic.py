"""The records that `send` and the demo produce to Kafka: a file's rows or simulated traffic."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from streamlogit.config import Settings
from streamlogit.errors import InputError
from streamlogit.offline.simulation.mail_simulator import START_TIME, simulate_mail
from streamlogit.offline.simulation.simulator import Payments
lazy from streamlogit.serde.tables import parse_event_table

DAY_SECONDS = 86400
MEDIAN_CHARGEBACK_SECONDS = 3 * DAY_SECONDS
MEDIAN_REVIEW_SECONDS = 3 * 3600
MAIL_INTERVAL_SECONDS = 300
LABELLED_MAIL_COUNT = 500  # the initial messages, which stand in for a warm start
HAM_CORRECTION_RATE = 0.5  # the fraction of flagged ham that users move out of Junk

Message = dict[str, Any]


class Burst(NamedTuple):
    """Records that are sent together. Labels go first, so that no event expires before its own."""

    labels: Sequence[Message]
    events: Sequence[Message]


class TrafficFaults(NamedTuple):
    """How simulated traffic deviates from a clean stream. Rates are fractions from 0 to 1."""

    report_rate: float = 0.85  # of fraud that is not blocked
    has_long_tailed_delay: bool = True  # log-normal, in place of `Payments.chargeback_times`
    fraud_review_rate: float = 0.15  # analysts label these within hours, blocked or not
    legitimate_review_rate: float = 0.001
    redelivery_rate: float = 0.005
    wrong_time_rate: float = 0.0001
    label_outage: tuple[float, float] = (0.30, 0.35)  # start and end, as fractions of the events
    external_block_rate: float = 0.1  # of fraud; 1% of this rate applies to legitimate payments
    spam_report_rate: float | None = 0.3  # of spam that is not flagged; None labels every message


NO_FAULTS = TrafficFaults(1, False, 0, 0, 0, 0, (0, 0), 0, None)


def generate_payment_traffic(
    payments: Payments,
    burst_size: int,
    faults: TrafficFaults = NO_FAULTS,
    action_field: str | None = None,
    blocked: NDArray[np.bool_] | None = None,
    seed: int = 0,
) -> Iterator[Burst]:
    """Yield `payments` in bursts of `burst_size`, with each label in the burst in which it is due.

    A payment gets no chargeback if another system blocked it, which is simulated only with an
    `action_field`, or if it is set in `blocked`, which the caller may update between bursts.
    """
    rng = np.random.default_rng([seed, 1])
    ids, times, fraud = payments.columns["id"], payments.columns["time"], payments.fraud
    row_count = len(ids)

    def sample_rows(rate: float | NDArray[np.float64]) -> NDArray[np.bool_]:
        return rng.random(row_count) < rate

    block_rate = faults.external_block_rate if action_field else 0
    is_externally_blocked = sample_rows(np.where(fraud, block_rate, block_rate / 100))
    is_reviewed = sample_rows(
        np.where(fraud, faults.fraud_review_rate, faults.legitimate_review_rate)
    )
    is_reported = fraud & ~is_externally_blocked & sample_rows(faults.report_rate)
    is_redelivered = sample_rows(faults.redelivery_rate)
    has_wrong_time = sample_rows(faults.wrong_time_rate)

    label_rows = np.flatnonzero(is_reviewed | is_reported)
    delays = MEDIAN_CHARGEBACK_SECONDS * rng.lognormal(0, 0.8, len(label_rows))
    if not faults.has_long_tailed_delay:
        delays = (payments.chargeback_times - times)[label_rows]
    review_delays = MEDIAN_REVIEW_SECONDS * rng.lognormal(0, 0.5, len(label_rows))
    label_times = (
        times[label_rows] + np.where(is_reviewed[label_rows], review_delays, delays)
    ).round(3)
    due_rows = np.searchsorted(times, label_times)
    outage_start, outage_end = (int(fraction * row_count) for fraction in faults.label_outage)
    due_rows[(outage_start <= due_rows) & (due_rows < outage_end)] = outage_end
    order = np.lexsort((label_times, due_rows))
    label_rows, label_times, due_rows = label_rows[order], label_times[order], due_rows[order]

    redelivered: list[Message] = []
    for start in range(0, row_count, burst_size):
        rows = slice(start, min(start + burst_size, row_count))
        due = slice(*np.searchsorted(due_rows, (rows.start, rows.stop)))
        labels = [
            {"id": int(ids[row]), "label": int(fraud[row]), "time": float(label_time)}
            for row, label_time in zip(label_rows[due], label_times[due], strict=True)
            if is_reviewed[row] or blocked is None or not blocked[row]
        ]
        events = payments.records(rows)
        for index in np.flatnonzero(has_wrong_time[rows]):
            events[index]["time"] += int(rng.choice((-365, 90, 3650))) * DAY_SECONDS
        if action_field:
            for event, is_blocked in zip(events, is_externally_blocked[rows], strict=True):
                event[action_field] = "block" if is_blocked else None
        yield Burst(labels, redelivered + events)
        redelivered = list(itertools.compress(events, is_redelivered[rows]))


def generate_labelled_payment_traffic(payments: Payments, burst_size: int) -> Iterator[Burst]:
    """Yield `payments` in bursts of `burst_size`, each event with its own label."""
    for start in range(0, len(payments.kinds), burst_size):
        yield Burst((), payments.records(slice(start, start + burst_size), labelled=True))


def generate_mail_traffic(
    count: int,
    burst_size: int,
    settings: Settings,
    faults: TrafficFaults = NO_FAULTS,
    flags: NDArray[np.bool_] | None = None,
    is_spam: NDArray[np.bool_] | None = None,
    seed: int = 0,
) -> Iterator[Burst]:
    """Yield `count` messages, with ids from 1, in bursts of `burst_size`.

    Without `faults.spam_report_rate`, each event has its own label. With it, only the first
    LABELLED_MAIL_COUNT do, and users report some of the errors in `flags` in the next burst. The
    caller may update `flags` between bursts. The true labels are written to `is_spam`.
    """
    rng = np.random.default_rng([seed, 1])
    fields, report_rate = settings.events, faults.spam_report_rate
    labels: list[Message] = []
    for messages in itertools.batched(
        enumerate(simulate_mail(count, seed)), burst_size, strict=False
    ):
        events, unlabelled = [], []
        for row, (raw, spam) in messages:
            event: Message = {fields.id: row + 1, str(settings.features.email): raw}
            if fields.time:
                event[fields.time] = START_TIME + MAIL_INTERVAL_SECONDS * row
            if report_rate is None or row < LABELLED_MAIL_COUNT:
                event[fields.label] = "spam" if spam else "ham"
            elif rng.random() < (report_rate if spam else HAM_CORRECTION_RATE):
                unlabelled.append((row, spam))
            if is_spam is not None:
                is_spam[row] = spam
            events.append(event)
        yield Burst(labels, events)
        labels = [
            {"id": row + 1, "label": "spam" if spam else "ham"}
            for row, spam in unlabelled
            if spam != (flags is not None and flags[row])
        ]


def build_table_burst(batch: pa.RecordBatch, settings: Settings, label_delay: float) -> Burst:
    """Convert the rows of `batch` to a burst.

    If `label_delay` is not zero, labels become separate records, timed that many seconds later.
    """
    events = convert_table_to_messages(batch)
    if label_delay and settings.features.derived.keys() & {
        settings.events.id,
        settings.events.label,
    }:
        raise InputError("--label-delay cannot send labels if events.id or events.label is derived")
    if not label_delay or settings.events.label not in batch.schema.names:
        return Burst((), events)
    decoded = parse_event_table(batch, settings)
    labels = []
    for row, time in zip(decoded.indexes.tolist(), decoded.events.times.tolist(), strict=True):
        if (label := events[row].pop(settings.events.label)) is not None:
            label_time = None if np.isnan(time) else time + label_delay
            event_id = events[row][settings.events.id]
            labels.append({"id": event_id, "label": label, "time": label_time})
    return Burst(labels, events)


def convert_table_to_messages(batch: pa.RecordBatch) -> list[Message]:
    """Convert the rows of `batch` to dictionaries, with timestamps as epoch seconds."""

    def convert_column(column: pa.Array) -> Any:
        if pa.types.is_timestamp(column.type):
            ticks_per_second = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[column.type.unit]
            ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
            column = pc.divide(ticks, ticks_per_second)
        return column.to_pylist()

    names = batch.schema.names
    rows = zip(*map(convert_column, batch.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]
