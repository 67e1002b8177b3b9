"""Runs a worker on one set of connections: catch up, check the config, join, process, drain."""

import asyncio
from collections.abc import Callable

from streamlogit.daemon import logs
from streamlogit.daemon.applier import LogApplier
from streamlogit.daemon.ingester import Ingester
from streamlogit.daemon.kafka.clients import RETRIABLE_ERRORS
from streamlogit.daemon.kafka.fetcher import Fetcher
from streamlogit.daemon.kafka.group import Assignment, ConsumerGroup
from streamlogit.daemon.monitor import Monitor
from streamlogit.daemon.publisher import Publisher
from streamlogit.daemon.replication.entries import Configure, encode_entry
from streamlogit.daemon.replication.shared_config import build_shared_config, find_differences
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.snapshotter import Snapshotter
from streamlogit.daemon.synchronization import run_until_first_completed
from streamlogit.daemon.worker import WorkerState
from streamlogit.engine.pipeline.rollback import require_compatible
from streamlogit.errors import InputError
from streamlogit.serde.records import RecordDecoder

DRAIN_TIMEOUT_SECONDS = 5.0  # for each step


class Session:
    def __init__(
        self, context: SessionContext, worker: WorkerState, fetcher: Fetcher, decoder: RecordDecoder
    ) -> None:
        self._context = context
        self._worker = worker
        self._condition = context.condition
        self._shared_config = build_shared_config(context.config)
        topics = context.cluster.topic_names.sources
        self._group = group = ConsumerGroup(context.config, topics, context.condition)
        self._ingester = Ingester(context, worker, fetcher, decoder)
        self._publisher = Publisher(context, worker, group)
        self._applier = LogApplier(context, worker, self._publisher)
        self._snapshotter = Snapshotter(context, worker, self._publisher)
        self.monitor = Monitor(context, worker, group, fetcher, self._ingester, self._publisher)
        self._can_ingest = self._can_publish = True
        self._was_leader = False

    async def run(
        self,
        is_stopping: Callable[[], bool],
        on_started: Callable[[], None],
        *,
        is_first: bool,
        reconfigure: bool,
    ) -> None:
        """Run the worker's tasks until `is_stopping` is true, or raise the first error.

        `on_started` is called once the config is checked. A session with `is_first` proposes its
        config to the other workers: threshold, rules and lists always, the rest with `reconfigure`.
        """

        async def run_lifecycle() -> None:
            await run_until_first_completed(
                self._applier.wait_until_caught_up(), self._condition.wait_until(is_stopping)
            )
            if not is_stopping():
                config_position = await self._propose_config(reconfigure) if is_first else 0
                on_started()
                await run_until_first_completed(
                    self._group.maintain_membership(),
                    self._process_assignments(),
                    self._drain_on_shutdown(is_stopping, config_position),
                )

        await run_until_first_completed(
            run_lifecycle(),
            self._applier.follow_log(),
            self._snapshotter.run_snapshot_loop(),
            self.monitor.poll_end_offsets(),
        )
        if not is_stopping():
            raise self._create_config_error("another worker has reconfigured the detector")
        if self._was_leader and self._worker.is_fully_published:
            await self._snapshotter.save_snapshot()

    async def _propose_config(self, reconfigure: bool) -> int:
        """Log this worker's config if it differs, and return the position from which it applies."""
        context, logged_config = self._context, self._worker.replica.shared_config
        if logged_config == self._shared_config:
            return 0
        if self._find_config_differences() and not reconfigure:
            raise self._create_config_error(
                "this config is not the one that the detector runs with"
            )
        require_compatible(logged_config.settings, self._shared_config.settings)
        command = Configure(self._shared_config, await context.cluster.fetch_initial_offsets())
        delivery = await context.log.append_record(encode_entry(command))
        return int((await delivery).offset) + 1

    def _find_config_differences(self) -> list[str]:
        return find_differences(self._worker.replica.shared_config, self._shared_config)

    def _create_config_error(self, reason: str) -> InputError:
        return InputError(
            f"{reason}: they differ in {', '.join(self._find_config_differences())}. To switch the"
            " detector to this config, keeping what it has learned, start one worker with"
            " --reconfigure"
        )

    async def _drain_on_shutdown(
        self, is_stopping: Callable[[], bool], config_position: int
    ) -> None:
        """Wait for `is_stopping` or another config after `config_position`, then drain."""
        worker, log, group = self._worker, self._context.log, self._group
        condition, publisher = self._condition, self._publisher

        def is_config_superseded() -> bool:
            return worker.replica.position >= config_position and bool(
                self._find_config_differences()
            )

        await condition.wait_until(lambda: is_stopping() or is_config_superseded())
        if not log.is_reachable:
            return
        self._can_ingest = False
        condition.notify_all()
        # This worker must not publish the entries that follow another config.
        if not is_config_superseded():
            await condition.wait_until(
                lambda: not (log.unapplied_bytes and group.is_assignment_in_use),
                DRAIN_TIMEOUT_SECONDS,
            )
        self._was_leader = publisher.is_active
        publisher.start_draining()
        await condition.wait_until(
            lambda: worker.is_fully_published or not publisher.is_active, DRAIN_TIMEOUT_SECONDS
        )
        self._can_publish = False
        condition.notify_all()
        await condition.wait_until(lambda: not group.is_assignment_in_use, DRAIN_TIMEOUT_SECONDS)

    async def _process_assignments(self) -> None:
        group = self._group
        while True:
            await self._condition.wait_until(lambda: group.assignment and self._can_ingest)
            assert group.assignment
            logs.info("assigned", partitions=len(group.assignment.sources))
            with group.use_assignment():
                await self._process_assignment(group.assignment)

    async def _process_assignment(self, assignment: Assignment) -> None:
        """Ingest `assignment` until it ends, and publish if it has partition 0 of the events."""
        wait_until = self._condition.wait_until

        def is_current() -> bool:
            return self._group.assignment is assignment and self._can_publish

        async def run_ingester() -> None:
            await run_until_first_completed(
                self._ingester.ingest_sources(assignment.sources),
                wait_until(lambda: not (is_current() and self._can_ingest)),
            )
            await asyncio.Future()

        async def run_publisher() -> None:
            try:
                await self._publisher.publish_output(is_current)
            except RETRIABLE_ERRORS:
                if is_current():  # Otherwise the error is the expected fencing by a successor.
                    raise

        is_leader = (self._context.cluster.topic_names.events, 0) in assignment.sources
        await run_until_first_completed(
            run_ingester(), run_publisher() if is_leader else wait_until(lambda: not is_current())
        )
