"""Fits a model to a whole file at once, over the features that the daemon would have seen."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.engine import Engine
from streamlogit.errors import InputError
from streamlogit.offline.event_stream import EventStream, StreamBatch
from streamlogit.offline.training.lbfgs import FeatureMatrix, Penalty, Targets, minimize_cost
from streamlogit.offline.training.penalty import MIN_COMMON_COUNT, choose_penalty
from streamlogit.storage.scratch import ScratchFile

TOLERANCE = 1e-8
TRIAL_CLASS_COUNT = 3
RARE_FEATURES_NOTE = (
    f"Features in fewer than {MIN_COMMON_COUNT} rows got a heavier penalty than l2, which did"
    " better on held-out rows. Setting model.l2 gives all the same one."
)


class Fit(NamedTuple):
    engine: Engine
    weight_count: int
    cost: float  # J, with the penalty; for one-vs-all, the mean over the classifiers
    l2: float
    iteration_count: int
    notes: list[str]

    def format_metrics(self) -> list[tuple[str, str]]:
        is_chosen = self.engine.settings.model.l2 is None
        return [
            ("Cost J", f"{self.cost:#.4g}"),
            ("l2, chosen" if is_chosen else "l2", f"{self.l2:.3g}"),
            ("Weights", f"{self.weight_count:,}"),
            ("Iterations", f"{self.iteration_count:,}"),
        ]


class _TrainingSet(NamedTuple):
    engine: Engine
    matrix: FeatureMatrix
    labels: NDArray[np.int8]  # the negative label for a silent row
    exposures: NDArray[np.float64]  # see `Targets`
    is_example: NDArray[np.bool_]  # False for a row that the engine will count when it expires

    def get_targets(self, label: int) -> Targets:
        """Return the targets of the classifier of `label` against the rest."""
        return Targets((self.labels == label).astype(np.int8), self.exposures)


def fit_model(stream: EventStream) -> Fit:
    """Fit the weights to all of `stream` at once. The engine also has its profiles and events."""
    settings = stream.settings
    rows = stream.run(lambda batches: _read_training_set(stream, batches))
    matrix, names = rows.matrix, settings.model.classes or ("negative", "positive")
    counts = np.bincount(rows.labels[rows.exposures > 0], minlength=len(names))
    _require_two_classes(counts, names, settings)
    outputs = list(range(len(names))) if settings.model.classes else [1]
    row_count = int(counts.sum())
    notes = [f'No row is of class "{names[label]}".' for label in np.flatnonzero(counts == 0)]
    thetas, curvatures, cost, iteration_count = [], [], 0.0, 0

    # BLAS threads do not speed up vector operations, and slow them greatly on a busy machine.
    with (
        threadpool_limits(1),
        tqdm(desc="fitting", unit=" steps", leave=False, disable=None) as bar,
    ):
        if settings.model.l2 is None:
            largest = sorted(outputs, key=lambda label: -counts[label])[:TRIAL_CLASS_COUNT]
            problems = [rows.get_targets(label) for label in largest]
            penalty = choose_penalty(matrix, problems, bool(settings.events.time), bar.update)
            notes += [] if penalty.factors is None else [RARE_FEATURES_NOTE]
        else:
            penalty = Penalty(settings.model.l2 * row_count)
        slots = np.flatnonzero(matrix.count_occurrences())
        for label in outputs:
            targets = rows.get_targets(label)
            solution = minimize_cost(matrix, targets, penalty, TOLERANCE, bar.update)
            thetas.append(solution.theta[slots])
            curvatures.append(matrix.compute_moments(targets, solution.theta)[1][slots])
            cost += solution.cost / row_count / len(outputs)
            iteration_count += solution.iteration_count
            subject = f'Class "{names[label]}"' if settings.model.classes else "The data"
            # One misclassified row alone would cost more than ln 2.
            if counts[label] and not penalty.strength and solution.cost < math.log(2):
                notes.append(
                    f"{subject} is separable, so the cost has no minimum and scores are too"
                    " certain. Set model.l2 above 0, and check that no feature leaks the label."
                )
            elif not solution.has_converged:
                notes.append(
                    f"{subject} did not converge in {solution.iteration_count} iterations, so these"
                    " are not the best weights. A larger model.l2 converges sooner."
                )

    example_counts = np.bincount(rows.labels[rows.is_example], minlength=len(names))
    log_odds = matrix.compute_log_odds(solution.theta)
    theta, curvature = np.stack(thetas, 1), np.stack(curvatures, 1)
    rows.engine.load_fitted_weights(
        slots.astype(np.int32), theta, curvature, example_counts, log_odds
    )
    l2 = penalty.strength / row_count
    return Fit(rows.engine, len(slots) * len(outputs), cost, l2, iteration_count, notes)


def _read_training_set(stream: EventStream, batches: Iterator[StreamBatch]) -> _TrainingSet:
    """Run the engine over `batches`, and collect the features and the evidence for each row."""
    settings = stream.settings
    engine = Engine(settings, ScratchFile(None))
    designs, truths, inline_count = [], [np.empty(0, np.int8)], 0
    for batch in batches:
        if batch.labels is not None:
            engine.apply_labels(batch.labels)
        designs.append(engine.build_design_matrix(batch.events, label_delay=stream.label_delay))
        truths.append(batch.truth)
        inline_count += int(np.count_nonzero(batch.events.labels != NO_LABEL))
    labels, matrix = np.concatenate(truths), FeatureMatrix(designs, engine.slot_count)
    sequence_numbers = np.concatenate([np.empty(0, int), *(d.sequence_numbers for d in designs)])
    is_duplicate = sequence_numbers < 0
    counts_silence = settings.labels and settings.labels.unlabelled == "negative"
    # Where silence counts, the reports that are not yet due would be unmatched by any negatives.
    if not counts_silence or 2 * inline_count > len(labels):
        engine.flush_labels()
    exposures = np.zeros(len(labels))
    if counts_silence and len(labels):
        labels, exposures = (column[sequence_numbers] for column in engine.get_design_labels())
    is_labelled = labels != NO_LABEL
    exposures = np.where(is_labelled, 1.0, exposures) * ~is_duplicate
    has_expired = (
        sequence_numbers <= sequence_numbers.max(initial=0) - engine.get_statistics().waiting_events
    )
    labels = np.where(is_labelled, labels, settings.model.negative_label or 0).astype(np.int8)
    is_example = (exposures > 0) & (is_labelled | has_expired)
    return _TrainingSet(engine, matrix, labels, exposures, is_example)


def _require_two_classes(
    counts: NDArray[np.int64], names: tuple[str, ...], settings: Settings
) -> None:
    if not counts.any():
        raise InputError(f'nothing to fit: no row has a label in "{settings.events.label}"')
    if np.count_nonzero(counts) == 1:
        raise InputError(
            f"cannot fit one class: every labelled row is {names[counts.argmax()]}. If rows with no"
            ' label are legitimate, set labels.unlabelled = "negative" and events.time'
        )
