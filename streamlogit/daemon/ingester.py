"""Fetches and decodes a worker's assigned partitions, and appends them to the log as blocks."""

import asyncio
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from streamlogit.daemon import logs
from streamlogit.daemon.kafka.fetcher import Fetcher
from streamlogit.daemon.replication.batch import BatchDecoder, DecodedBatch
from streamlogit.daemon.replication.block_builder import BlockBuilder
from streamlogit.daemon.replication.entries import TopicPartitionKey
from streamlogit.daemon.replication.fetched import FetchResult, split_into_batches
from streamlogit.daemon.replication.shared_config import (
    build_shared_config,
    find_differences,
    has_same_rules,
)
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.source_verifier import SourceVerifier
from streamlogit.daemon.synchronization import get_loop_time
from streamlogit.daemon.worker import WorkerState
from streamlogit.serde.records import RecordDecoder, RegistryUnavailableError

IDLE_FETCH_WAIT_SECONDS = 0.5
# With a backlog, the long poll of an idle broker must not delay the next fetch from the others.
BACKLOG_FETCH_WAIT_SECONDS = 0.02
# Applies once caught up. With a shorter interval, tiny blocks would saturate a core and the broker
# at any event rate.
MIN_FETCH_INTERVAL_SECONDS = 0.006
REGISTRY_BACKOFF_SECONDS = 1.0
# A synchronous request waits for the batch being decoded and for every earlier block in the log,
# and needs space in the outbox. With `[server]`, these limits keep a backlog from delaying it.
SERVING_MAX_RECORD_COUNT = 500
SERVING_MAX_UNAPPLIED_BYTES = 32 << 10
SERVING_MAX_OUTBOX_BYTES = 4 << 20


class Ingester:
    def __init__(
        self, context: SessionContext, worker: WorkerState, fetcher: Fetcher, decoder: RecordDecoder
    ) -> None:
        self.registry_error: str | None = None
        self._context = context
        self._worker = worker
        self._fetcher = fetcher
        self._is_serving = context.config.server.is_enabled
        self._max_record_count = SERVING_MAX_RECORD_COUNT if self._is_serving else None
        self._decoder_config = context.config
        self._decoder = self._create_batch_decoder(decoder)

    async def ingest_sources(self, sources: Collection[TopicPartitionKey]) -> None:
        """Append the records of `sources` to the log until cancelled."""
        context, worker, log = self._context, self._worker, self._context.log
        shared_config = build_shared_config(context.config)
        peer_sources = set(await context.cluster.list_sources()) - set(sources)
        log.set_sole_writer(not peer_sources)
        try:
            while True:
                await context.condition.wait_until(
                    lambda: (
                        sources
                        and not log.unapplied_bytes
                        and worker.is_caught_up
                        and not find_differences(worker.replica.shared_config, shared_config)
                    )
                )
                if not has_same_rules(self._decoder_config, worker.replica.engine.settings):
                    await self._replace_decoder()
                    continue
                builder = worker.create_block_builder(
                    sources, peer_sources, log.topic.max_record_bytes, get_loop_time()
                )
                verifier = SourceVerifier(context, worker)
                while (
                    not worker.is_block_builder_stale
                    and builder.config_position == worker.replica.config_position
                    and await self._ingest_next_fetch(builder, verifier)
                ):
                    pass
        finally:
            log.set_sole_writer(False)
            self.registry_error = None
            self._fetcher.cancel_requests()

    def _create_batch_decoder(self, decoder: RecordDecoder) -> BatchDecoder:
        context, max_entry_bytes = self._context, self._context.log.topic.max_record_bytes
        return BatchDecoder(
            decoder,
            context.config.kafka.labels,
            max_key_bytes=min(max_entry_bytes, context.flags_topic.max_record_bytes) // 2,
            max_event_bytes=max_entry_bytes,
            max_dead_letter_bytes=min(max_entry_bytes, context.dead_letters_topic.max_record_bytes),
        )

    async def _replace_decoder(self) -> None:
        """Decode the operands of the rules in the log, which another worker has changed."""
        settings = self._worker.replica.engine.settings
        config = replace(self._decoder_config, rules=settings.rules, lists=settings.lists)
        decoder = await asyncio.to_thread(RecordDecoder, config)
        await asyncio.to_thread(decoder.warm_up)
        self._decoder_config, self._decoder = config, self._create_batch_decoder(decoder)

    async def _ingest_next_fetch(self, builder: BlockBuilder, verifier: SourceVerifier) -> bool:
        """Fetch once and append the blocks. Returns False if `builder` has invalid offsets."""
        offsets = builder.prepare_fetch_offsets()
        wait = BACKLOG_FETCH_WAIT_SECONDS if builder.has_backlog else IDLE_FETCH_WAIT_SECONDS
        results = await self._fetcher.fetch_records(offsets, wait)
        fetch_time = get_loop_time()
        if not await verifier.verify_results(results, self._fetcher.unreachable_sources):
            await asyncio.sleep(BACKLOG_FETCH_WAIT_SECONDS)
            return False
        builder.record_fetch(results, self._fetcher.unreachable_sources)
        is_behind = any(result.stop < result.end_offset for result in results)
        if is_behind and builder.has_capacity:
            offsets = builder.prepare_fetch_offsets()
            self._fetcher.start_requests(offsets, BACKLOG_FETCH_WAIT_SECONDS)
        for batch in split_into_batches(results, self._max_record_count):
            decoded = await self._decode_batch(batch, builder.get_source_indexes(batch))
            builder.add_batch(batch, decoded)
            await self._append_blocks(builder)
            await asyncio.sleep(0)
        await self._append_blocks(builder)
        if not is_behind:
            await asyncio.sleep(fetch_time + MIN_FETCH_INTERVAL_SECONDS - get_loop_time())
        return True

    async def _append_blocks(self, builder: BlockBuilder) -> None:
        for record in builder.build_blocks(get_loop_time(), self._max_record_count):
            await self._context.condition.wait_until(self._can_append_block)
            await self._context.log.append_record(record)

    def _can_append_block(self) -> bool:
        log = self._context.log
        if not self._is_serving:
            return log.has_capacity
        return (
            log.unapplied_bytes < SERVING_MAX_UNAPPLIED_BYTES
            and self._worker.outbox.byte_count < SERVING_MAX_OUTBOX_BYTES
        )

    async def _decode_batch(
        self, results: Sequence[FetchResult], source_indexes: Sequence[int]
    ) -> DecodedBatch:
        """Decode `results`, retrying for as long as the schema registry is unavailable."""
        decode = self._decoder.decode
        while True:
            try:
                with self._worker.metrics.time_stage("decode"):
                    if self._decoder.may_block:
                        batch = await asyncio.to_thread(decode, results, source_indexes)
                    else:
                        batch = decode(results, source_indexes)
            except RegistryUnavailableError as error:
                self.registry_error = str(error)
                logs.warning("reading is paused until the schema registry responds", cause=error)
                await asyncio.sleep(REGISTRY_BACKOFF_SECONDS)
            else:
                self.registry_error = None
                return batch
