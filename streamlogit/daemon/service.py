"""The daemon: validates its config, then runs sessions until it is stopped."""

import asyncio
import contextlib
import errno
import gc
import math
from pathlib import Path

from streamlogit.config import Config
from streamlogit.daemon import logs, recovery
from streamlogit.daemon.connection import check_connection
from streamlogit.daemon.health import Health, serve_metrics
from streamlogit.daemon.kafka.clients import (
    RETRIABLE_ERRORS,
    convert_kafka_error,
    is_permanent_error,
)
from streamlogit.daemon.kafka.cluster import Cluster, open_cluster
from streamlogit.daemon.kafka.fetcher import open_fetcher
from streamlogit.daemon.kafka.snapshot_topic import open_snapshot_topic
from streamlogit.daemon.kafka.topics import TopicNames
from streamlogit.daemon.metrics import Metrics
from streamlogit.daemon.replication.shared_config import is_same_threshold
from streamlogit.daemon.server.decision_service import DecisionService
from streamlogit.daemon.server.listeners import open_listeners
from streamlogit.daemon.server.requests import warm_up_parsers
from streamlogit.daemon.session import Session
from streamlogit.daemon.session_context import open_session_context
from streamlogit.daemon.snapshots import SnapshotStore
from streamlogit.daemon.synchronization import (
    ConditionVariable,
    get_loop_time,
    run_until_first_completed,
)
from streamlogit.daemon.worker import WorkerState
from streamlogit.engine.policy.rule_set import RuleSet
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.serde.decisions import DecisionEncoder
from streamlogit.serde.records import RecordDecoder
from streamlogit.storage.state_directory import Owner, StateDirectory

RECONNECT_BACKOFF_SECONDS = 0.5
SHUTDOWN_TIMEOUT_SECONDS = 25  # below Kubernetes' default grace period of 30
REQUEST_DRAIN_TIMEOUT_SECONDS = 5
MAX_PARTITION_FETCH_BYTES = 1 << 20
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The embedded broker always waits for a fetch's full timeout, even if records arrive.
EMBEDDED_FETCH_WAIT_SECONDS = 0.01


class Daemon:
    """One worker.

    `model_path` initializes a new detector. `reconfigure` allows replacing the detector's config.
    `is_embedded` is for librdkafka's mock cluster: no topic is created and no snapshot is sent.
    """

    def __init__(
        self,
        config: Config,
        *,
        model_path: Path | None = None,
        reconfigure: bool = False,
        is_embedded: bool = False,
    ) -> None:
        TopicNames.from_config(config)
        RuleSet(config.settings)  # An invalid rule must not reach the log.
        if is_embedded and config.kafka.delivery != "at_least_once":
            raise InputError('the embedded broker needs kafka.delivery = "at_least_once"')
        self.metrics_address: str | None = None
        self.server_addresses: dict[str, str] = {}  # by protocol
        self.health = Health()
        self.metrics = Metrics(config.name)
        self.metrics.ready.set_function(lambda: not self.health.check_readiness())
        self._config = config
        self._model_path = model_path
        self._reconfigure = reconfigure
        self._is_embedded = is_embedded
        self._directory = StateDirectory(Path(config.state.directory))
        self._decoder, self._encoder = RecordDecoder(config), DecisionEncoder(config)
        self._condition = ConditionVariable()
        self._worker: WorkerState | None = None
        self._service = DecisionService(config, self.metrics, self._condition)
        self._has_started = self._is_in_session = False
        # Sessions stop only after the servers have drained, which needs the log.
        self._is_stop_requested = self._is_stopping = False

    async def run(self) -> None:
        """Run until `stop` is called. After startup, it reconnects through any Kafka outage."""
        with (
            self._directory.lock(),
            serve_metrics(self._config.metrics, self.metrics, self.health) as self.metrics_address,
        ):
            async with contextlib.AsyncExitStack() as listeners:
                self.server_addresses = await listeners.enter_async_context(
                    open_listeners(self._config, self._service, self.metrics)
                )
                try:
                    await run_until_first_completed(
                        self._run_sessions(),
                        self._shut_down_on_request(listeners),
                        self.health.run_heartbeat(),
                    )
                finally:
                    await listeners.aclose()
                    self._service.report_unlogged_events()
        if self._has_started:
            logs.info("stopped")

    def stop(self) -> None:
        """Start a graceful shutdown: drain, leave the group and save a snapshot."""
        self._is_stop_requested = True
        self.health.set_unready("stopping")
        self._condition.notify_all()

    async def _shut_down_on_request(self, listeners: contextlib.AsyncExitStack) -> None:
        """After `stop`, drain `listeners`, stop the session, and return at the shutdown timeout."""
        await self._condition.wait_until(lambda: self._is_stop_requested)
        deadline = get_loop_time() + SHUTDOWN_TIMEOUT_SECONDS
        await listeners.aclose()
        await self._service.drain_queue(REQUEST_DRAIN_TIMEOUT_SECONDS)
        self._is_stopping = True
        self._condition.notify_all()
        # An interrupted shutdown loses nothing. The next start applies more of the log.
        await asyncio.sleep(deadline - get_loop_time() if self._is_in_session else 0)

    async def _run_sessions(self) -> None:
        await check_connection(self._config.kafka)
        while not self._is_stopping:
            if self._has_started:  # The last session's buffers are in reference cycles.
                gc.collect()
            try:
                await self._run_session()
            except RETRIABLE_ERRORS as error:
                if is_permanent_error(error) or not self._has_started:
                    raise convert_kafka_error(error) from None
                self.health.set_unready(f"reconnecting: {convert_kafka_error(error)}")
                self.metrics.reconnects.inc()
                logs.warning("reconnecting", cause=convert_kafka_error(error))
                await self._condition.wait_until(
                    lambda: self._is_stopping, RECONNECT_BACKOFF_SECONDS
                )
            except OSError as error:
                if error.errno not in DISK_FULL_ERRNOS:
                    raise
                raise StreamlogitError(
                    f"there is no space in the state directory {self._directory.path}:"
                    f" {error.strerror}. Nothing is lost: free some space and restart"
                ) from None

    async def _run_session(self) -> None:
        config, is_embedded = self._config, self._is_embedded
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context
            cluster = await enter(open_cluster(config, is_embedded))
            if not self._worker:
                self._directory.claim(Owner(config.name, await cluster.fetch_cluster_id()))
                await cluster.topic_admin.ensure_topics()
            else:
                await cluster.topic_admin.ensure_output_topics()
            snapshot_topic = None if is_embedded else await enter(open_snapshot_topic(cluster))
            snapshots = SnapshotStore(self._directory, snapshot_topic)
            worker = self._worker = self._worker or await self._create_worker(cluster, snapshots)
            context = await enter(
                open_session_context(cluster, snapshots, worker.replica.position, self._condition)
            )
            max_wait_seconds = EMBEDDED_FETCH_WAIT_SECONDS if is_embedded else math.inf
            topics = cluster.topic_names.sources
            fetcher = await enter(
                open_fetcher(config, topics, MAX_PARTITION_FETCH_BYTES, max_wait_seconds)
            )
            session, self._is_in_session = Session(context, worker, fetcher, self._decoder), True
            if not self._is_stop_requested:
                self.health.set_readiness_check(session.monitor.check_readiness)
            try:
                await run_until_first_completed(
                    session.run(
                        lambda: self._is_stopping,
                        self._finish_startup,
                        is_first=not self._has_started,
                        reconfigure=self._reconfigure,
                    ),
                    self._service.submit_requests(context.log),
                )
            finally:
                self._is_in_session = False

    async def _create_worker(self, cluster: Cluster, snapshots: SnapshotStore) -> WorkerState:
        index = await snapshots.read_index()
        if index.manifests:
            replica, manifest = await recovery.recover_replica(cluster, snapshots)
            if self._model_path:
                logs.warning("the detector has a model already, so --model is not used")
        else:
            replica, manifest = await recovery.create_detector(
                cluster, snapshots, index, self._model_path
            )
        self.metrics.snapshot_time.set(manifest.time)
        # Compiling may exceed the group's session timeout, so it precedes joining.
        for component in replica.engine, self._decoder, self._encoder:
            await asyncio.to_thread(component.warm_up)
        if self._config.server.is_enabled:
            await asyncio.to_thread(warm_up_parsers, self._config.settings)
        return WorkerState(replica, self._encoder, self.metrics, self._condition)

    def _finish_startup(self) -> None:
        assert self._worker
        if self._has_started:
            return
        self._has_started = True
        self._service.attach_worker(self._worker)
        logs.enable_client_logs()
        summary = self._worker.update_model_metrics().summary
        logs.info(
            "started",
            metrics=self.metrics_address,
            **self.server_addresses,
            model=summary.model_version,
            events=summary.event_count,
        )
        configured = self._config.threshold
        logged = self._worker.replica.shared_config.settings.threshold
        is_overridden = not is_same_threshold(configured, summary.policy)
        if is_overridden and is_same_threshold(configured, logged):
            logs.warning("the threshold set by command overrides the config's")
        # Records are short-lived objects, and each collection would traverse all long-lived ones.
        gc.collect()
        gc.freeze()
        gc.set_threshold(5000)
