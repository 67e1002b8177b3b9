"""The inputs of `send`: files of events or labels, and simulated traffic.

A file is read to its end first, so that an invalid row is found before anything is sent.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from streamlogit.client.sender import Sender
from streamlogit.config import Config
from streamlogit.config.files import FilesConfig
from streamlogit.errors import InputError
from streamlogit.offline.files.label_file import read_label_rows
from streamlogit.offline.files.reader import FileReader
from streamlogit.offline.simulation import simulator
from streamlogit.offline.simulation.attacks import ATTACK_COLUMNS
from streamlogit.offline.simulation.traffic import (
    NO_FAULTS,
    Burst,
    TrafficFaults,
    build_table_burst,
    convert_table_to_messages,
    generate_labelled_payment_traffic,
    generate_mail_traffic,
    generate_payment_traffic,
)

MAX_BURST_SIZE = 5000
MAX_MAIL_BURST_SIZE = 500
BURSTS_PER_SECOND = 20  # when the rate is limited
SIMULATED_PAYMENTS_PER_DAY = 3000


class Traffic(NamedTuple):
    bursts: Iterator[Burst]
    event_count: int
    warnings: Sequence[str] = ()


def compute_burst_size(rate: float | None) -> int:
    """Return the number of events per burst for `rate` events a second; None is unlimited."""
    return int(min(MAX_BURST_SIZE, max(1, rate / BURSTS_PER_SECOND))) if rate else MAX_BURST_SIZE


def read_event_traffic(
    reader: FileReader, config: Config, burst_size: int, label_delay: float
) -> Traffic:
    """Return the rows of `reader`. A `label_delay` in seconds moves labels to their own topic."""
    event_count = sum(map(len, reader))
    bursts = (
        build_table_burst(batch.slice(start, burst_size), config.settings, label_delay)
        for batch in reader
        for start in range(0, len(batch), burst_size)
    )
    return Traffic(bursts, event_count, reader.source.get_notes())


def read_label_traffic(path: Path, config: Config, files: FilesConfig) -> Traffic:
    source, rows = read_label_rows(path, config.settings, files)
    batches = [batch for batch, _ in rows]
    bursts = (Burst(convert_table_to_messages(batch), ()) for batch in batches)
    return Traffic(bursts, 0, source.get_notes())


def simulate_traffic(
    config: Config, event_count: int, burst_size: int, seed: int, has_faults: bool
) -> Traffic:
    """Return `event_count` simulated mails if `config` has `features.email`, or else payments.

    With `has_faults` and a labels topic, feedback is as `TrafficFaults` describes by default.
    """
    faults = TrafficFaults() if has_faults and config.kafka.labels else NO_FAULTS
    if config.features.email:
        burst_size = min(burst_size, MAX_MAIL_BURST_SIZE)
        bursts = generate_mail_traffic(event_count, burst_size, config.settings, faults, seed=seed)
        return Traffic(bursts, event_count)
    day_count = max(30, event_count / SIMULATED_PAYMENTS_PER_DAY)
    attacks = not ATTACK_COLUMNS.isdisjoint(config.features.fields)
    payments = simulator.simulate_payments(
        event_count, day_count, seed, end=time.time(), attacks=attacks
    )
    if missing := {config.events.id, *config.features.fields} - set(payments.columns):
        raise InputError(
            f'simulated payments have no "{min(missing)}", only {", ".join(payments.columns)}'
        )
    if config.kafka.labels:
        bursts = generate_payment_traffic(
            payments, burst_size, faults, config.events.action, seed=seed
        )
        return Traffic(bursts, event_count)
    return Traffic(generate_labelled_payment_traffic(payments, burst_size), event_count)


async def send_traffic(
    config: Config,
    inputs: list[Traffic],
    rate: float | None,
    report_progress: Callable[[int, float], None],
) -> Sender:
    """Send `inputs` in order at `rate` events a second, and return the sender for its counts.

    `report_progress` receives each burst's event count and the fraction sent so far.
    """
    total_count = sum(traffic.event_count for traffic in inputs)
    async with Sender(config) as sender:
        start_time = time.monotonic()
        for burst in (burst for traffic in inputs for burst in traffic.bursts):
            if rate:
                await asyncio.sleep(start_time + sender.event_count / rate - time.monotonic())
            await sender.send_burst(burst)
            report_progress(len(burst.events), sender.event_count / max(total_count, 1))
    return sender
