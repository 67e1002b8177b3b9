"""Collects the trees' training sample, and runs their refits in a background thread."""

import threading
from concurrent.futures import Future

from streamlogit.engine.features.row import Row
from streamlogit.engine.labels.event_store import get_status, get_stored_row, release_pages
from streamlogit.engine.labels.label_status import (
    PROBABILITY_UNIT,
    UNLABELLED,
    LabelStatus,
    decode_score,
    has_label,
)
from streamlogit.engine.labels.paged_buffer import MAX_RESIDENT_PAGES, PagedBuffer
from streamlogit.engine.model import refit_schedule, tree_sample
from streamlogit.engine.model.tree_fitting import FittedTrees, fit_trees, install_trees
from streamlogit.engine.model.tree_sample import TreeSample
from streamlogit.engine.pipeline.state import EngineState
from streamlogit.jit.decorators import jit_inline, kernel


class Refit:
    """A fit of `tree_count` trees to `sample`, which must not change, in a thread of its own."""

    def __init__(self, sample: TreeSample, tree_count: int) -> None:
        self.sample = sample
        self._tree_count = tree_count
        self._future: Future[FittedTrees | None] | None = None

    def start(self) -> Future[FittedTrees | None]:
        """Start the fit unless it has started already, and return its future result."""
        if self._future is None:
            self._future = Future()
            self._future.set_running_or_notify_cancel()
            threading.Thread(target=self._run_fit, args=[self._future], name="refit").start()
        return self._future

    def _run_fit(self, future: Future[FittedTrees | None]) -> None:
        try:
            future.set_result(fit_trees(self.sample, self._tree_count))
        except Exception as error:
            future.set_exception(error)


def collect_sample(state: EngineState, pointer: EngineState, row_buffer: PagedBuffer) -> TreeSample:
    """Return a new sample of the expired and the stored events. `pointer` is for kernels."""
    sample, queue = tree_sample.copy_sample(state.tree_sample), state.store.queue
    sequence_number = int(queue.oldest if state.config.waits_for_labels else queue.end)
    while sequence_number < queue.end:
        if sample.header.row_count == len(sample.entries):
            tree_sample.thin_sample(sample)
        sequence_number = _sample_stored_events(pointer, sample, sequence_number)
        if state.store.paging.resident_count > MAX_RESIDENT_PAGES:
            release_pages(state.store, row_buffer)
    return sample


def finish_refit(state: EngineState, refit: Refit) -> None:
    """Wait for `refit`, and make its trees the model's."""
    state.refit_schedule.is_pending = False
    if trees := refit.start().result():
        install_trees(state.trees, trees)
        state.counters.model_version += 1


def warm_up(state: EngineState, pointer: EngineState) -> None:
    _sample_stored_events(pointer, state.tree_sample, int(state.store.queue.end))


@jit_inline
def _offer_event(sample: TreeSample, status: LabelStatus, sequence_number: int) -> bool:
    exposure = status.exposure * PROBABILITY_UNIT * (status.stage == UNLABELLED) + has_label(status)
    is_positive, score = has_label(status) and status.label == 1, decode_score(status.score_level)
    return tree_sample.offer_event(sample, sequence_number, is_positive, exposure, score)


@jit_inline
def sample_final_event(
    state: EngineState, row: Row, status: LabelStatus, sequence_number: int
) -> None:
    """Offer an event whose `status` can no longer change to the trees' sample."""
    sample = state.tree_sample
    is_sampling = len(sample.entries) > 0 and not state.control.is_frozen and row.body_size > 0
    if is_sampling and _offer_event(sample, status, sequence_number):
        state.class_counts.sampled_end = sequence_number + 1
        tree_sample.add_values(sample, row.values[state.plan.layout.first_number :])


@kernel
def _sample_stored_events(state: EngineState, sample: TreeSample, sequence_number: int) -> int:
    """Offer stored events to `sample` from `sequence_number` on. Return where that stopped."""
    store = state.store
    while sequence_number < store.queue.end and not tree_sample.is_sample_full(sample):
        if _offer_event(sample, get_status(store, sequence_number), sequence_number):
            row = get_stored_row(store, sequence_number)
            if row.body_size:
                tree_sample.add_values(sample, row.values[state.plan.layout.first_number :])
            if store.paging.resident_count > MAX_RESIDENT_PAGES:
                return sequence_number + 1
        sequence_number += 1
    return sequence_number


@jit_inline
def begin_refit_if_due(state: EngineState) -> bool:
    """Return whether a refit starts now, and if so record it in the schedule."""
    counts, schedule, time = state.class_counts, state.refit_schedule, state.clock.elapsed
    negative_count = max(float(counts.example_counts[0]), counts.silent_count)
    minority_count = min(float(counts.example_counts[1]), negative_count) - schedule.unsampled_count
    is_due = counts.is_ready and refit_schedule.is_start_due(schedule, minority_count, time)
    if is_due:
        refit_schedule.record_start(schedule, minority_count, time, state.counters.event_count)
    return is_due
