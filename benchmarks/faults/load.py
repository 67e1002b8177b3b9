"""Generates payments at a constant rate, with late chargebacks and a few malformed records."""

import heapq
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from streamlogit.offline.simulation import simulator

DAY = 86400.0
WAIT_DAYS = 30
SECTIONS = {
    "events": simulator.EVENTS,
    "features": simulator.FEATURES,
    "labels": {"wait": f"{WAIT_DAYS}d", "unlabelled": "negative", "flags_block": False},
}
EVENTS_PER_ROUND = 300_000
EVENTS_PER_MALFORMED_RECORD = 5000


class BackgroundJob:
    """Calls `run_loop` in a thread until the `with` block exits or `finish` is called."""

    def __enter__(self):
        self._stop_requested = threading.Event()
        self._future = ThreadPoolExecutor().submit(self.run_loop)
        return self

    def __exit__(self, *_):
        self._stop_requested.set()

    def raise_if_failed(self):
        if self._future.done():
            self._future.result()

    def finish(self):
        self._stop_requested.set()
        self._future.result()


class LoadGenerator(BackgroundJob):
    """Produces events with ids from 0, and counts them independently of the workers."""

    def __init__(self, detector, rate, events_per_day=None, card_count=None, interval_seconds=0.01):
        """Configure a load of `rate` events per second, sent every `interval_seconds`.

        `events_per_day` sets the speed of event time. By default a day takes three seconds.
        """
        self.rate = rate
        self.last_event = None
        self.event_count = self.chargeback_count = self.malformed_count = 0
        self.has_malformed_records = True
        self._detector, self._card_count, self._interval_seconds = (
            detector,
            card_count,
            interval_seconds,
        )
        self._round_days = EVENTS_PER_ROUND / (events_per_day or 3 * rate)
        self._pending_chargebacks, self._now, self._failures = [], 0.0, []
        self._producer = detector.create_producer(
            **{"delivery.report.only.error": True, "linger.ms": 10},
            on_delivery=lambda error, _: self._failures.append(error),
        )

    def run_loop(self):
        rounds = map(self._generate_round, itertools.count())
        payments = itertools.chain.from_iterable(rounds)
        last_send_time = time.monotonic()
        while not self._stop_requested.wait(self._interval_seconds):
            # After a pause, the rate stays the same: missed events are not sent in a burst.
            seconds, last_send_time = min(time.monotonic() - last_send_time, 1), time.monotonic()
            for event, chargeback_time in itertools.islice(payments, round(seconds * self.rate)):
                self._send_payment(event, chargeback_time)
            self._send_due_chargebacks(self._now)
            self._producer.poll(0)
        self._flush()

    def _generate_round(self, round_index):
        end = simulator.NEW_YEAR_2025 + round_index * self._round_days * DAY
        payments = simulator.simulate_payments(EVENTS_PER_ROUND, self._round_days, round_index, end)
        ids = payments.columns["id"] = np.arange(EVENTS_PER_ROUND) + round_index * EVENTS_PER_ROUND
        if self._card_count:
            payments.columns["card"] = ids % self._card_count
        for start in range(0, EVENTS_PER_ROUND, 1000):
            rows = slice(start, start + 1000)
            times = payments.chargeback_times[rows].tolist()
            yield from zip(payments.records(rows), times, strict=True)

    def _send_payment(self, event, chargeback_time):
        self._produce_record(self._detector.events, event["card"], msgspec.json.encode(event))
        self.event_count, self._now = self.event_count + 1, event["time"]
        self.last_event = event
        if chargeback_time == chargeback_time:
            heapq.heappush(self._pending_chargebacks, (chargeback_time, event["id"]))
        if self.has_malformed_records and self.event_count % EVENTS_PER_MALFORMED_RECORD == 0:
            self._produce_record(self._detector.events, self.malformed_count, b"\xc1")
            self.malformed_count += 1

    def _send_due_chargebacks(self, until):
        while self._pending_chargebacks and self._pending_chargebacks[0][0] <= until:
            label_time, event = heapq.heappop(self._pending_chargebacks)
            label = msgspec.json.encode({"id": event, "label": 1, "time": label_time})
            self._produce_record(self._detector.labels, event, label)
            self.chargeback_count += 1

    def _produce_record(self, topic, key, value):
        while True:
            try:
                return self._producer.produce(topic, value, b"%d" % key)
            except BufferError:
                self._producer.poll(0.1)

    def _flush(self):
        if self._producer.flush(300) or self._failures:
            raise RuntimeError(f"the load was not delivered: {self._failures[:1]}")
