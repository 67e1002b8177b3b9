"""The options of a benchmark run, and the broker and inputs that its rows share."""

import contextlib
import functools

import msgspec

from benchmarks.broker import run_broker
from streamlogit.offline.simulation import simulator

NUMBERS, CATEGORIES, ENTITIES = (
    simulator.FEATURES[kind] for kind in ("numbers", "categories", "entities")
)
# The peers' model: linear, with cards and terminals as plain categories.
PLAIN = {
    "name": "bench",
    "model": {"trees": 0},
    "features": {"numbers": NUMBERS, "categories": CATEGORIES + ENTITIES},
}
# One weight for each number, as in the peers' models.
LINEAR = PLAIN | {"features": PLAIN["features"] | {"encoding": "linear"}}
PROFILED = {"name": "bench", "events": simulator.EVENTS, "features": simulator.FEATURES}
CHUNK_ROW_COUNT = 50_000


class Workload(contextlib.ExitStack):
    def __init__(self, directory, size, run_count, peer_seconds):
        super().__init__()
        self.directory, self.run_count, self.peer_seconds = directory, run_count, peer_seconds
        self._size = size

    def scale_count(self, default):
        return max(round(default * self._size), 100)

    @functools.cached_property
    def broker(self):
        return self.enter_context(run_broker(self.directory))

    @functools.cached_property
    def payments(self):
        return simulator.simulate_payments(self.scale_count(3_000_000))


def iterate_payments(payments, labelled=True):
    for start in range(0, len(payments.kinds), CHUNK_ROW_COUNT):
        yield from payments.records(slice(start, start + CHUNK_ROW_COUNT), labelled)


def encode_payments(payments, wire_format="json", labelled=True):
    """Yield a Kafka key and a value in `wire_format` for each of `payments`."""
    encode = getattr(msgspec, wire_format).Encoder().encode
    return (
        (b"%d" % event["card"], encode(event)) for event in iterate_payments(payments, labelled)
    )


def get_payment_columns(payments):
    return payments.columns | {"label": payments.fraud.astype("int8")}
