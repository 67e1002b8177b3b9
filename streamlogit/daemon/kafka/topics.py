"""A detector's topics: their names, validation, creation and record size limits."""

import difflib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from streamlogit.config import Config
from streamlogit.daemon import logs
from streamlogit.daemon.kafka.clients import retry_request
from streamlogit.daemon.replication.shared_config import build_shared_config
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.serde.rejects import MAX_RECORD_BYTES
from streamlogit.storage.snapshot import TIERS

# The partitions of the snapshots topic. Records are deleted from the start of a partition, so each
# holds data of one lifetime.
INDEX_PARTITION, STATE_PARTITION, SEGMENT_PARTITION, FIRST_TIER_PARTITION = range(4)

DEFAULT_MAX_MESSAGE_BYTES = 1_000_000
# A compressed record can exceed its topic's limit when decompressed, and so can its dead letter.
PREFERRED_MAX_MESSAGE_BYTES = 40 << 20
# The fraction of a message reserved for the batch header, offset ranges and dead letter headers.
OVERHEAD_FRACTION = 1 / 16
UNLIMITED_RETENTION = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
# A broker frees disk space one segment at a time.
SEGMENT_SETTINGS = {"segment.ms": str(3_600_000), "segment.bytes": str(64 << 20)}
# The errors with which a managed cluster rejects a topic setting.
SETTING_ERRORS = (
    errors.PolicyViolationError,
    errors.InvalidConfigurationError,
    errors.InvalidRequestError,
)

type TopicListing = dict[str, list[dict[str, Any]]]  # the partitions of each topic


class Topic(NamedTuple):
    name: str
    partition_count: int
    max_record_bytes: int
    is_compacted: bool


class TopicNames(NamedTuple):
    events: str
    labels: str | None
    flags: str
    dead_letters: str
    log: str
    snapshots: str

    @classmethod
    def from_config(cls, config: Config) -> TopicNames:
        kafka = config.kafka
        if not (kafka.bootstrap_servers and kafka.events and kafka.flags):
            raise InputError("the config needs kafka.bootstrap_servers, kafka.events, kafka.flags")
        dead_letters = str(build_shared_config(config).kafka["dead_letters"])
        internal_names = f"{config.name}-log", f"{config.name}-snapshots"
        names = cls(kafka.events, kafka.labels, kafka.flags, dead_letters, *internal_names)
        for name in names:
            if names.count(name) > 1:
                raise InputError(f'the topic name "{name}" is reserved for the detector\'s own use')
        return names

    @property
    def sources(self) -> list[str]:
        return [self.events, self.labels] if self.labels else [self.events]


class TopicAdmin:
    """Creates and describes topics. The embedded broker auto-creates them, and has no settings."""

    def __init__(self, admin: AIOKafkaAdminClient, config: Config, is_embedded: bool) -> None:
        self._is_embedded = is_embedded
        self._admin = admin
        self._config = config
        self._names = TopicNames.from_config(config)

    async def list_topics(self) -> TopicListing:
        """Return the partitions of every topic. Requesting one by name could auto-create it."""
        topics = await retry_request(self._admin.describe_topics)
        return {topic["topic"]: topic["partitions"] for topic in topics}

    async def ensure_topics(self) -> None:
        """Check that the source topics exist, and create missing output and internal topics."""
        if self._is_embedded:
            return
        names, existing = self._names, await self.list_topics()
        for name in names.sources:
            if name not in existing:
                matches = difflib.get_close_matches(name, existing, 1, 0.8)
                hint = f'; did you mean "{matches[0]}"?' if matches else ""
                raise InputError(f'the topic "{name}" does not exist, or is hidden by ACLs{hint}')
        for name in existing.keys() & {names.log, names.snapshots}:
            await self._validate_internal_topic(name, existing)
        own_names = [names.flags, names.dead_letters, names.log, names.snapshots]
        await self._create_missing_topics(existing, own_names)

    async def ensure_output_topics(self) -> None:
        """Create the flags and dead-letter topics again if they were deleted."""
        if not self._is_embedded:
            names = self._names
            await self._create_missing_topics(
                await self.list_topics(), [names.flags, names.dead_letters]
            )

    async def count_partitions(self, *names: str) -> dict[str, int]:
        async def request_counts() -> dict[str, int]:
            topics = await self._admin.describe_topics(list(names))
            for topic in topics:
                if topic["error_code"]:
                    raise errors.for_code(topic["error_code"])(topic["topic"])
            return {topic["topic"]: len(topic["partitions"]) for topic in topics}

        return await retry_request(request_counts)

    async def describe_topics(self, *names: str) -> list[Topic]:
        counts, settings = await self.count_partitions(*names), await self._fetch_settings(names)
        return [
            Topic(
                name,
                counts[name],
                min(
                    int(_get_max_message_bytes(settings[name]) * (1 - OVERHEAD_FRACTION)),
                    MAX_RECORD_BYTES,
                ),
                "compact" in settings[name].get("cleanup.policy", ""),
            )
            for name in names
        ]

    def _get_partition_count(self, name: str, existing: TopicListing) -> int:
        """Return the number of partitions that the detector's topic `name` is created with."""
        if name == self._names.flags:
            return len(existing[self._names.events])
        return FIRST_TIER_PARTITION + len(TIERS) if name == self._names.snapshots else 1

    async def _create_missing_topics(self, existing: TopicListing, names: list[str]) -> None:
        """Create those of `names` that are not `existing`, as durable as the events topic."""
        if not (missing_names := [name for name in names if name not in existing]):
            return
        events, source_settings = (
            self._names.events,
            await self._fetch_settings(self._names.sources),
        )
        if events not in existing:
            raise errors.UnknownTopicOrPartitionError(events)
        replica_count = self._config.kafka.replication_factor or len(
            existing[events][0]["replicas"]
        )
        in_sync_count = int(source_settings[events].get("min.insync.replicas", 0))
        source_bytes = max(map(_get_max_message_bytes, source_settings.values()))
        # For each optional setting, the values in order of preference.
        options: dict[str, list[object]] = {
            "min.insync.replicas": [min(in_sync_count, replica_count)] if in_sync_count else [],
            "max.message.bytes": [
                max(PREFERRED_MAX_MESSAGE_BYTES, int(source_bytes * (1 + 2 * OVERHEAD_FRACTION))),
                max(DEFAULT_MAX_MESSAGE_BYTES, source_bytes),
            ],
        }
        for name in missing_names:
            topic = NewTopic(name, self._get_partition_count(name, existing), replica_count)
            if name in (self._names.log, self._names.snapshots):
                segment_options = {key: [value] for key, value in SEGMENT_SETTINGS.items()}
                await self._create_topic(topic, UNLIMITED_RETENTION, options | segment_options)
            else:
                await self._create_topic(topic, {"cleanup.policy": "delete"}, options)

    async def _create_topic(
        self, topic: NewTopic, required: dict[str, str], options: Mapping[str, Sequence[object]]
    ) -> None:
        """Create `topic` with the `required` settings, and the first allowed of the `options`.

        Managed clusters restrict settings. Later options are relaxed first, and finally omitted.
        """
        for values in itertools.product(*([*values, None] for values in options.values())):
            optional = {
                key: str(value) for key, value in zip(options, values, strict=True) if value
            }
            topic.topic_configs = required | optional
            response = await retry_request(lambda: self._admin.create_topics([topic]))
            _, error_code, message = response.topic_errors[0]
            error_type = errors.for_code(error_code)
            if error_type is errors.NoError:
                logs.info("created a topic", topic=topic.name, settings=topic.topic_configs)
            if error_type in (errors.NoError, errors.TopicAlreadyExistsError):
                return
            if error_type.retriable:
                raise error_type(topic.name)
            if error_type not in SETTING_ERRORS:
                break
        raise StreamlogitError(
            f'cannot create the topic "{topic.name}": {message} See docs/deployment.md for how to'
            " create it by hand"
        )

    async def _validate_internal_topic(self, name: str, existing: TopicListing) -> None:
        count, required_count = len(existing[name]), self._get_partition_count(name, existing)
        if count < required_count:
            raise InputError(
                f'the topic "{name}" has {count} partitions; expected {required_count}'
            )
        settings = (await self._fetch_settings([name]))[name]
        for key, expected in UNLIMITED_RETENTION.items():
            if settings.get(key, expected) != expected:
                raise InputError(
                    f'the topic "{name}" has {key}={settings[key]}, which would remove what'
                    f" recovery needs: set it to {expected}. The daemon deletes old records itself"
                )

    async def _fetch_settings(self, names: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return the settings of the topics `names`; empty where ACLs deny reading them."""
        if self._is_embedded:
            return {name: {} for name in names}
        resources = [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]

        async def request_settings() -> dict[str, dict[str, str]]:
            (response,) = await self._admin.describe_configs(resources)
            settings = {}
            for error_code, _, _, name, entries in response.resources:
                if errors.for_code(error_code) is errors.UnknownTopicOrPartitionError:
                    raise errors.UnknownTopicOrPartitionError(name)
                settings[name] = {key: value for key, value, *_ in entries}
            return settings

        return await retry_request(request_settings)


def _get_max_message_bytes(settings: dict[str, str]) -> int:
    return int(settings.get("max.message.bytes", DEFAULT_MAX_MESSAGE_BYTES))
