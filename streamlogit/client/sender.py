"""Sends events and labels to a detector's source topics."""

import asyncio
import contextlib
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Self

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from streamlogit.config import Config
from streamlogit.daemon.connection import check_connection, require_topics
from streamlogit.daemon.kafka.clients import open_producer
from streamlogit.errors import InputError, StreamlogitError
from streamlogit.offline.simulation.traffic import Burst, Message
from streamlogit.serde.codecs import Codec, create_codec
from streamlogit.serde.parsing.batch_parser import rename_label_fields
from streamlogit.serde.rejects import MAX_RECORD_BYTES

MAX_BATCH_BYTES = 256 << 10
DELIVERY_TIMEOUT_SECONDS = 60

type EncodedRecord = tuple[bytes | None, bytes]  # a key and a value


class Sender:
    """Keys each record by its id, and partitions records as librdkafka does."""

    def __init__(self, config: Config) -> None:
        self.event_count = self.label_count = 0  # acknowledged by the broker
        self.oversized_ids: list[str] = []
        self._config = config
        self._exit_stack = contextlib.AsyncExitStack()
        self._producer: AIOKafkaProducer

    async def __aenter__(self) -> Self:
        kafka = self._config.kafka
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_exit(self)
            await check_connection(kafka)
            await self._replace_producer()
            await require_topics(self._producer.client, events=kafka.events, labels=kafka.labels)
            on_failure.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def send_burst(self, burst: Burst) -> None:
        """Send the labels and events of `burst`, and wait for every acknowledgement."""
        try:
            await self._send_labels(burst.labels)
            if burst.events:
                topic, id_field = str(self._config.kafka.events), self._config.events.id
                separate_labels = self._extract_labels(burst.events)
                self.event_count += await self._send_messages(
                    topic, burst.events, id_field, self._codec.encode_event
                )
                await self._send_labels(separate_labels)
        except (KafkaError, TimeoutError) as error:
            cause = str(error) or f"no response in {DELIVERY_TIMEOUT_SECONDS} s"
            raise StreamlogitError(
                f"Kafka stopped accepting records after {self.event_count:,} events: {cause}"
            ) from None

    def _extract_labels(self, events: Sequence[Message]) -> list[Message]:
        """Return the labels of `events` as label records, if the format has no label field."""
        if self._codec.has_inline_labels:
            return []
        fields = self._config.events
        labelled = (event for event in events if event.get(fields.label) is not None)
        labels = [{"id": event[fields.id], "label": event[fields.label]} for event in labelled]
        if labels and not self._config.kafka.labels:
            raise InputError('format = "email" carries no labels: set kafka.labels, their topic')
        return labels

    async def _send_labels(self, labels: Sequence[Message]) -> None:
        if labels:
            topic = str(self._config.kafka.labels)
            self.label_count += await self._send_messages(topic, labels, "id", self._encode_label)

    def _encode_label(self, label: Message) -> bytes:
        return self._codec.encode_label(rename_label_fields(label, self._config))

    async def _send_messages(
        self,
        topic: str,
        messages: Sequence[Message],
        key_field: str,
        encode: Callable[[Message], bytes],
    ) -> int:
        """Send `messages` to `topic`, keyed by `key_field`, and return how many were accepted."""
        partition_count = len(await self._producer.partitions_for(topic))
        queues: list[list[EncodedRecord]] = [[] for _ in range(partition_count)]
        large_records = []
        for index, message in enumerate(messages):
            key = None if message[key_field] is None else str(message[key_field]).encode()
            record = key, encode(message)
            partition = (index if key is None else zlib.crc32(key)) % partition_count
            if len(record[1]) > MAX_BATCH_BYTES:
                large_records.append((partition, record))
            else:
                queues[partition].append(record)
        await asyncio.gather(*(self._send_records(topic, *queue) for queue in enumerate(queues)))
        rejections = [not await self._send_large_record(topic, *item) for item in large_records]
        return len(messages) - sum(rejections)

    async def _send_records(self, topic: str, partition: int, records: list[EncodedRecord]) -> None:
        index = 0
        while index < len(records):
            batch = self._producer.create_batch()
            while index < len(records):
                key, value = records[index]
                if batch.append(key=key, value=value, timestamp=None) is None:
                    break
                index += 1
            async with asyncio.timeout(DELIVERY_TIMEOUT_SECONDS):
                await (await self._producer.send_batch(batch, topic, partition=partition))

    async def _send_large_record(self, topic: str, partition: int, record: EncodedRecord) -> bool:
        """Send `record` in its own batch. Returns False if it exceeds the topic's size limit."""
        key, value = record
        if len(value) <= MAX_RECORD_BYTES:
            try:
                await self._send_records(topic, partition, [record])
                return True
            except MessageSizeTooLargeError:
                # The rejected batch has left a gap in the producer's sequence numbers.
                await self._replace_producer()
        self.oversized_ids.append((key or b"").decode())
        return False

    @functools.cached_property
    def _codec(self) -> Codec:
        return create_codec(self._config)

    async def _replace_producer(self) -> None:
        await self._exit_stack.aclose()
        self._producer = await self._exit_stack.enter_async_context(
            open_producer(self._config, enable_idempotence=True, max_batch_size=MAX_BATCH_BYTES)
        )
