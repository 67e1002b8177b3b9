from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamlogit.offline.event_stream import EventStream
from streamlogit.offline.row_order import LabelOrderDetector
from tests.support.backtests import ROWS, UNLABELLED, create_late_labels, parse_metrics
from tests.support.files import START, create_settings, read_batches, write_file

NOISE_CONFIG = 'name = "t"\n[features]\nnumbers = ["x"]\n'


def generate_noise(labels, **columns):
    values = np.random.default_rng(0).normal(size=len(labels))
    return [
        {"id": index, "x": values[index], "label": label}
        | {k: v[index] for k, v in columns.items()}
        for index, label in enumerate(labels)
    ]


@pytest.mark.parametrize("labels", [[1] * 1000 + [0] * 1000, ([0] * 700 + [1] * 300) * 2])
def test_file_sorted_by_label_is_shuffled(run_replay, labels):
    rows = generate_noise(labels)
    decisions, summary = run_replay(rows, base_config=NOISE_CONFIG)
    assert "shuffled with a fixed seed" in summary
    assert parse_metrics(summary)["AUC"] == pytest.approx(0.5, abs=0.05)
    assert decisions["id"] == [str(row["id"]) for row in rows]
    assert run_replay(rows, base_config=NOISE_CONFIG)[0] == decisions
    assert "With --keep-order, that leaks" in run_replay(rows, "--keep-order", "", NOISE_CONFIG)[1]


def test_rows_sorted_by_label_within_each_day_are_shuffled_within_it(run_replay):
    days = [START + timedelta(days=index // 400) for index in range(2000)]
    rows = generate_noise(([0] * 250 + [1] * 150) * 5, day=days)
    decisions, summary = run_replay(rows, "", '[events]\ntime = "day"', NOISE_CONFIG)
    assert "with equal times are sorted by label" in summary
    assert parse_metrics(summary)["AUC"] < 0.55
    versions = np.reshape(decisions["model"], (5, 400))
    assert (versions[:-1].max(axis=1) <= versions[1:].min(axis=1)).all()


def test_bursts_of_fraud_keep_their_order(tmp_path):
    labels = np.repeat(np.random.default_rng(0).random(1000) < 0.05, 3).astype(int)
    settings = create_settings(events={}, features={"numbers": ["x"]})
    stream = EventStream(write_file(tmp_path / "a.csv", generate_noise(labels)), settings)
    read_batches(stream)
    assert not stream.reordered


@given(st.integers(1, 300), st.integers(20, 300), st.booleans())
def test_detection_is_independent_of_batch_size(batch_size, group_size, is_sorted):
    times = (np.arange(600) // group_size).astype(float)
    labels = np.random.default_rng(0).integers(2, size=600).astype(np.int8)
    labels = labels[np.lexsort((labels, times))] if is_sorted else labels
    detector = LabelOrderDetector(2)
    for start in range(0, 600, batch_size):
        detector.add_labels(times[start : start + batch_size], labels[start : start + batch_size])
    assert detector.is_sorted_by_label() == is_sorted


def test_rows_dated_months_ahead_keep_position_and_release_no_labels(directory, monkeypatch):
    monkeypatch.setattr("streamlogit.offline.files.disk_sort.BATCH_BYTES", 20_000)
    rows = [
        row | {"time": row["time"] + timedelta(days=150 * (index % 400 == 7))}
        for index, row in enumerate(UNLABELLED)
    ]
    labels = write_file(directory / "labels.csv", create_late_labels(ROWS, days=2))
    stream = EventStream(write_file(directory / "a.csv", rows), create_settings(), labels=labels)
    *batches, last = read_batches(stream)
    assert np.concatenate([batch.positions for batch in (*batches, last)]).tolist() == [
        *range(4000)
    ]
    assert batches
    for batch in batches:
        latest = ROWS[batch.positions[-1]]["time"].timestamp()
        assert batch.labels is None or batch.labels.times.max() <= latest
    assert "far past the rest: 10." in "".join(stream.notes)
