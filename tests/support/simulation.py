"""Runs the real ingester, applier, publisher and decision service over an in-memory Kafka.

Time is simulated, and a seeded generator chooses every delay and fault. Fetches end at any offset,
appends are delayed, repeated or lost, commits fail, workers crash, and a worker keeps its old
assignment until it notices a rebalance.
"""

import asyncio
import contextlib
import json
import random
import selectors
from collections import deque
from types import SimpleNamespace

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError, ProducerFenced

from streamlogit.config import parse_config
from streamlogit.config.model import ThresholdConfig
from streamlogit.daemon.applier import LogApplier
from streamlogit.daemon.ingester import Ingester
from streamlogit.daemon.kafka.log import Log
from streamlogit.daemon.kafka.topics import Topic, TopicNames
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.publisher import Publisher
from streamlogit.daemon.replication.commit import Commit
from streamlogit.daemon.replication.entries import SetThreshold, encode_entry
from streamlogit.daemon.replication.fetched import FetchResult, KafkaRecord, KafkaRecordBatch
from streamlogit.daemon.replication.replica import Replica
from streamlogit.daemon.replication.shared_config import build_shared_config
from streamlogit.daemon.server.decision_service import DecisionService
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.snapshots import ReplicaCapture, SnapshotStore
from streamlogit.daemon.synchronization import ConditionVariable, run_until_first_completed
from streamlogit.daemon.worker import WorkerState
from streamlogit.engine.engine import Engine
from streamlogit.engine.labels.paged_buffer import InMemoryStore
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.records import RecordDecoder
from streamlogit.storage.snapshot import Checkpoint, restore_engine
from streamlogit.storage.state_directory import StateDirectory

MAX_RECORD_BYTES = 6000
STEP_SECONDS = 0.01
TIMEOUT_SECONDS = 120


class SimulatedEventLoop(asyncio.SelectorEventLoop):
    """Advances its clock instead of sleeping, and runs thread pool calls inline."""

    def __init__(self):
        self._simulated_time = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._advance_time
        super().__init__(selector)

    def time(self):
        return self._simulated_time

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    def _advance_time(self, timeout):
        assert timeout is not None, "every task is blocked"
        self._simulated_time += timeout
        return []


class FakeFetcher:
    def __init__(self, cluster):
        self.unreachable_sources = set()
        self._cluster = cluster

    async def fetch_records(self, offsets, wait_seconds):
        cluster = self._cluster
        await cluster.condition.wait_until(
            lambda: any(len(cluster.partitions[source]) > offsets[source] for source in offsets),
            wait_seconds,
        )
        results = [cluster.read_partition(*item) for item in offsets.items()]
        await cluster.simulate_latency()
        return [result for result in results if cluster.rng.random() < 0.8]

    def start_requests(self, offsets, wait_seconds):
        pass

    def cancel_requests(self):
        pass


class FakeLogProducer:
    """Delivers records in order, and keeps delivering after its worker has crashed."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._queue = deque()

    async def send(self, topic, value, key, partition):
        loop = asyncio.get_running_loop()
        self._queue.append((value, delivery := loop.create_future()))
        loop.call_later(self._cluster.sample_latency(), self._deliver_next)
        return delivery

    def _deliver_next(self):
        cluster, (value, delivery) = self._cluster, self._queue.popleft()
        is_lost = cluster.is_log_down or cluster.is_fault_due(0.01)
        for _ in range(0 if is_lost else 1 + cluster.is_fault_due(0.03)):
            offset = cluster.append_to_log(value)
        if delivery.cancelled():
            return
        if is_lost or cluster.is_fault_due(0.01):
            delivery.set_exception(KafkaError("the record or its acknowledgement was lost"))
        else:
            delivery.set_result(SimpleNamespace(offset=offset))


class FakeOutputProducer:
    """Makes a transaction visible on commit, unless a newer producer has fenced this one."""

    is_transactional = True

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.output_producer = self

    async def begin_transaction(self):
        self._records = []

    async def send_offsets(self, offsets):
        self._metadata = offsets[self._cluster.log_partition].metadata

    async def send_commit_record(self, commit, offsets):
        pass

    async def send_records(self, topic, partition, chunks):
        for keys, values, _ in chunks:
            self._records += [(topic.name, *record) for record in zip(keys, values, strict=True)]

    async def commit_transaction(self):
        cluster = self._cluster
        await cluster.simulate_latency()
        if cluster.output_producer is not self:
            raise ProducerFenced
        if cluster.is_fault_due(0.01):
            raise KafkaError("the transaction was aborted")
        cluster.commit_metadata = self._metadata
        for topic, key, value in self._records:
            if topic == cluster.topic_names.flags:
                cluster.decisions.append((key, json.loads(value)))
            else:
                cluster.dead_letter_keys.append(key)
        await cluster.simulate_latency()
        if cluster.is_fault_due(0.01):
            raise KafkaError("the commit's response was lost")


class SimulatedWorker:
    def __init__(self, cluster):
        self.sources = frozenset()
        self._cluster = cluster
        self._condition = ConditionVariable()
        encoder, metrics = DecisionEncoder(cluster.config), Metrics("simulated")
        self.state = WorkerState(cluster.load_replica(), encoder, metrics, self._condition)
        self.service = DecisionService(cluster.config, metrics, self._condition)
        self.service.attach_worker(self.state)
        self.task = asyncio.create_task(self._run_sessions())

    def assign_sources(self, sources):
        self.sources = sources
        self._condition.notify_all()

    async def _run_sessions(self):
        while True:
            with contextlib.suppress(KafkaError):
                await self._run_session()
            await self._cluster.simulate_latency()

    async def _run_session(self):
        cluster, state, condition = self._cluster, self.state, self._condition
        names = cluster.topic_names
        log_topic = Topic(names.log, 1, MAX_RECORD_BYTES, False)
        producer, fetcher = FakeLogProducer(cluster), FakeFetcher(cluster)
        context = SessionContext(
            config=cluster.config,
            cluster=cluster,
            snapshots=cluster.snapshots,
            log=Log(log_topic, state.replica.position, producer, fetcher, condition),
            flags_topic=Topic(names.flags, 2, MAX_RECORD_BYTES, False),
            dead_letters_topic=Topic(names.dead_letters, 1, MAX_RECORD_BYTES, False),
            open_output_producer=lambda: contextlib.nullcontext(FakeOutputProducer(cluster)),
            condition=condition,
        )
        ingester = Ingester(context, state, FakeFetcher(cluster), cluster.decoder)
        publisher = Publisher(context, state, None)
        await run_until_first_completed(
            LogApplier(context, state, publisher).follow_log(),
            self._process_assignments(ingester, publisher),
            self.service.submit_requests(context.log),
        )

    async def _process_assignments(self, ingester, publisher):
        while True:
            await self._process_assignment(self.sources, ingester, publisher)

    async def _process_assignment(self, sources, ingester, publisher):
        def is_current():
            return self.sources is sources

        await run_until_first_completed(
            ingester.ingest_sources(sources),
            publisher.publish_output(is_current)
            if (self._cluster.topic_names.events, 0) in sources
            else self._condition.wait_until(lambda: not is_current()),
        )


class SimulatedCluster:
    """The brokers and workers of one detector. It stands in for `Cluster` in a session.

    `sources` maps each source partition to its records, with None at an offset that has no record.
    """

    def __init__(self, config, sources, directory, seed):
        self.config, self.sources, self.rng = config, sources, random.Random(seed)
        self.topic_names = TopicNames.from_config(config)
        self.log_partition = TopicPartition(self.topic_names.log, 0)
        self.log, self.decisions, self.dead_letter_keys, self.workers = [], [], [], []
        self.partitions = sources | {self.log_partition: self.log}
        self.commit_metadata = self.output_producer = None
        self.condition = ConditionVariable()
        self.decoder = RecordDecoder(config)
        self.snapshots = SnapshotStore(StateDirectory(directory), None)
        self.has_faults = self.is_log_down = False

    async def __aenter__(self):
        checkpoint = Checkpoint("origin", 0, [], build_shared_config(self.config), 0, 0)
        await self.save_replica(Replica(checkpoint, Engine(self.config.settings)))
        self.add_worker()
        return self

    async def __aexit__(self, *_):
        for worker in self.workers:
            worker.task.cancel()
        await asyncio.gather(*(worker.task for worker in self.workers), return_exceptions=True)

    async def list_sources(self):
        return list(self.sources)

    async def fetch_topic_id(self, topic):
        await self.simulate_latency()
        return f"{topic}-id"

    async def fetch_end_offsets(self, sources):
        return {source: len(self.partitions[source]) for source in sources}

    async def fetch_last_commit(self):
        metadata = self.commit_metadata
        await self.simulate_latency()
        return Commit.decode(metadata)

    def sample_latency(self):
        return self.rng.expovariate(1 / 0.002) * (30 if self.is_fault_due(0.01) else 1)

    async def simulate_latency(self):
        await asyncio.sleep(self.sample_latency())

    def is_fault_due(self, probability):
        return self.has_faults and self.rng.random() < probability

    def append_to_log(self, value):
        self.log.append(KafkaRecord(len(self.log), value=value))
        self.condition.notify_all()
        return len(self.log) - 1

    def append_threshold(self, value):
        self.append_to_log(encode_entry(SetThreshold(ThresholdConfig("fixed", value))))

    def read_partition(self, source, start):
        records = self.partitions[source]
        stop = min(start + self.rng.choice((1, 7, 40, 150)), len(records))
        batch = KafkaRecordBatch.from_records(filter(None, records[start:stop]))
        return FetchResult(source, start, stop, len(records), batch)

    async def save_replica(self, replica):
        capture = ReplicaCapture.from_replica(replica)
        await self.snapshots.save_capture(capture, await self.snapshots.read_index())

    def load_replica(self):
        directory = self.snapshots.directory
        manifest = directory.read_manifest()
        engine = restore_engine(manifest, directory.read, InMemoryStore())
        return Replica(manifest.checkpoint, engine)

    def rebalance_group(self):
        """Assign the sources at random. Each worker notices after its own delay."""
        owners = {source: self.rng.choice(self.workers) for source in self.sources}
        self._assignments = {
            worker: frozenset(source for source in owners if owners[source] is worker)
            for worker in self.workers
        }
        for worker in self.workers:
            delay = self.rng.uniform(0, 0.05)
            asyncio.get_running_loop().call_later(delay, self._deliver_assignment, worker)

    def add_worker(self, rebalance=True):
        self.workers.append(SimulatedWorker(self))
        if rebalance:
            self.rebalance_group()

    def crash_worker(self):
        """Kill one worker, and start new ones from the snapshot until one to three are running."""
        self.workers.pop(self.rng.randrange(len(self.workers))).task.cancel()
        for _ in range(self.rng.randint(1, 3) - len(self.workers)):
            self.workers.append(SimulatedWorker(self))
        self.rebalance_group()

    async def run_until(self, predicate, *, has_faults):
        self.has_faults = has_faults
        self.condition.notify_all()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not predicate():
                await asyncio.sleep(STEP_SECONDS)
                for worker in self.workers:
                    if worker.task.done():
                        worker.task.result()
                await self._inject_faults()

    def _deliver_assignment(self, worker):
        worker.assign_sources(self._assignments.get(worker, frozenset()))

    async def _inject_faults(self):
        if self.is_fault_due(0.04):
            self.rebalance_group()
        if self.is_fault_due(0.005):
            self.crash_worker()
        if self.is_fault_due(0.02):
            self.append_threshold(self.rng.random())
        if self.is_fault_due(0.01):
            self.append_to_log(b"foreign")
        if self.is_fault_due(0.1):
            state = self.rng.choice(self.workers).state
            saved_position = self.snapshots.directory.read_manifest().checkpoint.position
            if state.is_fully_published and state.replica.position > saved_position:
                await self.save_replica(state.replica)


def create_serving_cluster(directory, seed=0, server=None, **sections):
    """Return a cluster with `[server]` enabled and an empty events topic."""
    tables = {
        "name": "simulated",
        "kafka": {"bootstrap_servers": "unused", "events": "events", "flags": "flags"},
        "events": {"time": "time"},
        "features": {"numbers": ["amount"], "categories": ["country"], "entities": ["card"]},
        "labels": {"wait": "15h", "unlabelled": "ignore"},
        "model": {"trees": 0},  # A refit runs in a thread, outside simulated time.
        "server": {"listen": "127.0.0.1:0"} | (server or {}),
    }
    return SimulatedCluster(parse_config(tables | sections), {("events", 0): []}, directory, seed)


def get_counter(worker, name, **labels):
    """Sum the series of `streamlogit_<name>_total` on `worker` that match `labels`."""
    return sum(
        sample.value
        for family in worker.state.metrics.collect()
        for sample in family.samples
        if sample.name == f"streamlogit_{name}_total" and labels.items() <= sample.labels.items()
    )
