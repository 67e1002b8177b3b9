from collections import Counter

import pyarrow.parquet as pq
import pytest

from tests.support.backtests import ROWS


def replay_features(run_replay, rows, options=""):
    run_replay(rows, f"--features features.parquet {options}")
    return pq.read_table("features.parquet")


def test_table_has_the_values_at_scoring_time_in_input_order(run_replay):
    rows = ROWS[:1000]
    table = replay_features(run_replay, [*rows[::-1], rows[5]]).to_pydict()
    table = {name: column[::-1] for name, column in table.items()}
    for name in "id", "label", "country":
        assert table[name] == [row[name] for row in rows]
    assert table["amount"] == pytest.approx([row["amount"] for row in rows])
    assert table["time"] == [row["time"].timestamp() for row in rows]
    card_counts = Counter()
    for row, count in zip(rows, table["card.count"], strict=True):
        assert count == card_counts[row["card"]]
        card_counts[row["card"]] += 1


def test_no_value_depends_on_a_label_that_has_not_arrived(run_replay):
    rows = ROWS[:600]
    flipped = [row | {"label": 1 - row["label"]} for row in rows]
    for delay, is_equal in ("10d", True), ("1h", False):
        first, second = (
            replay_features(run_replay, part, f"--label-delay {delay}").drop_columns("label")
            for part in (rows, flipped)
        )
        assert first.equals(second) == is_equal


def test_path_must_be_a_parquet_file_of_its_own(run_command):
    command = "replay in.csv -c c.toml --out out.parquet --features"
    assert "must end in .parquet" in run_command(f"{command} features.csv", status=2)
    assert "also uses it" in run_command(f"{command} out.parquet", status=2)
