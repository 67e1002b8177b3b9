"""All that the engine's kernels read and change, as one tree of arrays."""

import math
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.mail import MAIL_PARTS
from streamlogit.config.model import MAX_CLASSES, LabelsConfig
from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.features import entity_table
from streamlogit.engine.features.category_table import CategoryTable, create_category_table
from streamlogit.engine.features.entity_table import EntityTable, TableHeader
from streamlogit.engine.features.name_index import NAME_INDEX_SIZE, FeatureName
from streamlogit.engine.features.plan import (
    FeaturePlan,
    create_plan,
    get_max_feature_count,
    get_slot_count,
)
from streamlogit.engine.features.scales import Scale
from streamlogit.engine.features.vector import SparseVector, create_sparse_vector
from streamlogit.engine.labels.clock import Clock, create_clock
from streamlogit.engine.labels.delay_distribution import DelayDistribution, create_distribution
from streamlogit.engine.labels.event_store import MAX_EVENT_COUNT, EventStore, create_event_store
from streamlogit.engine.labels.label_buffer import (
    BufferCounts,
    BufferedLabel,
    LabelBuffer,
    create_label_buffer,
)
from streamlogit.engine.labels.label_status import LabelStatus
from streamlogit.engine.labels.paged_buffer import PagedBuffer
from streamlogit.engine.labels.report_memory import ReportMemory, create_report_memory
from streamlogit.engine.labels.silence_clock import SilenceClock
from streamlogit.engine.model.counters import Counters
from streamlogit.engine.model.guard import Guard, create_guard
from streamlogit.engine.model.logistic_regression import LogisticRegression, create_model
from streamlogit.engine.model.passage import Block, create_blocks
from streamlogit.engine.model.refit_schedule import RefitSchedule
from streamlogit.engine.model.tree_sample import TreeSample, create_sample
from streamlogit.engine.model.trees import TreeEnsemble, create_ensemble
from streamlogit.engine.policy.rules import RuleProgram, compile_rules
from streamlogit.engine.policy.threshold import Threshold, create_threshold
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import (
    Bool,
    Float64,
    Int64,
    Int64Array,
    Struct,
    StructArray,
    UInt8Array,
    stored_as,
)

KEY_RING_SIZE = 8
DUPLICATE_WINDOW_SIZE = 100_000  # events, where there is no [labels] section


class EngineConfig(Struct):
    """The settings that kernels read."""

    waits_for_labels: Bool
    wait: Float64
    max_stored_events: Int64
    negative_label: Int64  # of an event with no report; NO_LABEL if silence is ignored
    report_rate: Float64
    flags_block: Bool
    is_one_vs_all: Bool
    can_flag: Bool
    reads_mail: Bool
    body_group_index: Int64  # of the mail body's words
    locks_weights: Bool  # during a batch fit, labels reach only the profiles
    is_positive: Annotated[UInt8Array, MAX_CLASSES]  # by label: whether it is one to flag


class Control(Struct):
    """What operators and the daemon have set."""

    is_frozen: Bool = stored_as("frozen")
    label_watermark: Float64 = stored_as("labels_read_until")  # in event time
    history_end_time: Float64 = stored_as("history_end")  # of the last warm start


class ClassCounts(Struct):
    is_ready: Bool = stored_as("ready")
    example_counts: Annotated[Int64Array, MAX_CLASSES] = stored_as("examples")  # by label
    # Unlabelled events, each weighted by the fraction of its silence that has been learned.
    silent_count: Float64 = stored_as("silent")
    sampled_end: Int64 = stored_as("sampled_end")  # after the newest event in the trees' sample
    # False until the first step, so that a version 1 model scores as it did when it is loaded.
    selects_passages: Bool = stored_as("selects_passages")


class EngineState(NamedTuple):
    config: EngineConfig
    plan: FeaturePlan
    control: Control
    clock: Clock
    entities: EntityTable
    categories: CategoryTable
    scales: StructArray[Scale]
    model: LogisticRegression
    trees: TreeEnsemble
    tree_sample: TreeSample
    refit_schedule: RefitSchedule
    class_counts: ClassCounts
    threshold: Threshold
    rules: RuleProgram
    store: EventStore
    label_buffer: LabelBuffer
    delays: DelayDistribution
    silence: SilenceClock
    guard: Guard
    reports: ReportMemory
    names: StructArray[FeatureName]
    counters: Counters
    missing_counts: NDArray[np.int64]  # numbers, then entities, categories and texts
    # During a batch fit, the last status of each expired event, by sequence number.
    expired_statuses: StructArray[LabelStatus]
    # Scratch space for the current row.
    key_ring: NDArray[np.uint64]  # the hashes of the next rows: each category's, then the id's
    row_bytes: NDArray[np.uint8]
    unstored_status: LabelStatus
    features: SparseVector
    passage_blocks: StructArray[Block]
    contributions: NDArray[np.float64]  # by source, then by byte of the row; zero between rows


def create_state(settings: Settings, row_buffer: PagedBuffer) -> EngineState:
    plan, slot_count, config = (
        create_plan(settings),
        get_slot_count(settings),
        _create_config(settings),
    )
    layout, max_feature_count = plan.layout, get_max_feature_count(plan)
    control, header = Control.create(), TableHeader.create()
    control.label_watermark, control.history_end_time = math.inf, -math.inf
    header.max_count = settings.features.max_entities
    if settings.features.email:
        config.reads_mail = True
        text_groups = np.flatnonzero(plan.groups["is_text"])
        config.body_group_index = text_groups[3 * (MAIL_PARTS.index("body") - len(MAIL_PARTS))]
    no_labels = BufferedLabel.create_array(0)
    is_linear = settings.features.encoding == "linear"
    return EngineState(
        config=config,
        plan=plan,
        control=control,
        clock=create_clock(),
        entities=entity_table.create_entity_table(header, entity_table.create_profiles(0)),
        scales=Scale.create_array(layout.number_count if is_linear else 0),
        model=create_model(settings.model, slot_count, plan.groups, max_feature_count),
        categories=create_category_table(),
        trees=create_ensemble(settings.tree_count),
        tree_sample=create_sample(len(plan.tree_sources) if settings.tree_count else 0),
        refit_schedule=RefitSchedule.create(),
        class_counts=ClassCounts.create(),
        threshold=create_threshold(settings.threshold),
        rules=compile_rules(settings, [rule.name for rule in settings.rules]),
        store=create_event_store(row_buffer),
        label_buffer=create_label_buffer(BufferCounts.create(), no_labels, no_labels),
        delays=create_distribution(),
        silence=SilenceClock.create(),
        guard=create_guard(
            settings.model.guard and bool(config.can_flag), int(layout.max_row_size)
        ),
        reports=create_report_memory(bool(config.reads_mail)),
        passage_blocks=create_blocks(bool(config.reads_mail)),
        names=FeatureName.create_array(NAME_INDEX_SIZE),
        counters=Counters.create(),
        missing_counts=np.zeros(len(list_counted_fields(settings)), np.int64),
        expired_statuses=LabelStatus.create_array(0),
        key_ring=np.zeros((KEY_RING_SIZE, layout.category_count + 1), np.uint64),
        row_bytes=np.zeros(layout.max_row_size, np.uint8),
        unstored_status=LabelStatus.create(),
        features=create_sparse_vector(max_feature_count, len(plan.groups), slot_count),
        contributions=np.zeros(layout.first_text_source + layout.max_row_size),
    )


def list_counted_fields(settings: Settings) -> tuple[str, ...]:
    """Return the field of each element of `EngineState.missing_counts`."""
    features = settings.features
    return features.numbers + features.entities + features.categories + features.text_columns


def _create_config(settings: Settings) -> EngineConfig:
    config, model = EngineConfig.create(), settings.model
    labels = settings.labels or LabelsConfig()
    config.waits_for_labels, config.wait = bool(settings.labels), labels.wait_seconds
    config.max_stored_events = MAX_EVENT_COUNT if settings.labels else DUPLICATE_WINDOW_SIZE
    config.negative_label, config.report_rate = NO_LABEL, settings.report_rate
    if labels.unlabelled == "negative":
        config.negative_label, config.flags_block = model.negative_label or 0, labels.flags_block
    config.is_one_vs_all = bool(model.classes)
    config.is_positive[[model.classes.index(name) for name in model.flag_classes]] = True
    config.is_positive[1] |= not model.classes
    config.can_flag = bool(config.is_positive.any())
    return config


@jit_inline
def get_predicted_score(state: EngineState) -> float:
    """Return the probability, by the last prediction, that the event is one to flag."""
    probabilities = state.model.probabilities
    if not state.config.is_one_vs_all:
        return float(probabilities[0])
    positive, total = 0.0, 0.0
    for label in range(len(probabilities)):
        positive += probabilities[label] * state.config.is_positive[label]
        total += probabilities[label]
    return positive / total


@jit_inline
def get_label_horizon(state: EngineState) -> float:
    """Return the time, on the `elapsed` scale, up to which labels have been read."""
    unread_seconds = state.clock.now - state.control.label_watermark
    return state.clock.elapsed - unread_seconds if unread_seconds > 0 else state.clock.elapsed
