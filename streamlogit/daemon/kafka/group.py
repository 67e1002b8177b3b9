"""Consumer group membership, which assigns partitions to workers. It fetches no records."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.errors import InvalidSessionTimeoutError
from aiokafka.structs import OffsetAndMetadata

from streamlogit.config import Config
from streamlogit.daemon.kafka import aiokafka_compat, clients
from streamlogit.daemon.replication.entries import TopicPartitionKey
from streamlogit.daemon.synchronization import ConditionVariable

# The first that the brokers allow is used. By default they allow 6 seconds.
SESSION_TIMEOUTS_SECONDS = (6, 10, 30, 60, 300)
HEARTBEAT_INTERVAL_SECONDS = 0.5
METADATA_REFRESH_INTERVAL_SECONDS = 5
REVOKE_TIMEOUT_SECONDS = 3
JOIN_TIMEOUT_SECONDS = 45

type GroupOffsets = dict[TopicPartition, OffsetAndMetadata]


class Assignment(NamedTuple):
    """This worker's partitions between two rebalances. Compare assignments by identity."""

    sources: frozenset[TopicPartitionKey]


class ConsumerGroup(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, config: Config, topics: list[str], condition: ConditionVariable) -> None:
        self.assignment: Assignment | None = None
        self.is_assignment_in_use = False
        self._condition = condition
        self._config, self._topics = config, topics
        self._consumer: AIOKafkaConsumer

    async def maintain_membership(self) -> None:
        """Stay in the group until cancelled. Raises if joining exceeds `JOIN_TIMEOUT_SECONDS`."""
        for timeout_seconds in SESSION_TIMEOUTS_SECONDS:
            with contextlib.suppress(InvalidSessionTimeoutError):
                await self._join_and_poll(timeout_seconds)
        raise InvalidSessionTimeoutError

    async def _join_and_poll(self, session_timeout_seconds: int) -> None:
        self._consumer = consumer = AIOKafkaConsumer(
            **clients.build_client_options(self._config),
            group_id=self._config.name,
            enable_auto_commit=False,
            partition_assignment_strategy=(RoundRobinPartitionAssignor,),
            session_timeout_ms=session_timeout_seconds * 1000,
            heartbeat_interval_ms=int(HEARTBEAT_INTERVAL_SECONDS * 1000),
            metadata_max_age_ms=METADATA_REFRESH_INTERVAL_SECONDS * 1000,
            consumer_timeout_ms=60_000,
        )
        try:
            consumer.subscribe(self._topics, listener=self)
            await asyncio.wait_for(consumer.start(), JOIN_TIMEOUT_SECONDS)
            while True:  # Polling keeps the membership, and raises the coordinator's errors.
                await asyncio.wait_for(consumer.getmany(timeout_ms=2000), JOIN_TIMEOUT_SECONDS)
        finally:
            self._set_assignment(None)
            await clients.close_client(consumer.stop)

    @contextlib.contextmanager
    def use_assignment(self) -> Iterator[None]:
        """Delay a rebalance until the block exits, for at most `REVOKE_TIMEOUT_SECONDS`."""
        self.is_assignment_in_use = True
        try:
            yield
        finally:
            self.is_assignment_in_use = False
            self._condition.notify_all()

    async def commit_offsets(self, offsets: GroupOffsets) -> None:
        """Commit `offsets` as a member, so that the coordinator rejects a stalled worker."""
        await aiokafka_compat.commit_any_offsets(self._consumer, offsets)

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self._set_assignment(None)
        await self._condition.wait_until(
            lambda: not self.is_assignment_in_use, REVOKE_TIMEOUT_SECONDS
        )

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        for partition in assigned:
            self._consumer.seek(partition, 0)
        self._consumer.pause(*assigned)
        self._set_assignment(Assignment(frozenset(assigned)))

    def _set_assignment(self, assignment: Assignment | None) -> None:
        self.assignment = assignment
        self._condition.notify_all()
