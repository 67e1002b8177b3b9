"""Tests of which events the metrics cover, and of the summary's warnings."""

import re
from datetime import timedelta

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics

from streamlogit.offline.backtest.estimates import estimate_average_precision, estimate_proportion
from tests.support.backtests import ROWS, UNLABELLED, create_late_labels, parse_metrics
from tests.support.files import CONFIG, write_file

LABELS = np.array([row["label"] for row in ROWS])
TIMES = np.array([f"{row['time']:%F %T}" for row in ROWS])
ASSUME_NEGATIVE = '[labels]\nwait = "8d"\nunlabelled = "negative"\nflags_block = false\n'
ACTION_CONFIG = CONFIG.replace("[features]", 'action = "taken"\n[features]')


def write_truncated_reports(directory):
    """Write the positive labels, 1 to 8 days late, that had arrived by the last event."""
    delays = np.random.default_rng(0).uniform(1, 8, len(ROWS))
    reports = [create_late_labels([row], days=d)[0] for row, d in zip(ROWS, delays, strict=True)]
    arrived = [row for row in reports if row["label"] and row["time"] <= ROWS[-1]["time"]]
    write_file(directory / "labels.csv", arrived)


@pytest.mark.parametrize("outlier_count", [0, 8])
def test_metrics_exclude_events_whose_labels_were_not_due(run_replay, directory, outlier_count):
    write_truncated_reports(directory)
    outliers = [
        row | {"id": f"x{index}", "time": row["time"] + timedelta(days=200)}
        for index, row in enumerate(UNLABELLED[:outlier_count])
    ]
    decisions, summary = run_replay(UNLABELLED + outliers, "--labels labels.csv", ASSUME_NEGATIVE)
    start, end = re.search(r"from (.{19}) to (.{19}) UTC", summary).groups()
    covered = (start <= TIMES) & (end >= TIMES)
    labels, flags = LABELS[covered], np.array(decisions["flag"][: len(ROWS)])[covered]
    assert "2026-03-22" < end < "2026-03-24"
    assert "whose labels were not yet due" in summary
    actual = parse_metrics(summary)
    assert actual["Evaluated"] == covered.sum()
    assert actual["Precision"] == pytest.approx(metrics.precision_score(labels, flags), abs=0.01)
    assert actual["Recall"] == pytest.approx(metrics.recall_score(labels, flags), abs=0.01)


def test_duplicates_are_written_but_counted_once(run_replay):
    expected = parse_metrics(run_replay(ROWS)[1])
    rows = [copy for index, row in enumerate(ROWS) for copy in [row] * (1 + (index % 10 == 0))]
    decisions, summary = run_replay(rows)
    assert (len(decisions["id"]), sum(decisions["duplicate"])) == (4400, 400)
    assert parse_metrics(summary) == expected | {"Duplicates": 400}


def test_fully_labelled_file_has_no_immature_events(run_replay):
    decisions, summary = run_replay(ROWS, "--label-delay 2d", ASSUME_NEGATIVE)
    assert parse_metrics(summary)["Evaluated"] == sum(decisions["ready"])


def test_file_shorter_than_wait_is_evaluated_with_warning(run_replay):
    rows = [row | {"label": row["label"] or ""} for row in ROWS]
    summary = run_replay(rows, config=ASSUME_NEGATIVE.replace("8d", "90d"))[1]
    assert "Too few events are old enough" in summary
    assert "AUC" in parse_metrics(summary)


@pytest.mark.parametrize("source", ["events", "label file"])
def test_precision_of_blocked_unlabelled_events_is_unknown(run_replay, directory, source):
    risky = [row["country"] == "NA" and row["amount"] > 400 for row in ROWS]
    # From row 500 on, risky payments are blocked, and only a few frauds among them are confirmed.
    blocked = np.array(risky) & (np.arange(len(ROWS)) >= 500)
    is_unlabelled = blocked & ((LABELS == 0) | (np.arange(len(ROWS)) % 5 > 0))
    feedback = [
        {"id": row["id"], "label": "" if hidden else row["label"], "taken": "block" * bool(block)}
        for row, block, hidden in zip(ROWS, blocked, is_unlabelled, strict=True)
    ]
    if source == "events":
        rows, options = [row | extra for row, extra in zip(ROWS, feedback, strict=True)], ""
    else:
        write_file(directory / "labels.csv", feedback)
        rows, options = [row | {"taken": ""} for row in UNLABELLED], "--labels labels.csv"
    decisions, summary = run_replay(
        rows, f"{options} --report r.html", ASSUME_NEGATIVE, ACTION_CONFIG
    )
    low, high = map(float, re.search(r"Precision +unknown  \((\S+) to (\S+)\)", summary).groups())
    assert low < metrics.precision_score(LABELS, decisions["flag"]) < high
    assert parse_metrics(summary)["Labelled"] == (~is_unlabelled).sum()
    assert "<span>unknown <small>" in (directory / "r.html").read_text()


def test_label_file_may_have_only_actions(run_replay, directory):
    actions = [{"id": row["id"], "action": "block", "time": row["time"]} for row in ROWS[:100]]
    write_file(directory / "actions.csv", actions)
    rows = [row | {"label": ""} for row in ROWS[:100]] + ROWS[100:]
    summary = run_replay(rows, "--labels actions.csv", ASSUME_NEGATIVE)[1]
    assert parse_metrics(summary)["Labelled"] == len(ROWS) - 100
    assert 'actions.csv has no labels in a column "label"' in summary


def test_late_labels_in_production_require_label_delay(run_replay, run_command, directory):
    assert "assumed to be known right after its event" in run_replay(ROWS, "--report r.html")[1]
    assert "assumed to be known right after" in (directory / "r.html").read_text()
    assert "assumed to be known" not in run_replay(ROWS, "--label-delay 1d")[1]
    run_replay(ROWS, "--label-delay 0", ASSUME_NEGATIVE + '[kafka]\nlabels = "reports"')
    assert "pass --label-delay" in run_command("replay in.csv -c c.toml", status=2)


@pytest.mark.parametrize(
    ("kind", "create_value"),
    [
        ("numbers", lambda label, rng: rng.normal(6 * label)),
        ("categories", lambda label, rng: f"{'ab'[label]}{rng.integers(9)}"),
        ("entities", lambda label, rng: f"{'ab'[label]}{rng.integers(30)}"),
        ("text", lambda label, rng: f"call {rng.integers(999)} {'disputed' * label}"),
    ],
)
def test_summary_names_leaking_field(run_replay, kind, create_value):
    rng = np.random.default_rng(0)
    rows = [row | {"extra": create_value(row["label"], rng)} for row in ROWS]
    config = f'name = "t"\n[features]\n{kind} = ["amount", "extra"]'
    assert 'Probable label leak: "extra".' in run_replay(rows, base_config=config)[1]


def test_perfect_model_of_several_fields_is_not_a_leak(run_replay):
    rows = [row | {"label": int(row["country"] == "NA" and row["amount"] > 400)} for row in ROWS]
    summary = run_replay(rows)[1]
    assert parse_metrics(summary)["AUC"] > 0.98
    assert "leak" not in summary


def test_summary_does_not_deny_flags_after_guard_rollback(run_replay):
    amounts = np.random.default_rng(0).integers(1, 100, 9000)
    rows = [{"amount": amount, "label": int(i >= 7000)} for i, amount in enumerate(amounts)]
    config = 'name = "t"\n[features]\nnumbers = ["amount"]'
    decisions, summary = run_replay(rows, "--keep-order", base_config=config)
    assert parse_metrics(summary)["Flagged"] == sum(decisions["flag"])
    assert ("flagged nothing" in summary) == (not any(decisions["ready"]))


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 7), (45, 60), (300, 300)])
def test_proportion_has_wilson_interval(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert estimate_proportion(success_count, trial_count)[1:] == pytest.approx(expected, abs=1e-4)


def test_average_precision_interval_covers_population_value():
    rng, labels = np.random.default_rng(0), np.arange(2000) < 100
    samples = rng.normal(2 * labels, size=(200, len(labels)))
    expected = metrics.average_precision_score(np.tile(labels, 200), samples.ravel())
    values = (metrics.average_precision_score(labels, scores) for scores in samples)
    intervals = [estimate_average_precision(value, 100) for value in values]
    assert 0.9 < np.mean([low <= expected <= high for _, low, high in intervals]) < 0.995
