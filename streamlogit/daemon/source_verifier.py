"""Detects that a source topic was recreated or truncated, which invalidates its stored offsets.

A fetch names a topic, and succeeds on a new topic of that name. Deleting a topic fails the fetches
in flight, so its id is compared with the logged one after each error or pause in fetching.
"""

import math
from collections.abc import Collection, Sequence

from streamlogit.daemon import logs
from streamlogit.daemon.replication.entries import TopicPartitionKey, UpdateSource, encode_entry
from streamlogit.daemon.replication.fetched import FetchResult
from streamlogit.daemon.session_context import SessionContext
from streamlogit.daemon.synchronization import get_loop_time
from streamlogit.daemon.worker import WorkerState

MAX_FETCH_GAP_SECONDS = 2.0


class SourceVerifier:
    def __init__(self, context: SessionContext, worker: WorkerState) -> None:
        self._context = context
        self._worker = worker
        self._fetch_times: dict[TopicPartitionKey, float] = {}  # of the last success

    async def verify_results(
        self, results: Sequence[FetchResult], failed_sources: Collection[TopicPartitionKey]
    ) -> bool:
        """Return whether `results` continue the logged offsets. If not, log an `UpdateSource`."""
        now, times = get_loop_time(), self._fetch_times
        topics = {
            result.source[0]
            for result in results
            if result.is_out_of_range
            or now - times.get(result.source, -math.inf) > MAX_FETCH_GAP_SECONDS
        }
        times |= {result.source: now for result in results}
        times |= dict.fromkeys(failed_sources, -math.inf)
        for topic in sorted(topics):
            is_out_of_range = any(
                result.is_out_of_range for result in results if result.source[0] == topic
            )
            if update := await self._create_update(topic, is_out_of_range):
                await self._context.log.append_record(encode_entry(update))
            if update or is_out_of_range:
                return False
        return True

    async def _create_update(self, topic: str, is_out_of_range: bool) -> UpdateSource | None:
        """Return the entry that brings the logged id and offsets of `topic` up to date, if any."""
        cluster, replica = self._context.cluster, self._worker.replica
        config_position, known_ids = replica.config_position, replica.topic_ids.get(topic, [])
        offsets = {
            source: offset for source, offset in replica.offsets.items() if source[0] == topic
        }
        topic_id = await cluster.fetch_topic_id(topic)
        new_id = None if topic_id in known_ids else topic_id
        if not (new_id or is_out_of_range):
            return None
        sources = [source for source in await cluster.list_sources() if source[0] == topic]
        end_offsets = await cluster.fetch_end_offsets(sources)
        is_truncated = any(end_offsets.get(source, 0) < offsets[source] for source in offsets)
        if (new_id and known_ids) or (is_truncated and topic_id not in known_ids):
            logs.error("a source topic was recreated, and is read from its start", topic=topic)
            new_offsets = {}
        elif is_truncated:
            logs.error("a source topic lost records, and is read from its end", topic=topic)
            new_offsets = {
                source[1]: min(offsets.get(source, 0), end) for source, end in end_offsets.items()
            }
        else:
            return UpdateSource(config_position, topic, new_id, None) if new_id else None
        self._worker.metrics.source_resets.inc()
        return UpdateSource(config_position, topic, new_id, new_offsets)
