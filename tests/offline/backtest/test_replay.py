import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from streamlogit.offline.progress import open_progress_bar
from tests.support.backtests import ROWS, UNLABELLED, create_late_labels, parse_metrics
from tests.support.files import CONFIG, format_csv, generate_payments, write_file


@pytest.mark.parametrize("options", ["", "--label-delay 5d"])
def test_summary_matches_decisions_of_ready_model(run_replay, options):
    decisions, summary = run_replay(options=options)
    assert decisions["id"] == [row["id"] for row in ROWS]
    assert [reasons is not None for reasons in decisions["reasons"]] == decisions["flag"]
    ready = np.array(decisions["ready"])
    labels, amounts = (np.array([row[name] for row in ROWS])[ready] for name in ("label", "amount"))
    scores, flags = np.array(decisions["score"])[ready], np.array(decisions["flag"])[ready]
    assert metrics.roc_auc_score(labels, scores) > 0.85
    assert f"Excluded: {(~ready).sum():,} scored while the model was not ready" in summary
    assert parse_metrics(summary) == pytest.approx(
        {
            "Events": 4000,
            "Labelled": 4000,
            "Positive": sum(row["label"] for row in ROWS),
            "Flagged": flags.sum(),
            "Evaluated": ready.sum(),
            "AUC": metrics.roc_auc_score(labels, scores),
            "Average precision": metrics.average_precision_score(labels, scores),
            "Log loss": metrics.log_loss(labels, scores),
            "Threshold": 0.5,
            "Precision": metrics.precision_score(labels, flags),
            "Recall": metrics.recall_score(labels, flags),
            "Money caught": amounts[flags & (labels == 1)].sum(),
            "Money missed": amounts[~flags & (labels == 1)].sum(),
            "Money wrongly flagged": amounts[flags & (labels == 0)].sum(),
        },
        abs=1e-4,
    )


def test_output_formats_contain_same_scores(run_replay, run_command, directory):
    expected = run_replay()[0]["score"]
    for name in ("o.csv", "o.tsv", "o.csv.gz", "o.jsonl"):
        run_command(f"replay in.csv -c c.toml --out {name}")
        raw = (directory / name).read_bytes()
        lines = (gzip.decompress(raw) if name.endswith(".gz") else raw).decode().splitlines()
        table = csv.DictReader(lines, delimiter="\t" if name == "o.tsv" else ",")
        rows = list(map(json.loads, lines) if name == "o.jsonl" else table)
        assert [float(row["score"]) for row in rows] == expected
        assert rows[7]["id"] == "000007"


def test_csv_output_escapes_formulas(run_command, directory):
    ordinary = ["-5", "+4412345", "-Nx_3-a", "a=b", "a@example.com", "007"]
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0"]
    write_file(directory / "in.csv", [ROWS[0] | {"id": name} for name in ordinary + formulas])
    run_command("replay in.csv -c c.toml --out o.csv")
    written = [row["id"] for row in csv.DictReader((directory / "o.csv").read_text().splitlines())]
    assert written == ordinary + ["'" + formula for formula in formulas]


def test_failed_run_preserves_existing_output(run_command, directory):
    write_file(directory / "o.csv", "before")
    write_file(directory / "in.csv", [*ROWS, ROWS[-1] | {"amount": "lots"}])
    assert "line 4002" in run_command("replay in.csv -c c.toml --out o.csv --save m", status=2)
    assert (directory / "o.csv").read_text() == "before"
    assert {path.name for path in directory.iterdir()} == {"c.toml", "in.csv", "o.csv"}


@pytest.mark.parametrize(
    "options", ["--out in.csv", "--out link.csv", "--save c.toml", "--out o.csv --save o.csv"]
)
def test_output_cannot_overwrite_input_or_other_output(run_command, directory, options):
    (directory / "link.csv").symlink_to("in.csv")
    assert "cannot write" in run_command(f"replay in.csv -c c.toml {options}", status=2)
    assert (directory / "in.csv").read_text() == format_csv(ROWS)


@pytest.mark.parametrize("options", ["", "--label-delay 2d"])
def test_unsorted_rows_get_scores_of_sorted_file(run_replay, options):
    in_order, summary = run_replay(ROWS, options)
    assert "time order" not in summary
    order = [*range(2500), *random.Random(0).sample(range(2500, 4000), 1500)]
    shuffled, summary = run_replay([ROWS[index] for index in order], options)
    assert shuffled == {
        name: [column[index] for index in order] for name, column in in_order.items()
    }
    assert "not in time order" in summary
    assert parse_metrics(summary)["Events"] == 4000


def test_keep_order_is_rejected_only_with_late_labels(run_replay, run_command):
    decisions, _ = run_replay(ROWS[::-1], "--keep-order")
    assert decisions["model"] == sorted(decisions["model"])
    error = run_command("replay in.csv -c c.toml --keep-order --label-delay 1d", status=2)
    assert "line 3" in error


def test_pending_label_does_not_affect_scores(run_replay):
    flipped = ROWS[:3800] + [row | {"label": 1 - row["label"]} for row in ROWS[3800:]]
    assert run_replay(flipped, "--label-delay 2d")[0] == run_replay(ROWS, "--label-delay 2d")[0]
    assert run_replay(flipped)[0] != run_replay(ROWS)[0]


def test_label_file_delivers_labels_at_their_times(run_replay, directory):
    expected, summary = run_replay(ROWS, "--label-delay 2d")
    write_file(directory / "labels.csv", create_late_labels(ROWS, days=2)[::-1])
    decisions, file_summary = run_replay(UNLABELLED, "--labels labels.csv")
    assert decisions["score"] == expected["score"]
    assert parse_metrics(file_summary) == parse_metrics(summary)


def test_untimed_labels_are_treated_as_inline(run_replay, directory):
    rows = [{"ID": row["id"], "Label": row["label"]} for row in ROWS]
    write_file(
        directory / "labels.csv",
        [*rows, {"ID": "stranger", "Label": 1}, {"ID": "x", "Label": "n/a"}],
    )
    decisions, summary = run_replay(UNLABELLED, "--labels labels.csv --label-delay 2d")
    assert decisions["score"] == run_replay(ROWS, "--label-delay 2d")[0]["score"]
    assert "match no event: 1" in summary


def test_positive_only_label_file_requires_unlabelled_negative(run_replay, directory):
    write_file(
        directory / "labels.csv", create_late_labels([row for row in ROWS if row["label"]], days=1)
    )
    summary = run_replay(UNLABELLED, "--labels labels.csv")[1]
    assert "never became ready" in summary
    assert 'unlabelled = "negative"' in summary
    section = '[labels]\nwait = "2d"\nunlabelled = "negative"\nflags_block = false'
    assert parse_metrics(run_replay(UNLABELLED, "--labels labels.csv", section)[1])["AUC"] > 0.75


def test_label_delay_is_validated_against_config(run_replay, run_command, directory):
    run_replay(ROWS, "--label-delay 40d", '[labels]\nunlabelled = "ignore"')
    write_file(directory / "c.toml", CONFIG + '[labels]\nwait = "5d"')
    assert "labels.wait" in run_command("replay in.csv -c c.toml --label-delay 7d", status=2)
    write_file(directory / "c.toml", CONFIG.replace('time = "time"', ""))
    assert "events.time" in run_command("replay in.csv -c c.toml --label-delay 7d", status=2)


def test_empty_labels_are_ignored(run_replay):
    rows = [row | {"label": ""} if index % 2 else row for index, row in enumerate(ROWS)]
    assert parse_metrics(run_replay(rows)[1])["Labelled"] == 2000
    assert 'Nothing was learned: in.csv has no column "label"' in run_replay(UNLABELLED)[1]
    assumed = run_replay(UNLABELLED, config='[labels]\nwait = "1d"\nunlabelled = "negative"')[1]
    assert "Every event was assumed negative" in assumed


@pytest.mark.parametrize("options", ["", "--label-delay 2d"])
def test_saved_model_resumes_exactly(run_replay, options):
    expected = run_replay(ROWS, options)[0]["score"]
    first = run_replay(ROWS[:1700], f"{options} --save m")[0]["score"]
    assert first + run_replay(ROWS[1700:], f"{options} --model m --save m")[0]["score"] == expected


def test_score_does_not_modify_model(run_replay, run_command, directory):
    run_replay(ROWS, "--save m")
    before = (directory / "m").read_bytes()
    write_file(directory / "new.csv", [UNLABELLED[-1] | {"amount": 900, "country": "NA"}] * 1000)
    run_command("score new.csv --model m --out o.parquet")
    (score,) = set(pq.read_table("o.parquet")["score"].to_pylist())
    assert score > 0.5
    assert (directory / "m").read_bytes() == before


def test_empty_file_produces_empty_output(run_replay):
    decisions, summary = run_replay(",".join(ROWS[0]))
    assert (decisions["score"], parse_metrics(summary)["Events"]) == ([], 0)


def test_one_vs_all_reports_accuracy(run_replay):
    rows = [row | {"label": row["country"]} for row in ROWS]
    decisions, summary = run_replay(rows, config='[model]\nclasses = ["US", "DE", "NA"]')
    is_correct = np.array([row["label"] for row in rows]) == decisions["class"]
    accuracy = is_correct[decisions["ready"]].mean()
    assert parse_metrics(summary)["Accuracy"] == pytest.approx(accuracy, abs=1e-4)
    assert accuracy > 0.9


def test_summary_reports_guard_trip(run_replay):
    rows = generate_payments(30_000)
    rows[20_000:] = [row | {"label": 1 - row["label"]} for row in rows[20_000:]]
    assert "guard froze learning" in run_replay(rows)[1]


def test_inferred_config_runs_unedited(run_command, directory):
    write_file(directory / "c.toml", run_command("init in.csv"))
    assert parse_metrics(run_command("replay in.csv -c c.toml --label-delay 1d"))["AUC"] > 0.8


def test_progress_bar_requires_terminal():
    for terminal in (True, False):
        stream = io.StringIO()
        stream.isatty = lambda terminal=terminal: terminal
        with open_progress_bar(stream) as update_progress:
            update_progress(10, 0.5)
        assert ("%|" in stream.getvalue()) == terminal


def test_labels_after_last_event_are_saved_in_model(run_replay, directory):
    write_file(directory / "all.csv", create_late_labels(ROWS, days=2))
    write_file(directory / "first.csv", create_late_labels(ROWS[:2000], days=2))
    write_file(directory / "second.csv", create_late_labels(ROWS[2000:], days=2))
    expected = run_replay(UNLABELLED, "--labels all.csv")[0]["score"]
    run_replay(UNLABELLED[:2000], "--labels first.csv --save m")
    assert (
        run_replay(UNLABELLED[2000:], "--labels second.csv --model m")[0]["score"]
        == expected[2000:]
    )
