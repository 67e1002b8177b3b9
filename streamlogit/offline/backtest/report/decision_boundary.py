"""Computes the decision boundary over the two most influential numbers, at a median event."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.batch import EventBatch
from streamlogit.engine.columns import take_rows
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import DecisionBatch
from streamlogit.offline.backtest.report.histogram import to_log_odds
from streamlogit.offline.backtest.sampler import StratifiedSampler

SAMPLE_ROW_COUNT = 1200
PROBE_COUNT = 64
GRID_SIZE = 120
LOG_AXIS_RATIO = 10.0  # maximum over median, above which a non-negative axis is logarithmic


class BoundaryAxis(NamedTuple):
    name: str
    grid: NDArray[np.float64]
    logarithmic: bool
    sample: NDArray[np.float64]


class DecisionBoundary(NamedTuple):
    """Scores on a grid. The arrays are indexed (y, x), and have one row if there is one axis."""

    axes: list[BoundaryAxis]
    labels: NDArray[np.int8]  # of the sampled events
    scores: NDArray[np.float64]
    thresholds: NDArray[np.float64]
    probabilities: NDArray[np.float64]


class BoundarySampler:
    """Keeps a reservoir sample of each class's numbers, and one event with a median score."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sampler = StratifiedSampler(SAMPLE_ROW_COUNT // max(2, len(settings.model.classes)))
        self._median_event: EventBatch | None = None
        self._max_batch_size = 0

    def add_decisions(self, events: EventBatch, decisions: DecisionBatch) -> None:
        if not self._settings.features.numbers:
            return
        self._max_batch_size = max(self._max_batch_size, events.row_count)
        if 4 * events.row_count >= self._max_batch_size:
            middle = events.row_count // 2
            self._median_event = take_rows(
                events, np.argpartition(decisions.scores, middle)[[middle]]
            )
        self._sampler.add_rows(events.labels, lambda indexes: [events.numbers[indexes]])

    def compute_boundary(self, engine: Engine) -> DecisionBoundary | None:
        """Score a grid with `engine`. Returns None if every sampled number is constant."""
        if self._median_event is None:
            return None
        values = [column[np.isfinite(column)] for column in self._sampler.columns[0].T]
        varying = [
            index for index, column in enumerate(values) if len(column) and np.ptp(column) > 0
        ]
        if not varying:
            return None
        influential = sorted(
            varying, key=lambda index: -self._measure_influence(engine, index, values[index])
        )[:2]
        columns = sorted(influential)
        axes = [self._build_axis(index, values[index]) for index in columns]
        x_values = {columns[0]: axes[0].grid}
        y_rows = [{columns[1]: np.full(GRID_SIZE, y)} for y in axes[1].grid] if axes[1:] else [{}]
        scored = [self._score_variants(engine, x_values | row) for row in y_rows]
        return DecisionBoundary(
            axes,
            self._sampler.labels,
            np.stack([row.scores for row in scored]),
            np.stack([row.thresholds for row in scored]),
            np.stack([row.probabilities for row in scored]),
        )

    def _measure_influence(self, engine: Engine, column: int, values: NDArray[np.float64]) -> float:
        """Return the standard deviation of the log-odds as number `column` ranges over `values`."""
        probes = np.quantile(values, np.linspace(0.01, 0.99, PROBE_COUNT), method="nearest")
        scored = self._score_variants(engine, {column: probes})
        outputs = scored.probabilities if self._settings.model.classes else scored.scores
        return float(to_log_odds(outputs).std(axis=0).mean())

    def _build_axis(self, column: int, values: NDArray[np.float64]) -> BoundaryAxis:
        low, middle, high = np.quantile(values, [0.005, 0.5, 0.995])
        if low == high:
            low, high = values.min(), values.max()
        logarithmic = bool(low >= 0 and 0 < middle < high / LOG_AXIS_RATIO)
        if logarithmic:
            grid = np.geomspace(max(low, middle / 100) / 1.3, high * 1.3, GRID_SIZE)
        else:
            margin = (high - low) * 0.08
            grid = np.linspace(
                max(low - margin, 0) if low >= 0 else low - margin, high + margin, GRID_SIZE
            )
        name = self._settings.features.number_columns[column]
        return BoundaryAxis(name, grid, logarithmic, self._sampler.columns[0][:, column])

    def _score_variants(
        self, engine: Engine, overrides: dict[int, NDArray[np.float64]]
    ) -> DecisionBatch:
        assert self._median_event is not None
        events = take_rows(
            self._median_event, np.zeros(len(next(iter(overrides.values()))), np.intp)
        )
        events.times[:] = engine.clock
        for column, values in overrides.items():
            events.numbers[:, column] = values
            if self._settings.features.number_columns[column] == self._settings.events.amount:
                events.amounts[:] = values
        return engine.score(events, explain=False)
