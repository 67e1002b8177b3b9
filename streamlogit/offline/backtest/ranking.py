"""Computes exact AUC and average precision in bounded memory."""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamlogit.offline.files.disk_sort import RUN_BYTES, DiskSort

ONE = np.uint64(1)


class RankingMetrics:
    def __init__(self, run_bytes: int = RUN_BYTES) -> None:
        self._sort = DiskSort(run_bytes)

    def add_scores(self, scores: NDArray[np.float64], positive: NDArray[np.bool_]) -> None:
        # Non-negative floats sort in the order of their bits, and the unused sign bit frees one bit
        # for the label. The bits are inverted so that the highest score sorts first.
        keys = ~scores.view(np.uint64) << ONE | positive
        self._sort.add_batch(pa.record_batch({"key": keys}))

    def compute_areas(self) -> tuple[float, float]:
        """Return AUC and average precision, with ties as one threshold. May be called only once."""
        auc = precision = row_count = positive_count = 0.0
        for row_totals, positive_totals in self._iterate_vertices():
            new_positives = np.diff(positive_totals, prepend=positive_count)
            new_negatives = np.diff(row_totals, prepend=row_count) - new_positives
            auc += float((new_negatives * (positive_totals - new_positives / 2)).sum())
            precision += float((new_positives * positive_totals / row_totals).sum())
            row_count, positive_count = float(row_totals[-1]), float(positive_totals[-1])
        if not 0 < positive_count < row_count:
            return math.nan, math.nan
        return auc / (positive_count * (row_count - positive_count)), precision / positive_count

    def _iterate_vertices(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Yield the cumulative row and positive counts at each vertex of the ROC curve."""
        row_count = positive_count = 0
        previous_key = None
        for batch in self._sort.read_sorted():
            keys = np.asarray(batch.column(0))
            positive_indexes = np.flatnonzero((keys & ONE).astype(np.bool_))
            # Vertices bound each positive's ties, and the last score, which may span batches.
            is_vertex = np.zeros(len(keys) + 1, np.bool_)
            is_vertex[keys.searchsorted(keys[np.append(positive_indexes, -1)] & ~ONE)] = True
            is_vertex[keys.searchsorted(keys[positive_indexes], "right")] = True
            is_vertex[0] = previous_key not in (None, keys[0] >> ONE)
            if len(indexes := np.flatnonzero(is_vertex[:-1])):
                yield row_count + indexes, positive_count + positive_indexes.searchsorted(indexes)
            row_count += len(keys)
            positive_count += len(positive_indexes)
            previous_key = keys[-1] >> ONE
        if row_count:
            yield np.array([row_count]), np.array([positive_count])
