import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from streamlogit.offline.backtest.ranking import RankingMetrics


@pytest.mark.parametrize("run_bytes", [4000, 1 << 20])
@pytest.mark.parametrize("digits", [0, 2, 17])
def test_areas_are_exact_with_ties_and_across_runs(run_bytes, digits):
    rng = np.random.default_rng(digits)
    scores = rng.random(5000).round(digits)
    positive = rng.random(5000) < 0.05 + scores / 3
    ranking = RankingMetrics(run_bytes)
    for rows in np.array_split(np.arange(5000), 17):
        ranking.add_scores(scores[rows], positive[rows])
    expected = roc_auc_score(positive, scores), average_precision_score(positive, scores)
    assert ranking.compute_areas() == pytest.approx(expected, abs=1e-12)


def test_areas_are_nan_for_one_class():
    ranking = RankingMetrics()
    ranking.add_scores(np.array([0.1, 0.2]), np.array([True, True]))
    assert np.isnan(ranking.compute_areas()).all()
