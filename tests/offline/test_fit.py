import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from streamlogit import Detector
from streamlogit.offline.simulation.simulator import simulate_payments
from streamlogit.offline.training import lbfgs
from tests.support.models import generate_circle_frame, generate_logistic_frame, run_on_file

BINNED = '[features]\nnumbers = ["x", "y"]\n'
LINEAR = BINNED + 'encoding = "linear"\n'
EXACT = LINEAR + "[model]\nl2 = 0.0\n"
CARDS = '[events]\ntime = "time"\n[features]\nentities = ["card"]\n'
PAYMENTS = """
[events]
time = "time"
amount = "amount"
[features]
numbers = ["amount", "distance", "attempts"]
categories = ["category", "channel"]
entities = ["card", "terminal"]
"""


@pytest.fixture
def run_fit(tmp_path):
    def fit_frame(frame, config, *options):
        assert (
            run_on_file(tmp_path, "fit", frame, config, "--out", tmp_path / "model", *options) == 0
        )
        return Detector.load(tmp_path / "model")

    return fit_frame


def create_payments(rows):
    simulated = simulate_payments(rows, shift=False)
    return pd.DataFrame(simulated.columns | {"label": 1 * simulated.fraud})


def create_single_class_cards():
    """Each card pays ten times in a minute, all fraud or all legitimate, and never again."""
    card = np.arange(3000) // 10
    label = np.random.default_rng(0).integers(2, size=300)[card]
    return pd.DataFrame({"time": 1.7e9 + 6 * np.arange(3000), "card": card, "label": label})


@pytest.mark.parametrize("l2", [0.0, 0.05])
def test_the_linear_fit_is_the_textbook_optimum(run_fit, capsys, l2):
    rows = generate_logistic_frame()
    rows["x"] = rows.x * 40 + 500
    numbers = rows[["x", "y"]]
    reference = LogisticRegression(alpha=len(rows) * l2, solver="newton-cholesky", tol=1e-10)
    expected = reference.fit(numbers, rows.label).predict_proba(numbers)[:, 1]
    scored = run_fit(rows, f"{LINEAR}[model]\nl2 = {l2}").score(rows)
    assert scored.score.to_numpy() == pytest.approx(expected, abs=1e-4)
    assert scored.ready.all()
    cost = log_loss(rows.label, expected) + l2 / 2 * (reference.coef_**2).sum()
    printed = capsys.readouterr().out
    assert re.search(rf"Cost J +{cost:.4f}", printed)
    assert re.search(rf"Log loss +{log_loss(rows.label, expected):.4f}", printed)


def test_bins_find_a_round_boundary_in_a_file_sorted_by_label(run_fit):
    fresh = generate_circle_frame(seed=1)
    scored = run_fit(generate_circle_frame().sort_values("label"), BINNED).score(fresh)
    assert (scored.flag == fresh.label).mean() > 0.88


def test_the_chosen_penalty_keeps_noise_from_being_learned(run_fit):
    rows = generate_logistic_frame(600).assign(label=np.random.default_rng(5).integers(2, size=600))
    assert run_fit(rows, BINNED).score(generate_logistic_frame(seed=1)).score.std() < 0.05


def test_one_against_the_rest_fits_a_classifier_for_each_class(run_fit, capsys):
    rows = generate_logistic_frame().assign(
        label=lambda r: np.where(r.x > 0.5, "a", np.where(r.y > 0, "b", "c"))
    )
    detector = run_fit(rows, LINEAR + '[model]\nclasses = ["a", "b", "c", "unseen"]')
    assert (detector.score(rows)["class"] == rows.label).mean() > 0.9
    assert 'No row is of class "unseen"' in capsys.readouterr().out


def test_separable_data_is_named(run_fit, capsys):
    rows = generate_logistic_frame().assign(label=lambda rows: 1 * (rows.x > 0))
    assert (run_fit(rows, EXACT).score(rows).flag == rows.label).all()
    assert "is separable" in capsys.readouterr().out
    run_fit(generate_logistic_frame(), EXACT)
    assert "separable" not in capsys.readouterr().out


def test_a_fit_that_runs_out_of_iterations_says_so(run_fit, capsys, monkeypatch):
    monkeypatch.setattr(lbfgs, "ROUND_ITERATIONS", 1)
    monkeypatch.setattr(lbfgs, "MAX_ITERATIONS", 1)
    run_fit(generate_logistic_frame(), EXACT)
    assert "did not converge" in capsys.readouterr().out


@pytest.mark.parametrize(("label", "cause"), [(1, "one class"), (None, "no row has a label")])
def test_a_file_without_two_classes_is_rejected(tmp_path, capsys, label, cause):
    model = tmp_path / "model"
    assert (
        run_on_file(
            tmp_path, "fit", generate_logistic_frame().assign(label=label), EXACT, "--out", model
        )
        == 2
    )
    assert cause in capsys.readouterr().err
    assert not model.exists()


@pytest.mark.parametrize("config", [EXACT, BINNED], ids=["linear", "binned"])
def test_the_first_online_steps_do_not_undo_a_fit(run_fit, config):
    detector, probe = run_fit(generate_logistic_frame(), config), generate_logistic_frame(seed=1)
    before = detector.score(probe).score
    for steps in (1, 10, 100):
        detector.decide(generate_logistic_frame(steps, seed=steps + 1))
        after = detector.score(probe).score
        assert 0 < (after - before).abs().mean() < 0.03
        assert log_loss(probe.label, after) < 1.02 * log_loss(probe.label, before)


def test_a_fit_carries_profiles_and_beats_a_cold_start(run_fit, tmp_path):
    rows = create_payments(24_000)
    past, future = rows[:20_000], rows[20_000:]
    warm = run_fit(past, PAYMENTS, "--label-delay", "2d")
    assert warm.stats().entities == past.card.nunique() + past.terminal.nunique()
    cold = Detector(tmp_path / "config.toml")
    warm_loss, cold_loss = (log_loss(future.label, d.decide(future).score) for d in (warm, cold))
    assert warm_loss < 0.7 * cold_loss


def test_profiles_know_only_the_labels_that_had_arrived(run_fit, capsys):
    def compute_cost(*options):
        run_fit(create_single_class_cards(), CARDS, *options)
        output = capsys.readouterr().out
        assert ("--label-delay" in output) != bool(options)
        return float(output.split()[2])

    assert compute_cost() < 0.2 < 0.6 < compute_cost("--label-delay", "10m")


def test_rows_that_may_still_be_reported_wait_in_the_model(run_fit):
    rows = create_payments(6000).assign(label=lambda rows: rows.label.map({1: "fraud"}))
    detector = run_fit(rows, PAYMENTS + '[labels]\nwait = "7d"\nunlabelled = "negative"')
    young = rows.time > rows.time.max() - 7 * 86400
    assert detector.stats().waiting_events == pytest.approx(young.sum(), rel=0.05)


@pytest.mark.parametrize("wait", ["7d", "90d"])
def test_a_fit_to_late_reports_is_calibrated(run_fit, tmp_path, wait):
    simulated = simulate_payments(40_000, days=20, shift=False)
    rows, end_time = pd.DataFrame(simulated.columns), simulated.columns["time"][-1]
    reports = pd.DataFrame({"id": rows.id, "label": 1, "time": simulated.chargeback_times})
    reports[reports.time <= end_time].to_csv(tmp_path / "labels.csv", index=False)
    config = '[events]\ntime = "time"\n[features]\ncategories = ["channel"]\n[model]\nl2 = 1e-6\n'
    config += f'[labels]\nwait = "{wait}"\nunlabelled = "negative"'
    detector = run_fit(rows, config, "--labels", tmp_path / "labels.csv")
    ratio = detector.score(rows).score.mean() / simulated.fraud.mean()
    # Under a wait that is longer than the file, reports may still come, as far as the fit knows.
    assert 0.9 < ratio < (1.1 if wait == "7d" else 1.6)


def test_a_warm_start_learns_no_row_of_the_fit_again(run_fit):
    rows = create_payments(6000)
    detector = run_fit(rows, PAYMENTS, "--label-delay", "7d")
    before = detector.stats()
    detector.decide(rows)
    detector.decide(rows.tail(300).assign(id=-1 - rows.id, time=rows.time + 86400, label=None))
    assert (before.examples_learned, detector.stats().model) == (6000, before.model)


def test_the_metrics_of_a_fit_use_profiles_that_include_the_labels(run_fit, capsys):
    run_fit(create_single_class_cards(), CARDS + "[model]\nl2 = 1e-6")
    printed = capsys.readouterr().out
    cost, loss = (float(re.search(rf"{name} +(\S+)", printed)[1]) for name in ("J", "Log loss"))
    assert loss == pytest.approx(cost, abs=0.001)


@pytest.mark.parametrize("policy", ["budget", "false_positive_rate"])
def test_a_fitted_model_has_found_its_moving_threshold(run_fit, policy):
    fresh = generate_logistic_frame(seed=1)
    detector = run_fit(
        generate_logistic_frame(), f'{EXACT}[threshold]\npolicy = "{policy}"\nvalue = 0.1'
    )
    flags = detector.score(fresh).flag
    counted = flags if policy == "budget" else flags[fresh.label == 0]
    assert counted.mean() == pytest.approx(0.1, abs=0.04)
