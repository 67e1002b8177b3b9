"""The engine: batches of events and labels in, decisions out.

Its results depend only on its settings and on the order of the rows and commands that it is given.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.mail import MAIL_KEYS
from streamlogit.config.model import ThresholdConfig
from streamlogit.config.rules import ListsConfig, RuleConfig
from streamlogit.engine.batch import (
    ALLOW,
    NO_LABEL,
    EventBatch,
    LabelBatch,
    create_empty_events,
    create_empty_labels,
)
from streamlogit.engine.features import entity_table
from streamlogit.engine.features.reasons import ReasonFormatter
from streamlogit.engine.labels import event_store, id_index, key_sample, label_buffer, label_status
from streamlogit.engine.labels.clock import resolve_times
from streamlogit.engine.labels.delay_distribution import create_distribution
from streamlogit.engine.labels.label_status import LabelStatus
from streamlogit.engine.labels.paged_buffer import BackingStore, InMemoryStore, PagedBuffer
from streamlogit.engine.model import guard, refit_schedule, tree_fitting, tree_sample
from streamlogit.engine.model.tree_validation import fit_validated_trees
from streamlogit.engine.pipeline import (
    design_matrix,
    persistence,
    rollback,
    scheduler,
    tree_training,
)
from streamlogit.engine.pipeline.array_names import GOOD_COPY, LATEST_COPY, REFIT_SAMPLE
from streamlogit.engine.pipeline.event_lookup import contains_event
from streamlogit.engine.pipeline.event_loop import (
    ScoringTask,
    create_task,
    process_events,
    process_labels,
)
from streamlogit.engine.pipeline.explanation import explain_event
from streamlogit.engine.pipeline.silence import restart_silence_clock
from streamlogit.engine.pipeline.state import EngineState, create_state
from streamlogit.engine.pipeline.statistics import read_statistics
from streamlogit.engine.pipeline.top_weights import get_top_weights
from streamlogit.engine.pipeline.tree_persistence import NamedArrays, export_sample, import_sample
from streamlogit.engine.pipeline.tree_training import Refit
from streamlogit.engine.policy.rule_set import RuleSet
from streamlogit.engine.policy.rules import parse_rules
from streamlogit.engine.policy.threshold import create_threshold
from streamlogit.engine.results import (
    DecisionBatch,
    DesignMatrix,
    EngineSnapshot,
    Explanation,
    Reason,
    Statistics,
    create_design_matrix,
)
from streamlogit.errors import InputError
from streamlogit.jit.rings import compute_capacity
from streamlogit.jit.struct_pointer import StructPointer, compile_unchecked
from streamlogit.jit.structs import Arena, copy_arrays, export_struct, import_struct


class Engine:
    def __init__(self, settings: Settings, memory: BackingStore | None = None) -> None:
        """Create an untrained engine. `memory` holds the stored events' rows; RAM by default."""
        self.settings = settings
        self.row_buffer = PagedBuffer(memory or InMemoryStore())
        self._formatter = ReasonFormatter(settings)
        self._guard_copies: dict[str, NamedArrays] = {}
        self._refit: Refit | None = None
        self._state = create_state(settings, self.row_buffer)
        self._pointer: Any = StructPointer(self._state)
        self.slot_count = len(self._state.model.weights)
        features = settings.features
        columns = (
            features.number_columns,
            features.categories,
            features.entities,
            features.text_columns,
        )
        self._column_counts = tuple(map(len, columns))
        self._rules = RuleSet(settings)
        self._install_rules()
        self._task_pointer = StructPointer(create_task(self._no_events, 0))

    @classmethod
    def restore(
        cls,
        snapshot: EngineSnapshot,
        rows: Iterable[bytes | memoryview],
        settings: Settings | None = None,
        memory: BackingStore | None = None,
    ) -> Self:
        """Return an engine that continues from `snapshot`, given the bytes of its stored `rows`.

        Under other `settings`, weights, profiles and stored events are matched by field name.
        """
        settings = settings or snapshot.settings
        rollback.require_compatible(snapshot.settings, settings)
        engine = cls(settings, memory)
        engine._set_state(persistence.import_state(snapshot, rows, settings, engine.row_buffer))
        engine._rules.import_arrays(snapshot.arrays, snapshot.settings, settings)
        engine._install_rules()
        if persistence.needs_silence_restart(snapshot, settings):
            restart_silence_clock(engine._pointer)
        for name in (GOOD_COPY, LATEST_COPY):
            copy = rollback.select_learned_state(snapshot.arrays, f"{name}.")
            if copy and persistence.has_same_model(snapshot.settings, settings):
                engine._guard_copies[name] = copy
        if engine._state.refit_schedule.is_pending:
            sample = tree_sample.create_sample(engine._state.tree_sample.values.shape[1])
            import_sample(sample, REFIT_SAMPLE, snapshot.arrays, snapshot.settings, settings)
            engine._refit = Refit(sample, settings.tree_count)
        return engine

    def begin_warm_start(self) -> None:
        """Prepare for a stream that may overlap the model's history, and is labelled otherwise."""
        if not self._state.delays.is_live:
            import_struct(self._state.delays, export_struct(create_distribution()))
        self._state.control.history_end_time = self._state.clock.now
        self._state.store.expired_events[key_sample.LAST_ANSWER_INDEX] = True

    def prepare_capture(self) -> Callable[[], Arena]:
        """Return a function, for another thread to call, whose result speeds up `capture`."""
        return functools.partial(Arena, persistence.count_large_array_bytes(self._state) * 9 // 8)

    def capture(self, arena: Arena | None = None) -> EngineSnapshot:
        arrays = persistence.export_state(self._state, (arena or Arena(0)).copy_arrays)
        arrays |= self._rules.export_arrays()
        for name, copy in self._guard_copies.items():
            arrays |= {f"{name}.{array_name}": array for array_name, array in copy.items()}
        if self._refit:
            arrays |= export_sample(self._refit.sample, REFIT_SAMPLE, copy_arrays)
        queue = self._state.store.queue
        return EngineSnapshot(
            self.settings, arrays, range(queue.start_position, queue.stop_position)
        )

    def warm_up(self) -> None:
        """Compile or load every kernel that a stream can need, so that none stalls it."""
        spare = Engine(self.settings)
        spare.decide(self._no_events)
        process_labels(spare._pointer, create_empty_labels(), 0)
        spare.explain("")
        spare.has_event("id")
        if self.settings.tree_count:
            tree_training.warm_up(spare._state, spare._pointer)
            tree_fitting.warm_up()
        no_times = self._no_events.times
        resolve_times(no_times, no_times, no_times)
        id_index.grow_id_index(spare._state.store.ids, 0, 0)
        Engine.restore(spare.capture(), ()).rollback(spare.capture())

    def decide(
        self, events: EventBatch, *, label_delay: float = 0.0, explain: bool = True
    ) -> DecisionBatch:
        """Score each event, then learn from its label after `label_delay` seconds."""
        return self.collect_decisions(self._run_task(events, label_delay, True), explain)

    def list_feature_names(self) -> list[str]:
        """Return the names of the columns of `decide_with_values`."""
        return self._formatter.source_names[1 : 1 + len(self._state.plan.tree_sources)]

    def decide_with_values(
        self, events: EventBatch, *, label_delay: float = 0.0, explain: bool = True
    ) -> tuple[DecisionBatch, NDArray[np.float32]]:
        """Decide `events`, and also return the values that each was scored with; NaN if missing."""
        task = self._run_task(events, label_delay, True, len(self._state.plan.tree_sources))
        return self.collect_decisions(task, explain), task.values

    def get_blocking_refit(self, events: EventBatch) -> Future[Any] | None:
        """Return the unfinished refit that `decide` may wait for during `events`, if any."""
        if not self._refit or self._refit.start().done() or self._state.control.is_frozen:
            return None
        state, times = self._state, np.empty(events.row_count)
        resolve_times(events.times, events.arrival_times, times)
        latest = np.fmax.reduce([*state.clock.recent_times, np.fmax.reduce(times, initial=0)])
        time = state.clock.elapsed + np.fmax(latest - state.clock.now, 0)
        event_count = state.counters.event_count + events.row_count
        is_due = refit_schedule.is_switch_due_python(state.refit_schedule, time, event_count)
        return self._refit.start() if is_due else None

    def score(self, events: EventBatch, *, explain: bool = True) -> DecisionBatch:
        """Score each event as if it were the next new one, and change nothing."""
        return self.collect_decisions(self._run_task(events, 0.0, False), explain)

    def create_reusable_scorer(
        self, events: EventBatch
    ) -> tuple[Callable[[bool], None], ScoringTask]:
        """Return a low-overhead function and its task, for a caller that refills `events`.

        The function takes `update_state`, and overwrites the task's outputs.
        """
        self._validate_events(events, 0.0)
        task = create_task(events, len(self.settings.model.classes))
        pointer = StructPointer(task)
        kernel = compile_unchecked(process_events, self._pointer, pointer, 0.0, True, 0)
        return functools.partial(self._run_kernel, kernel, pointer, 0.0), task

    def collect_decisions(self, task: ScoringTask, explain: bool = True) -> DecisionBatch:
        events, outputs = task.events, task.outputs
        reasons = {}
        if explain and np.count_nonzero(outputs.actions):
            needs_reasons = outputs.actions != ALLOW
            reasons = self._formatter.format_reasons(events, needs_reasons, outputs.causes)
        return DecisionBatch(*outputs[:7], reasons, *outputs[8:], self._rules.names)

    def has_event(self, event_id: str) -> bool:
        """Return whether the event with `event_id` is stored."""
        id_bytes = np.frombuffer(bytearray(event_id.encode()), np.uint8)
        return contains_event(self._pointer, id_bytes)

    def apply_labels(self, labels: LabelBatch) -> None:
        """Apply `labels` to stored events. One with a time waits for the clock to reach it."""
        if labels.row_count:
            self._require_labels_section()
        row_index, status = process_labels(self._pointer, labels, 0)
        while status:
            self._handle_status(status)
            row_index, status = process_labels(self._pointer, labels, row_index)

    def set_label_watermark(self, time: float) -> None:
        """Record that labels have been read only up to the event `time`. No event ages past it."""
        self._state.control.label_watermark = time
        self.decide(self._no_events)

    def set_threshold(self, threshold: ThresholdConfig) -> None:
        if threshold.policy == "cost" and not self.settings.events.amount:
            raise InputError("the cost policy needs events.amount")
        import_struct(self._state.threshold, export_struct(create_threshold(threshold)))

    def set_rules(self, rules: tuple[RuleConfig, ...], lists: ListsConfig) -> None:
        """Replace `rules` and `lists` in `settings`, under which later events must be parsed.

        Keys that `lists` adds or drops are added or removed. Those from `edit_list` stay.
        """
        settings = replace(self.settings, rules=rules, lists=lists)
        self._rules.apply_settings(settings)
        self.settings = settings
        self._install_rules()

    def edit_list(self, name: str, added: Sequence[str], removed: Sequence[str]) -> None:
        """Remove the keys `removed` from the list `name`, and then add `added`."""
        self._rules.edit_list(name, added, removed)
        self._install_rules()

    def get_list(self, name: str) -> list[str]:
        return self._rules.get_list(name).get_keys()

    def explain(self, event_id: str) -> Explanation | None:
        """Explain the newest stored event with `event_id`. Returns None if there is none."""
        return explain_event(self._state, self._pointer, self.settings, self._rules.names, event_id)

    def copy_threshold_from(self, other: Self) -> None:
        """Copy the threshold of `other`, with the histogram of a moving policy."""
        import_struct(self._state.threshold, export_struct(other._state.threshold))

    def freeze(self) -> None:
        self._state.control.is_frozen = True

    def resume(self) -> None:
        self._state.control.is_frozen = self._state.guard.state.is_tripped = False

    def rollback(self, earlier: EngineSnapshot) -> None:
        """Restore the learned state of `earlier`, and discard the labels that came since."""
        rollback.require_compatible(earlier.settings, self.settings)
        self._restore_learned_state(earlier.arrays, earlier.settings)

    def lock_weights(self) -> None:
        """Let labels reach only the profiles, until `load_fitted_weights`. This is not stored."""
        self._state.config.locks_weights = True

    def build_design_matrix(self, events: EventBatch, *, label_delay: float = 0.0) -> DesignMatrix:
        """Take in `events` as `decide` does, but return their features and lock the weights."""
        self._validate_events(events, label_delay)
        self.lock_weights()
        state, row_index = self._state, 0
        if (end := int(state.store.queue.end) + events.row_count) > len(state.expired_statuses):
            extra = LabelStatus.create_array(compute_capacity(end) - len(state.expired_statuses))
            statuses = copy_arrays(state.expired_statuses, extra)
            self._set_state(state._replace(expired_statuses=statuses))
        task = create_task(events, len(self.settings.model.classes))
        capacity = 64 * events.row_count + len(state.features.slots)
        design = create_design_matrix(events.row_count, capacity)
        while True:
            self._task_pointer.set_target(task._replace(design=design))
            arguments = self._pointer, self._task_pointer, float(label_delay), True, row_index
            row_index, status = process_events(*arguments)  # type: ignore[arg-type]
            if status == scheduler.DONE:
                used = slice(design.ends.max(initial=0))
                return design._replace(
                    slots=design.slots[used].copy(), values=design.values[used].copy()
                )
            if status == scheduler.DESIGN_IS_FULL:
                design = design._replace(
                    slots=np.tile(design.slots, 2), values=np.tile(design.values, 2)
                )
            self._handle_status(status)

    def flush_labels(self) -> None:
        """Apply every timed and delayed label now, while the weights are locked."""
        queue = self._state.store.queue
        while self._state.label_buffer.counts.timed_count or queue.next_delayed < queue.end:
            self._ensure_capacity()
            scheduler.flush_labels(self._pointer)

    def get_design_labels(self) -> tuple[NDArray[np.int8], NDArray[np.float64]]:
        """Return each design matrix row's label, or NO_LABEL, and its q, by sequence number."""
        state = self._state
        expired = state.expired_statuses[: state.store.queue.oldest]
        statuses = copy_arrays(expired, event_store.copy_statuses(state.store))
        labels = np.where(statuses["stage"] == label_status.UNLABELLED, NO_LABEL, statuses["label"])
        return labels.astype(np.int8), statuses["exposure"] * label_status.PROBABILITY_UNIT

    def load_fitted_weights(
        self,
        slots: NDArray[np.int32],
        theta: NDArray[np.float64],
        curvature: NDArray[np.float64],
        class_counts: NDArray[np.int64],
        log_odds: NDArray[np.float64],
    ) -> None:
        """Make a batch fit over `build_design_matrix`'s features the model, and add trees.

        `log_odds` are the fit's, for each row that is not a duplicate.
        """
        design_matrix.load_fitted_weights(self._state, slots, theta, curvature, class_counts)
        if self.settings.tree_count:
            fit_validated_trees(self._state.trees, self._collect_tree_sample(), log_odds)
            self._state.refit_schedule.minority_count = float(class_counts.min())
            self._state.refit_schedule.start_time = self._state.clock.elapsed
        self._set_state(self._state._replace(expired_statuses=LabelStatus.create_array(0)))
        self._mark_state_as_good()

    @property
    def clock(self) -> float:
        return float(self._state.clock.now)

    def get_statistics(self) -> Statistics:
        return read_statistics(self._state, self.settings, self._rules)

    def get_digest(self) -> int:
        """Return a running hash of every score and learning step."""
        return int(self._state.counters.digest)

    def get_top_weights(self, count: int, output: int = 0) -> list[Reason]:
        """Return the `count` largest weights of either sign, for the class with index `output`."""
        return get_top_weights(self._state, self._pointer, self._formatter, count, output)

    def _run_task(
        self, events: EventBatch, label_delay: float, update_state: bool, value_count: int = 0
    ) -> ScoringTask:
        self._validate_events(events, label_delay)
        task = create_task(events, len(self.settings.model.classes), value_count)
        self._task_pointer.set_target(task)
        self._run_kernel(process_events, self._task_pointer, float(label_delay), update_state)
        return task

    def _run_kernel(
        self, kernel: Any, task: StructPointer, label_delay: float, update_state: bool
    ) -> None:
        row_index, status = kernel(self._pointer, task, label_delay, update_state, 0)
        while status:
            self._handle_status(status)
            row_index, status = kernel(self._pointer, task, label_delay, update_state, row_index)

    def _validate_events(self, events: EventBatch, label_delay: float) -> None:
        """Check the shape of `events`, since kernels check no bounds."""
        tables = events.numbers, events.categories.starts, events.entities, events.texts.starts
        column_counts = tuple(table.shape[1] for table in tables)
        # A mail's keys follow its parts, except in a version 1 log.
        key_count = len(MAIL_KEYS) if self.settings.features.email else 0
        without_keys = (*column_counts[:-1], column_counts[-1] - key_count)
        if self._column_counts not in (column_counts, without_keys):
            raise ValueError(f"the batch has {column_counts} columns, not {self._column_counts}")
        actual, expected = events.rule_operands.shape[1], self._no_events.rule_operands.shape[1]
        if actual != expected:
            raise ValueError(f"the batch has {actual} rule operands, not {expected}")
        if label_delay > 0:
            self._require_labels_section()

    def _require_labels_section(self) -> None:
        if not self.settings.labels:
            raise InputError("late labels need a [labels] section in the config")

    def _set_state(self, state: EngineState) -> None:
        self._state = state
        self._pointer.set_target(state)

    def _install_rules(self) -> None:
        operand_count = len(parse_rules(self.settings).operands)
        self._no_events = create_empty_events(*self._column_counts)._replace(
            rule_operands=np.zeros((0, operand_count), np.int64)
        )
        self._set_state(self._state._replace(rules=self._rules.program))

    def _handle_status(self, status: int) -> None:
        state = self._state
        if status == scheduler.NEEDS_CAPACITY:
            self._ensure_capacity()
        elif status == scheduler.NEEDS_PAGE_RELEASE:
            event_store.release_pages(state.store, self.row_buffer)
        elif status == scheduler.GENERATION_ENDED:
            latest = rollback.copy_learned_state(state)
            good = self._guard_copies.get(LATEST_COPY, latest)
            self._guard_copies = {GOOD_COPY: good, LATEST_COPY: latest}
            state.guard.state.has_good_state = good is not latest
            byte_count = sum(array.nbytes for array in latest.values())
            counts = state.counters.example_count, state.class_counts.silent_count
            guard.begin_generation(state.guard, int(max(counts)), byte_count)
        elif status == scheduler.REFIT_STARTED:
            self._refit = Refit(self._collect_tree_sample(), self.settings.tree_count)
            self._refit.start()
        elif status == scheduler.REFIT_IS_DUE and self._refit:
            tree_training.finish_refit(state, self._refit)
            self._refit = None
        elif status == scheduler.GUARD_TRIPPED:
            self._restore_learned_state(self._guard_copies[GOOD_COPY], self.settings)
            state.control.is_frozen = state.guard.state.is_tripped = True
            state.guard.state.trip_count += 1

    def _collect_tree_sample(self) -> tree_sample.TreeSample:
        return tree_training.collect_sample(self._state, self._pointer, self.row_buffer)

    def _ensure_capacity(self) -> None:
        state, layout = self._state, self._state.plan.layout
        row_size = int(layout.max_row_size)
        if 0 < state.tree_sample.header.row_count == len(state.tree_sample.entries):
            tree_sample.thin_sample(state.tree_sample)
        self._set_state(
            state._replace(
                entities=entity_table.ensure_capacity(state.entities, int(layout.max_new_profiles)),
                label_buffer=label_buffer.ensure_capacity(state.label_buffer),
                store=event_store.ensure_capacity(state.store, self.row_buffer, row_size),
            )
        )

    def _restore_learned_state(self, arrays: NamedArrays, settings: Settings) -> None:
        self._set_state(rollback.roll_back(self._state, self.settings, arrays, settings))
        self._refit = None
        self._mark_state_as_good()

    def _mark_state_as_good(self) -> None:
        guard_state = self._state.guard.state
        if guard_state.is_enabled:
            copy = rollback.copy_learned_state(self._state)
            self._guard_copies = {GOOD_COPY: copy, LATEST_COPY: copy}
            guard_state.has_good_state = True
