"""Reads a detector's decisions with an ordinary consumer, without joining a group."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from streamlogit.config import Config
from streamlogit.daemon.connection import check_connection, require_topics
from streamlogit.daemon.kafka.aiokafka_compat import get_client
from streamlogit.daemon.kafka.clients import open_consumer
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.serde.codecs import CODECS

POLL_TIMEOUT_MS = 500

type DecisionMessage = dict[str, Any]


class DecisionReader:
    def __init__(self, consumer: AIOKafkaConsumer, config: Config) -> None:
        self._consumer, self._topic = consumer, str(config.kafka.flags)
        self._format = CODECS[config.kafka.format].decision_format
        self._end_offsets: dict[TopicPartition, int] = {}

    async def assign_partitions(self, recent_count: int | None) -> None:
        """Start `recent_count` offsets before each partition's end, or with None at its start."""
        consumer = self._consumer
        await get_client(consumer).add_topic(self._topic)
        partition_ids = consumer.partitions_for_topic(self._topic)
        partitions = [TopicPartition(self._topic, partition_id) for partition_id in partition_ids]
        consumer.assign(partitions)
        start_offsets = await consumer.beginning_offsets(partitions)
        self._end_offsets = await consumer.end_offsets(partitions)
        for partition, offset in start_offsets.items():
            if recent_count is not None:
                offset = max(offset, self._end_offsets[partition] - recent_count)
            consumer.seek(partition, offset)

    async def is_caught_up(self) -> bool:
        """Return whether every record that existed at `assign_partitions` has been read."""
        for partition, end_offset in self._end_offsets.items():
            if await self._consumer.position(partition) < end_offset:
                return False
        return True

    async def poll_decisions(self) -> list[DecisionMessage]:
        """Return the next decisions, waiting up to `POLL_TIMEOUT_MS` for one."""
        batches = await self._consumer.getmany(timeout_ms=POLL_TIMEOUT_MS)
        values = (record.value for records in batches.values() for record in records)
        try:
            return [self._format.decode(value) for value in values if value]
        except msgspec.DecodeError, UnicodeDecodeError:
            raise InputError(
                f'"{self._topic}" holds a record that is not a decision in {self._format.name}:'
                " check kafka.flags and kafka.format"
            ) from None


@asynccontextmanager
async def open_decision_reader(
    config: Config, recent_count: int | None = None, fetch_wait_ms: int = 100
) -> AsyncIterator[DecisionReader]:
    """Read the flags topic of `config`. `recent_count` is as in `assign_partitions`."""
    await check_connection(config.kafka)
    try:
        async with open_consumer(
            config,
            auto_offset_reset="earliest",
            enable_auto_commit=False,
            fetch_max_wait_ms=fetch_wait_ms,
        ) as consumer:
            await require_topics(get_client(consumer), flags=config.kafka.flags)
            reader = DecisionReader(consumer, config)
            await reader.assign_partitions(recent_count)
            yield reader
    except KafkaError as error:
        raise StreamlogitError(f'cannot read "{config.kafka.flags}": {error}') from None


def format_decision(decision: DecisionMessage, reason_count: int = 3) -> str:
    """Format `decision` as one line with up to `reason_count` reasons and no control characters."""
    verdict = "FLAG" if decision.get("flag") else "pass" if decision.get("ready") else "learning"
    if decision.get("action") == "review":
        verdict = "REVIEW"
    parts = [f"{verdict}  {decision.get('score', float('nan')):.3f}  id {decision.get('id')}"]
    if "rule" in decision:
        parts.append(f"rule {decision['rule']}")
    if "class" in decision:
        parts.append(decision["class"])
    if reasons := decision.get("reasons", [])[:reason_count]:
        parts.append("; ".join(f"{reason['text']} ({reason['weight']:+.1f})" for reason in reasons))
    return replace_control_characters("  ".join(parts))


def replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else "\ufffd" for character in text)
