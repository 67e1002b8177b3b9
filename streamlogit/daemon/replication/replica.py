"""The state machine that every worker runs over the log.

A block is accepted only if each of its offset ranges starts exactly where the previous range of
that partition ended. Any worker may therefore append at any time: every replica rejects the same
blocks from retries, stalled former owners and new owners with stale offsets, so each record is
learned from once. A block of synchronous requests is likewise accepted only if its sequence number
is above the last one of its author.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from streamlogit.config.model import ThresholdConfig
from streamlogit.daemon.replication.entries import (
    Block,
    Configure,
    EditList,
    Entry,
    Freeze,
    Resume,
    Rollback,
    SetThreshold,
    TopicPartitionKey,
    UpdateSource,
)
from streamlogit.daemon.replication.shared_config import (
    find_differences,
    has_same_rules,
    is_same_threshold,
)
from streamlogit.engine.engine import Engine
from streamlogit.engine.labels.paged_buffer import BackingStore
from streamlogit.engine.results import DecisionBatch, EngineSnapshot
from streamlogit.storage.snapshot import Checkpoint, SharedConfig

# The sequence numbers of this many recent authors are kept. Each start of a worker is a new author.
MAX_AUTHOR_COUNT = 1024


class BlockResult(NamedTuple):
    """An accepted block and the decisions for its events."""

    block: Block
    decisions: DecisionBatch | None


class Replica:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self.engine = engine
        self.origin = checkpoint.origin
        self.position = checkpoint.position
        self.offsets: dict[TopicPartitionKey, int] = {
            (topic, partition): offset for topic, partition, offset in checkpoint.offsets
        }
        self.shared_config = checkpoint.setup
        self.config_position = checkpoint.setup_position
        self.lineage = checkpoint.lineage
        self.request_sequences = dict(checkpoint.request_sequences)  # least recently used first
        self.topic_ids = checkpoint.topic_ids

    def create_checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self.origin,
            self.position,
            [(*source, offset) for source, offset in self.offsets.items()],
            self.shared_config,
            self.config_position,
            self.lineage,
            dict(self.request_sequences),
            topic_ids=self.topic_ids,
        )

    def start_lineage(self) -> None:
        """Prevent later snapshots from sharing segments with earlier ones."""
        self.lineage = self.position + 1

    def rebuild_engine(
        self, shared_config: SharedConfig, create_store: Callable[[], BackingStore]
    ) -> Engine:
        """Return an engine for `shared_config` with this replica's state, leaving it unchanged.

        `create_store` provides the backing store for the new engine's waiting events.
        """
        if not find_differences(self.shared_config, shared_config):
            return self.engine
        state = self.engine.capture()
        rows = self.engine.row_buffer.read(state.waiting.start, state.waiting.stop)
        return Engine.restore(state, rows, shared_config.settings, create_store())

    def apply_entry(
        self,
        entry: Entry | None,
        dependency: Engine | EngineSnapshot | None = None,
        *,
        explain: bool = False,
    ) -> BlockResult | None:
        """Apply `entry`, the one at `position`, and return its result if it is an accepted block.

        `dependency` is the result of `rebuild_engine` for `Configure`, and the learned state for
        `Rollback`. Without it those entries have no effect. `explain` adds reasons to decisions.
        """
        self.position += 1
        match entry, dependency:
            case Block() as block, _ if self._is_acceptable(block):
                return self._apply_block(block, explain)
            case Configure() as command, Engine() as engine:
                self._apply_config(command, engine)
            case Rollback(), EngineSnapshot() as learned_state:
                self.engine.rollback(learned_state)
            case SetThreshold(threshold), _ if self._is_usable(threshold):
                self.engine.set_threshold(threshold)
            case UpdateSource() as update, _ if update.config_position == self.config_position:
                self._update_source(update)
            case EditList(name, added, removed), _ if name in self.engine.settings.lists:
                self.engine.edit_list(name, added, removed)
            case Freeze(), _:
                self.engine.freeze()
            case Resume(), _:
                self.engine.resume()
        return None

    def _is_acceptable(self, block: Block) -> bool:
        if 0 < block.sequence_number <= self.request_sequences.get(block.author_id, 0):
            return False
        return block.config_position == self.config_position and all(
            self.offsets.get((topic, partition), 0) == start
            for topic, partition, start, _ in block.offset_ranges
        )

    def _is_usable(self, threshold: ThresholdConfig) -> bool:
        return threshold.policy != "cost" or bool(self.engine.settings.events.amount)

    def _apply_block(self, block: Block, explain: bool) -> BlockResult:
        for topic, partition, _, stop in block.offset_ranges:
            self.offsets[topic, partition] = stop
        if block.labels:
            self.engine.apply_labels(block.labels)
        if block.sequence_number:
            self._record_sequence_number(block)
        elif self.shared_config.kafka["labels"]:
            self.engine.set_label_watermark(block.label_watermark)
        if not block.event_records:
            return BlockResult(block, None)
        return BlockResult(block, self.engine.decide(block.event_records.events, explain=explain))

    def _record_sequence_number(self, block: Block) -> None:
        sequences = self.request_sequences
        sequences.pop(block.author_id, None)
        sequences[block.author_id] = block.sequence_number
        if len(sequences) > MAX_AUTHOR_COUNT:
            del sequences[next(iter(sequences))]

    def _update_source(self, update: UpdateSource) -> None:
        topic, known_ids = update.topic, self.topic_ids.get(update.topic, [])
        if update.topic_id and update.topic_id not in known_ids:
            self.topic_ids = self.topic_ids | {topic: [*known_ids, update.topic_id]}
        if update.offsets is not None:
            self.offsets = {
                source: offset for source, offset in self.offsets.items() if source[0] != topic
            } | {(topic, partition): offset for partition, offset in update.offsets.items()}
            # This rejects the blocks that were read before the update.
            self.config_position = self.position

    def _apply_config(self, command: Configure, engine: Engine) -> None:
        # A threshold set by command stays in effect until the config's threshold is edited.
        threshold = command.shared_config.settings.threshold
        active_threshold = self.engine.get_statistics().policy
        is_edited = not is_same_threshold(threshold, self.shared_config.settings.threshold)
        is_rebuilt = engine is not self.engine
        self.shared_config, self.engine = command.shared_config, engine
        if not is_edited and self._is_usable(active_threshold):
            threshold = active_threshold
        if not is_same_threshold(engine.get_statistics().policy, threshold):
            engine.set_threshold(threshold)
        settings = command.shared_config.settings
        if not has_same_rules(engine.settings, settings):
            engine.set_rules(settings.rules, settings.lists)
            # Blocks hold the operands of the rules that they were decoded with.
            self.config_position = self.position
        if is_rebuilt:
            self.config_position = self.lineage = self.position
            has_labels_topic = self.shared_config.kafka["labels"]
            engine.set_label_watermark(-math.inf if has_labels_topic else math.inf)
        for topic, partition, offset in command.initial_offsets:
            self.offsets.setdefault((topic, partition), offset)
