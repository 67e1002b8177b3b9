"""Metadata and admin requests: offsets, commits, group members and record deletion."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping

from aiokafka import AIOKafkaConsumer, TopicPartition, errors
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from streamlogit.config import Config
from streamlogit.daemon.kafka import clients
from streamlogit.daemon.kafka.clients import OPERATION_TIMEOUT_SECONDS, retry_request
from streamlogit.daemon.kafka.group import GroupOffsets
from streamlogit.daemon.kafka.topic_ids import TopicIdClient
from streamlogit.daemon.kafka.topics import TopicAdmin, TopicNames
from streamlogit.daemon.replication.commit import Commit
from streamlogit.daemon.replication.entries import TopicPartitionKey

type PartitionOffsets = dict[TopicPartitionKey, int]


class Cluster:
    def __init__(
        self,
        config: Config,
        admin: AIOKafkaAdminClient,
        consumer: AIOKafkaConsumer,
        topic_id_client: TopicIdClient,
        is_embedded: bool,
    ) -> None:
        self.config = config
        self.topic_names = TopicNames.from_config(config)
        self.topic_admin = TopicAdmin(admin, config, is_embedded)
        self.log_partition = TopicPartition(self.topic_names.log, 0)
        self._admin = admin
        self._consumer = consumer
        self._topic_id_client = None if is_embedded else topic_id_client
        self._coordinator_id: int | None = None

    async def fetch_cluster_id(self) -> str | None:
        description = await retry_request(self._admin.describe_cluster)
        cluster_id: str | None = description.get("cluster_id")
        return cluster_id

    async def fetch_topic_id(self, topic: str) -> str | None:
        """Return the id of `topic`, which changes when it is recreated, or None if it has none."""
        client = self._topic_id_client
        return await retry_request(lambda: client.fetch_topic_id(topic)) if client else None

    async def list_sources(self) -> list[TopicPartitionKey]:
        """Return every partition of the events and labels topics."""
        counts = await self.topic_admin.count_partitions(*self.topic_names.sources)
        return [(topic, partition) for topic, count in counts.items() for partition in range(count)]

    async def fetch_start_offsets(self, sources: Iterable[TopicPartitionKey]) -> PartitionOffsets:
        partitions = [TopicPartition(*source) for source in sources]
        return dict(await retry_request(lambda: self._consumer.beginning_offsets(partitions)))

    async def fetch_end_offsets(self, sources: Iterable[TopicPartitionKey]) -> PartitionOffsets:
        """Return the high watermark of each of `sources`, which includes open transactions."""
        partitions = [TopicPartition(*source) for source in sources]
        return dict(await retry_request(lambda: self._consumer.end_offsets(partitions)))

    async def fetch_offset_range(self, source: TopicPartitionKey) -> range:
        """Return the offsets that the partition `source` retains."""
        start_offsets = await self.fetch_start_offsets([source])
        end_offsets = await self.fetch_end_offsets([source])
        return range(start_offsets[source], end_offsets[source])

    async def fetch_initial_offsets(self) -> list[tuple[str, int, int]]:
        """Return (topic, partition, offset) for each source, according to `kafka.start`."""
        is_earliest = self.config.kafka.start == "earliest"
        fetch_offsets = self.fetch_start_offsets if is_earliest else self.fetch_end_offsets
        offsets = await fetch_offsets(await self.list_sources())
        return [(*source, offset) for source, offset in offsets.items()]

    async def fetch_last_commit(self) -> Commit | None:
        """Return the publisher's last commit, or None if the group has none."""
        offsets = await retry_request(lambda: self._request_group_offsets([self.log_partition]))
        return Commit.decode(offsets[self.log_partition].metadata)

    async def fetch_committed_offsets(
        self, sources: Iterable[TopicPartitionKey]
    ) -> PartitionOffsets:
        """Return the group's committed offset for each of `sources` that has one."""
        partitions = [TopicPartition(*source) for source in sources]
        offsets = await retry_request(lambda: self._request_group_offsets(partitions))
        return {source: value.offset for source, value in offsets.items() if value.offset >= 0}

    async def count_members(self) -> int:
        """Return the number of workers in the consumer group."""

        async def request_count() -> int:
            (response,) = await self._admin.describe_consumer_groups([self.config.name])
            error_code, _, _, _, _, members, *_ = response.groups[0]
            if error_code:
                raise errors.for_code(error_code)(self.config.name)
            return len(members)

        return await retry_request(request_count)

    async def delete_records(self, start_offsets: Mapping[TopicPartitionKey, int]) -> None:
        """Delete the records before each partition's offset in `start_offsets`."""
        deletions = {
            TopicPartition(*source): RecordsToDelete(offset)
            for source, offset in start_offsets.items()
        }
        await retry_request(lambda: self._admin.delete_records(deletions))

    async def _request_group_offsets(self, partitions: list[TopicPartition]) -> GroupOffsets:
        group_id = self.config.name
        coordinator_id, self._coordinator_id = self._coordinator_id, None
        if coordinator_id is None:
            try:
                coordinator_id = await self._admin.find_coordinator(group_id)
            except errors.GroupAuthorizationFailedError:
                raise errors.GroupAuthorizationFailedError(group_id) from None
        offsets: GroupOffsets = await self._admin.list_consumer_group_offsets(
            group_id, coordinator_id, partitions
        )
        # aiokafka drops the error of a coordinator that has moved or is still loading. Treating
        # the empty result as "nothing is committed" would publish decisions again.
        if len(offsets) < len(partitions):
            raise errors.NotCoordinatorError(group_id)
        self._coordinator_id = coordinator_id
        return offsets


@contextlib.asynccontextmanager
async def open_cluster(config: Config, is_embedded: bool = False) -> AsyncIterator[Cluster]:
    admin = AIOKafkaAdminClient(**clients.build_client_options(config))
    topic_id_client = TopicIdClient(config)
    try:
        await asyncio.wait_for(admin.start(), OPERATION_TIMEOUT_SECONDS)
        async with clients.open_consumer(config, isolation_level="read_uncommitted") as consumer:
            yield Cluster(config, admin, consumer, topic_id_client, is_embedded)
    finally:
        await clients.close_client(admin.close)
        await clients.close_client(topic_id_client.close)
