"""Measures each pipeline's throughput, Kafka to Kafka, on the same backlog.

Every pipeline is timed from outside, by the committed end of its output topic. The clock starts
when the first decisions appear, so startup is excluded. streamlogit is timed over the whole
backlog; a peer is stopped after `--peer-seconds` of it.
"""

import functools
import time

import msgspec
import numpy as np

from benchmarks.broker import TIMEOUT_SECONDS
from benchmarks.processes import BROKER_CORE, pin_to_cores
from benchmarks.results import PRODUCT, RELAY, compare_rates, run_interleaved
from benchmarks.workload import PLAIN, PROFILED, encode_payments
from streamlogit.offline.simulation.mail_simulator import simulate_mail

POLL_INTERVAL_SECONDS = 0.02
PEERS = {
    "confluent-kafka + River": ("confluent", "river"),
    "confluent-kafka + Vowpal Wabbit's private binding": ("confluent", "vw_binding"),
}
# Slower than one of PEERS whatever the input, so they run in the first row only.
SLOWER_PEERS = {
    "confluent-kafka + Vowpal Wabbit": ("confluent", "vw"),
    "confluent-kafka + River with a scaler": ("confluent", "river_scaled"),
    "Quix Streams + River": ("quix", "river"),
    RELAY: ("relay",),
}


class DecisionId(msgspec.Struct, gc=False):
    id: int


def _measure_output_rate(broker, sink, service, total, seconds):
    """Return the growth rate and final size of `sink`, up to `total` records or `seconds`."""
    first = last = (time.perf_counter(), 0)
    with pin_to_cores(BROKER_CORE):
        while last[1] < total and last[0] - first[0] < seconds:
            time.sleep(POLL_INTERVAL_SECONDS)
            service.raise_if_exited()
            count, now = broker.count_committed(sink), time.perf_counter()
            if count > last[1]:
                last = (now, count)
                first = first if first[1] else last
            elif now - last[0] > TIMEOUT_SECONDS:
                raise RuntimeError(f"{service.process.args} stalled at {count:,} of {total:,}")
    if first == last:
        raise RuntimeError("the backlog was processed too quickly to be timed: raise --size")
    return (last[1] - first[1]) / (last[0] - first[0]), last[1]


def _check_unique_decisions(batches, source):
    """Raise unless the ids in `batches` are distinct and within 1 to `source.record_count`."""
    ids = np.concatenate([[decision.id for decision in batch] for batch in batches])
    counts = np.bincount(ids, minlength=1)
    if counts.max() > 1 or counts[0] or len(counts) > source.record_count + 1:
        raise RuntimeError("an event was decided twice, or a decision has no event")


def measure_daemon_rate(workload, config, source):
    broker = workload.broker
    with (
        broker.create_output_topic(source) as sink,
        broker.start_daemon(config, source, sink) as daemon,
    ):
        rate, _ = _measure_output_rate(broker, sink, daemon, source.record_count, float("inf"))
        _check_unique_decisions(broker.read(sink, DecisionId, source.record_count, daemon), source)
    return rate


def _measure_peer_rate(workload, peer_arguments, source):
    broker = workload.broker
    with broker.create_output_topic(source) as sink:
        with broker.start_peer(peer_arguments, source, sink) as peer:
            rate, count = _measure_output_rate(
                broker, sink, peer, source.record_count, workload.peer_seconds
            )
        _check_unique_decisions(broker.read(sink, DecisionId, count, None), source)
    return rate


def _measure_candidates(workload, source, peers, config=PLAIN):
    rates = {PRODUCT: functools.partial(measure_daemon_rate, workload, config, source)}
    rates |= {
        name: functools.partial(_measure_peer_rate, workload, peers[name], source) for name in peers
    }
    return run_interleaved(workload.run_count, rates)


@functools.cache
def _measure_json_candidates(workload):
    return _measure_candidates(
        workload,
        workload.broker.create_filled_topic(encode_payments(workload.payments), 4),
        PEERS | SLOWER_PEERS,
    )


def benchmark_json(workload):
    yield compare_rates("Kafka to Kafka, JSON", _measure_json_candidates(workload), 3)


def benchmark_msgpack(workload):
    source = workload.broker.create_filled_topic(
        encode_payments(workload.payments, "msgpack"), 4, "msgpack"
    )
    yield compare_rates("Kafka to Kafka, msgpack", _measure_candidates(workload, source, PEERS), 3)


def benchmark_profiles(workload):
    """Measure profiles and late labels against the peers' JSON results, which have neither."""
    payments, peers = (
        workload.payments,
        {name: _measure_json_candidates(workload)[name] for name in PEERS},
    )
    source = workload.broker.create_filled_topic(encode_payments(payments, labelled=False), 4)
    rows = payments.chargebacks()
    ids, times = payments.columns["id"][rows].tolist(), payments.chargeback_times[rows].tolist()
    chargebacks = (
        (b"%d" % id, msgspec.json.encode({"id": id, "label": 1, "time": time}))
        for id, time in zip(ids, times, strict=True)
    )
    config = PROFILED | {
        "kafka": {"labels": workload.broker.create_filled_topic(chargebacks, 4).name},
        "labels": {"wait": "7d", "unlabelled": "negative", "flags_block": False},
    }
    yield compare_rates(
        "Two profiles and late labels", _measure_candidates(workload, source, {}, config) | peers, 2
    )


def benchmark_small_batches(workload):
    source = workload.broker.create_filled_topic(
        encode_payments(workload.payments), 4, batch_records=10
    )
    yield compare_rates("Producer batches of 10", _measure_candidates(workload, source, PEERS), 2)


def benchmark_partitions(workload):
    source = workload.broker.create_filled_topic(encode_payments(workload.payments), 48)
    yield compare_rates("48 partitions", _measure_candidates(workload, source, PEERS), 2)


def benchmark_mail(workload):
    records = (
        (b"%d" % id, msgspec.msgpack.encode({"id": id, "raw": raw, "label": int(spam)}))
        for id, (raw, spam) in enumerate(simulate_mail(workload.scale_count(60_000)), 1)
    )
    source = workload.broker.create_filled_topic(records, 4, "msgpack")
    peers = {"confluent-kafka + email + Vowpal Wabbit": ("confluent", "vw_mail")}
    yield compare_rates(
        "Raw mail", _measure_candidates(workload, source, peers, {"features": {"email": "raw"}}), 3
    )
