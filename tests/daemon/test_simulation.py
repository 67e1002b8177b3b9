"""Under any batching, retry or crash, the decisions equal those of one engine over the log."""

import asyncio
import json
import random

import numpy as np
import pytest

from benchmarks.harness.reference import Reference
from streamlogit.config import parse_config
from streamlogit.daemon.replication import fetched, watermarks
from streamlogit.daemon.replication.batch import BatchDecoder
from streamlogit.daemon.replication.block_builder import BlockBuilder
from streamlogit.daemon.replication.entries import decode_entry
from streamlogit.daemon.replication.fetched import FetchResult, KafkaRecord, KafkaRecordBatch
from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.replication.shared_config import build_shared_config
from streamlogit.engine.columns import take_rows
from streamlogit.engine.engine import Engine
from streamlogit.serde.framing import build_framed_array
from streamlogit.serde.records import RecordDecoder
from streamlogit.storage import snapshot
from tests.support.simulation import SimulatedCluster, SimulatedEventLoop
from tests.support.traffic import START, create_payments

EVENT_COUNT = 4000
LABEL_COPY_COUNT = 5
WATERMARK_EXCHANGE_SECONDS = 3
CONFIG = parse_config(
    {
        "name": "simulated",
        "kafka": {"bootstrap_servers": "unused", "events": "events", "flags": "flags"}
        | {"labels": "labels"},
        "events": {"time": "time"},
        "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
        "labels": {"wait": "15h", "unlabelled": "negative", "flags_block": False},
        "model": {"batch_size": 3, "trees": 0},
    }
)


class SourceReference(Reference):
    """Takes only the order from the log, and decides the original events in different batches."""

    def __init__(self, events):
        super().__init__(CONFIG.settings)
        values = build_framed_array([json.dumps(event).encode() for event in events])
        timestamps = np.array([float(event["time"]) for event in events])
        decoded = RecordDecoder(CONFIG).decode_events(values, [None] * len(events), timestamps)
        self._events = decoded.events

    def compute_scores(self, ids, events):
        parts = [take_rows(self._events, np.array(part)) for part in (ids[:1], ids[1:]) if part]
        return [score for part in parts for score in Reference.compute_scores(self, None, part)]


def append_record(partition, value, key=None, time=START):
    value = json.dumps(value).encode() if isinstance(value, dict) else value
    partition.append(KafkaRecord(len(partition), 1000 * time, key, value, []))


def build_backlog(events, rng, has_label_times):
    """Return three event partitions with invalid records, and two with repeated labels."""
    sources = {("events", partition): [] for partition in range(3)}
    sources |= {("labels", partition): [] for partition in range(2)}
    for event in events:
        partition = sources["events", rng.choice((0, 1, 1, 2))]
        append_record(partition, event, b"%d" % event["id"], event["time"])
        if event["id"] % 100 == 0:
            append_record(partition, b"[]", b"%d" % event["id"])
            append_record(partition, None)
            partition += [None] * 3
            sources["labels", 0] += [None] * 9
        label_time = event["time"] + 600
        label = {"id": event["id"], "label": 1} | ({"time": label_time} if has_label_times else {})
        for _ in range(LABEL_COPY_COUNT * event["truth"]):
            append_record(sources["labels", event["id"] % 2], label, time=label_time)
    return sources


def test_buffered_labels_do_not_lower_the_backlog_watermark():
    sources = build_backlog(create_payments(1000, labelled=False), random.Random(0), True)
    checkpoint = snapshot.Checkpoint("origin", 0, [], build_shared_config(CONFIG), 0, 0)
    replica, source = Replica(checkpoint, Engine(CONFIG.settings)), ("labels", 1)
    records = KafkaRecordBatch.from_records(sources[source])
    results = [FetchResult(source, 0, len(records), len(records), records)]
    peers, peer_sources = watermarks.PeerWatermarks(), sources.keys() - {source}
    builder = BlockBuilder(replica, 1, peers, {source}, peer_sources, 1 << 20, 0.0)
    decoder = BatchDecoder(RecordDecoder(CONFIG), "labels", 1 << 20, 1 << 20, 1 << 20)
    builder.record_fetch(results, ())
    builder.add_batch(results, decoder.decode(results, builder.get_source_indexes(results)))
    (block,) = map(decode_entry, builder.build_blocks(0.0))
    assert block.labels is None
    assert block.label_watermark < START + 60 * 1000 < block.watermarks.backlog_time


async def run_with_faults(cluster):
    """Decide every event under faults, then wait until all input is applied on every worker."""
    end_offsets = {source: len(records) for source, records in cluster.sources.items()}

    def is_finished():
        replicas = (worker.state.replica for worker in cluster.workers)
        return all(
            (replica.position, replica.offsets) == (len(cluster.log), end_offsets)
            for replica in replicas
        )

    async with cluster:
        for count in range(EVENT_COUNT // 4, EVENT_COUNT + 1, EVENT_COUNT // 4):
            await cluster.run_until(lambda n=count: len(cluster.decisions) >= n, has_faults=True)
            cluster.crash_worker()
        await cluster.run_until(is_finished, has_faults=False)
        await asyncio.sleep(WATERMARK_EXCHANGE_SECONDS)
        await cluster.run_until(is_finished, has_faults=False)


@pytest.mark.parametrize("seed", range(8))
def test_each_event_is_decided_and_learned_once(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(fetched, "MAX_BATCH_RECORDS", 100)
    monkeypatch.setattr(watermarks, "MAX_SKEW_RECORDS", 50)
    monkeypatch.setattr("streamlogit.daemon.worker.COMMIT_POINT_INTERVAL_BYTES", 3000)
    monkeypatch.setattr(snapshot, "SEGMENT_BYTES", 20_000)
    events = create_payments(EVENT_COUNT, labelled=False)
    sources = build_backlog(events, random.Random(seed), has_label_times=seed % 2)
    cluster = SimulatedCluster(CONFIG, sources, tmp_path, seed)
    asyncio.run(run_with_faults(cluster), loop_factory=SimulatedEventLoop)

    reference = SourceReference(events)
    for record in cluster.log:
        reference.apply_record(record.value)
    assert reference.rejected_count
    published = sorted((value["id"], key, value["score"]) for key, value in cluster.decisions)
    expected = zip(reference.ids, reference.scores, strict=True)
    assert published == sorted((id, b"%d" % id, score) for id, score in expected)
    assert [id for id, _, _ in published] == list(range(len(events)))
    assert sorted(map(int, cluster.dead_letter_keys)) == list(range(0, EVENT_COUNT, 100))
    for state in (worker.state for worker in cluster.workers):
        assert state.replica.engine.get_digest() == reference.engine.get_digest()
        assert state.diverged_position is None
    statistics = reference.engine.get_statistics()
    outcomes, positive_count = statistics.labels, sum(event["truth"] for event in events)
    assert (statistics.events, statistics.duplicates) == (EVENT_COUNT, 0)
    assert (outcomes["expired"], outcomes["unknown"]) == (0, 0)
    assert outcomes["matched"] + statistics.labels_pending / LABEL_COPY_COUNT == positive_count
    assert statistics.examples_learned == outcomes["matched"] + outcomes["assumed"]
    assert outcomes["assumed"] > EVENT_COUNT / 2
