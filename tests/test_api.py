import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from streamlogit import Detector, InputError
from streamlogit.config import parse_config
from tests.support.models import generate_logistic_frame, run_on_file

CONFIG = {"name": "test", "features": {"numbers": ["x", "y"]}}
GUIDE = Path(__file__).parents[1] / "docs" / "python.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
ROWS = generate_logistic_frame(500)
DICTS = ROWS.to_dict("records")


def get_scores(decisions):
    return [decision.score for decision in decisions]


@pytest.mark.parametrize("number", range(3))
def test_the_guides_examples_run(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(EXAMPLES) == 3
    exec(EXAMPLES[number], {})


def test_every_interface_gives_the_scores_of_replay(tmp_path, monkeypatch):
    monkeypatch.setattr("streamlogit.api.BATCH_ROWS", 64)
    out = tmp_path / "out.parquet"
    run_on_file(tmp_path, "replay", ROWS, '[features]\nnumbers = ["x", "y"]', "--out", out)
    expected = list(pd.read_parquet(out).score)
    assert get_scores(map(Detector(tmp_path / "config.toml").decide, DICTS)) == expected
    assert get_scores(Detector(parse_config(CONFIG)).decide(iter(DICTS))) == expected
    for frame in (ROWS, pl.from_pandas(ROWS), pa.table(ROWS)):
        decided = Detector(CONFIG).decide(frame)
        assert type(decided) is type(frame)
        assert pa.table(decided)["score"].to_pylist() == expected


def test_one_event_gives_the_decision_that_it_would_in_a_list():
    singly = list(map(Detector(CONFIG).decide, DICTS))
    assert singly == Detector(CONFIG).decide(DICTS)
    assert {bool(decision.reasons) for decision in singly} == {False, True}


def test_a_pandas_frame_keeps_its_index_and_may_hold_anything_else():
    frame = ROWS.set_index("id")[::-2].assign(other=object())
    decided = Detector(CONFIG).decide(frame)
    assert decided.index.equals(frame.index)
    assert list(decided.id) == list(frame.index)


def test_a_frame_is_read_like_a_file_however_its_columns_are_named_and_stored():
    rows = ROWS.assign(shop_kind=["a", "b", None, "c"] * 125)
    config = {"name": "test", "features": {"numbers": ["x"], "categories": ["shop_kind"]}}
    expected = list(Detector(config).decide(rows).score)
    for frame in (
        rows.rename(columns={"label": " Label", "shop_kind": "Shop Kind"}),
        rows.assign(x=[x if index % 2 else str(x) for index, x in enumerate(rows.x)]),
        rows.astype({"shop_kind": "category"}),
        pl.from_pandas(rows).cast({"shop_kind": pl.Categorical}),
    ):
        assert list(Detector(config).decide(frame)["score"]) == expected


def test_a_row_of_a_pandas_frame_is_one_event_or_one_label():
    detector, decisions = Detector(CONFIG), []
    for _, row in ROWS.assign(other="text").iterrows():
        decisions.append(detector.decide(row.drop("label")))
        detector.label_many(row)
    assert get_scores(decisions) == get_scores(Detector(CONFIG).decide(DICTS))


def test_empty_input_returns_no_decisions():
    assert Detector(CONFIG).decide([]) == []
    assert Detector(CONFIG).decide(ROWS[:0]).score.empty


def test_a_label_by_id_trains_as_an_inline_one_does():
    detector, decisions = Detector(CONFIG), []
    for row in DICTS:
        decisions.append(detector.decide(row | {"label": None}))
        detector.label(str(row["id"]), row["label"])
    assert get_scores(decisions) == get_scores(Detector(CONFIG).decide(DICTS))


def test_a_timed_label_waits_for_its_time():
    detector = Detector(CONFIG | {"events": {"time": "time"}})
    detector.decide({"id": "a", "x": 1, "time": "2026-01-01"})
    detector.label("a", True, datetime(2026, 1, 3, tzinfo=UTC))
    assert detector.stats().examples_learned == 0
    detector.decide([{"x": 1, "time": "2026-01-04"}] * 100)
    assert detector.stats().examples_learned == 1


def test_scoring_changes_nothing():
    scored, unscored = Detector(CONFIG), Detector(CONFIG)
    scored.score(ROWS), scored.score(DICTS), scored.score(DICTS[0])
    assert scored.decide(DICTS) == unscored.decide(DICTS)


def test_waiting_events_survive_a_save(tmp_path):
    first = Detector(CONFIG)
    first.decide(ROWS.drop(columns="label"))
    first.save(tmp_path / "model")
    second = Detector.load(str(tmp_path / "model"))
    first.label_many(ROWS), second.label_many(DICTS)
    assert second.stats().examples_learned == len(ROWS)
    assert second.decide(DICTS) == first.decide(DICTS)


def test_a_model_saved_without_a_labels_section_takes_labels(tmp_path):
    run_on_file(
        tmp_path, "replay", ROWS, '[features]\nnumbers = ["x"]', "--save", tmp_path / "model"
    )
    detector = Detector.load(tmp_path / "model")
    detector.decide({"id": "new", "x": 1.0})
    detector.label("new", 0)
    assert detector.stats().examples_learned == len(ROWS) + 1


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"x": "many"}, '"x"'),
        ([*DICTS, {"x": 1, "label": "perhaps"}], "position 500.*perhaps"),
        ([*DICTS, 7], "position 500"),
        (ROWS.drop(columns="y"), 'no column "y"'),
        (ROWS.assign(x=[1, "a"] * 250), 'position 1: "x"'),
        (ROWS.assign(x=[1, [2]] * 250), "mixes lists"),
    ],
)
def test_a_bad_event_names_its_cause_and_nothing_is_processed(given, cause, monkeypatch):
    monkeypatch.setattr("streamlogit.api.BATCH_ROWS", 64)
    detector = Detector(CONFIG)
    with pytest.raises(InputError, match=cause):
        detector.decide(given)
    assert detector.stats().events == 0


def test_importing_the_package_loads_no_engine():
    code = "import streamlogit, sys; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
