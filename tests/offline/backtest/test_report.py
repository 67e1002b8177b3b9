import base64
import gc
import re
import tracemalloc
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from streamlogit import Detector
from streamlogit.engine.engine import Engine
from streamlogit.offline.backtest.outcomes import Outcomes
from streamlogit.offline.backtest.report import Report
from streamlogit.offline.backtest.report.decision_boundary import BoundarySampler
from streamlogit.offline.backtest.report.histogram import POSITIVE, ScoreHistogram
from streamlogit.offline.backtest.report.timeline import Timeline
from streamlogit.offline.event_stream import StreamBatch
from streamlogit.offline.simulation.simulator import simulate_payments
from streamlogit.serde.objects import parse_event_dicts
from streamlogit.storage.model_file import load_model
from tests.support.models import generate_circle_frame, generate_logistic_frame, run_on_file

TWO_NUMBERS = '[features]\nnumbers = ["x", "y"]\n'


class ReportPage(HTMLParser):
    """Parses the report at `path` into its tags, and its charts and tables by title."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.charts, self.tables, self.text = [], {}, {}, ""
        self.intervals = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if tag == "img":
            svg = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            self.charts[attributes["alt"]] = "".join(ElementTree.fromstring(svg).itertext())
        elif tag == "tr":
            self._rows.append([])

    def handle_data(self, data):
        self.text += data
        if self.tags[-1:] == ["h2"]:
            self._rows = self.tables[data] = []
        elif self.tags[-1:] == ["small"]:
            self.intervals.append(data)
        elif "tr" in self.tags and self._rows and data.strip():
            self._rows[-1].append(data)


@pytest.fixture
def run_report(tmp_path):
    def run_report(frame, config, *options, command="replay"):
        path = tmp_path / "report.html"
        assert run_on_file(tmp_path, command, frame, config, "--report", path, *options) == 0
        return ReportPage(path)

    return run_report


def test_report_has_all_sections_and_matches_decisions(run_report, tmp_path):
    payments = simulate_payments(12_000, days=30)
    rows = pd.DataFrame(payments.columns | {"label": 1 * payments.fraud})
    config = '[events]\ntime = "time"\namount = "amount"\n'
    config += '[features]\nnumbers = ["amount", "distance", "attempts"]\nentities = ["card"]'
    page = run_report(rows, config, "--out", tmp_path / "out.csv")
    assert list(page.charts) == [
        *("Cost over time", "Precision and recall", "ROC", "Calibration"),
        *("Scores by class", "Decision boundary"),
    ]
    assert page.tables["Strongest features"]
    decisions = pd.read_csv(tmp_path / "out.csv")
    headings, *lines = page.tables["Thresholds"]
    ready_days = 30 * decisions.ready.mean()
    for line in lines:
        cells = {name: re.sub("[,%]", "", cell) for name, cell in zip(headings, line, strict=True)}
        flags = decisions.ready & (decisions.score >= float(cells["Threshold"]))
        assert int(cells["Alerts"]) == flags.sum()
        assert float(cells["Alerts per day"]) == pytest.approx(
            flags.sum() / ready_days, abs=0.06, rel=0.03
        )
        lost = rows.amount[payments.fraud & decisions.ready & ~flags].sum()
        recall = 100 * flags[payments.fraud & decisions.ready].mean()
        assert float(cells["Recall"]) == pytest.approx(recall, abs=0.06)
        assert float(cells["Money lost"]) == pytest.approx(lost, abs=1)
    assert len(page.intervals) >= 3 + len(lines)
    best = decisions[decisions.flag].nlargest(3, "score").id
    assert [int(line[0]) for line in page.tables["Top flagged events"][1:4]] == list(best)


def test_event_text_and_field_names_are_escaped(run_report):
    hostile, dollars = "<script>alert(1)</script>", "$\\frac{ 価格 <b>$"
    rows = generate_logistic_frame(600).rename(columns={"x": dollars})
    rows = rows.assign(id=hostile + rows.id.astype(str), kind=rows.label.map({0: "a", 1: hostile}))
    page = run_report(rows, f"[features]\nnumbers = ['{dollars}', 'y']\ncategories = ['kind']")
    assert "script" not in page.tags
    assert page.tables["Top flagged events"][1][0].startswith(hostile)
    assert dollars in page.charts["Decision boundary"]


def test_long_axis_labels_and_large_ticks_are_abbreviated(run_report):
    name = "total_amount_of_all_transactions_of_this_customer_in_the_last_ninety_days"
    rows = generate_logistic_frame(600)
    rows[name] = 1e9 * np.exp(2 * rows.pop("x"))
    page = run_report(rows, f"[features]\nnumbers = ['{name}', 'y']")
    labels = page.charts["Decision boundary"].split()
    assert "total_amount_of_all_t…_the_last_ninety_days" in labels
    assert "1G" in labels


def test_one_vs_all_report_has_confusion_matrix(run_report, tmp_path):
    rows = generate_logistic_frame().assign(
        label=lambda r: np.where(r.x > 0.5, "a", np.where(r.y > 0, "b", "c"))
    )
    config = TWO_NUMBERS + '[model]\nclasses = ["a", "b", "c"]'
    page = run_report(rows, config, "--out", tmp_path / "out.csv")
    decisions = pd.read_csv(tmp_path / "out.csv")
    expected = pd.crosstab(rows.label[decisions.ready], decisions["class"][decisions.ready])
    cells = [line[1:4] for line in page.tables["Confusion matrix"][1:]]
    assert cells == [[str(count or "·") for count in line] for line in expected.to_numpy()]


@pytest.mark.parametrize(
    "rows",
    [
        generate_logistic_frame(1),
        generate_logistic_frame(50).assign(label=None),
        generate_logistic_frame(50).assign(label=0),
        generate_logistic_frame(50).assign(x=3, y=None),
    ],
    ids=["one row", "no labels", "one class", "constant and missing numbers"],
)
def test_degenerate_file_produces_report(run_report, rows):
    assert "Scores by class" in run_report(rows, TWO_NUMBERS).charts


def test_circle_boundary_is_closed_and_uses_influential_numbers(run_report, tmp_path):
    rows = generate_circle_frame().assign(noise=np.random.default_rng(3).normal(size=400))
    config = '[features]\nnumbers = ["noise", "x", "y"]'
    page = run_report(rows, config, "--out", tmp_path / "model", command="fit")
    assert "threshold" in page.charts["Decision boundary"]
    engine = load_model(tmp_path / "model")
    sampler, events = (
        BoundarySampler(engine.settings),
        parse_event_dicts(rows.to_dict("records"), engine.settings).events,
    )
    sampler.add_decisions(events, engine.score(events))
    boundary = sampler.compute_boundary(engine)
    assert [axis.name for axis in boundary.axes] == ["x", "y"]
    inside = boundary.scores >= boundary.thresholds
    assert inside[60, 60] and not inside[[0, -1]].any() and not inside[:, [0, -1]].any()


def test_memory_is_independent_of_event_count():
    settings = Detector({"name": "t", "features": {"numbers": ["x", "y"]}}).settings
    events = parse_event_dicts(generate_logistic_frame().to_dict("records"), settings).events
    decisions, report, sizes = Engine(settings).decide(events), Report(settings), []
    mask = np.zeros(events.row_count, bool)
    batch = StreamBatch(None, events, events.labels, mask, mask, None, None)
    tracemalloc.start()
    for _ in range(2):
        for _ in range(50):
            report.add_decisions(batch, decisions)
            report.add_outcomes(Outcomes.from_decisions(batch, decisions))
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 50 * events.row_count / 4  # a quarter of a byte an event


def test_calibration_of_true_probabilities_is_diagonal():
    rng, histogram = np.random.default_rng(0), ScoreHistogram(None)
    scores = rng.beta(0.3, 4, 200_000)
    kinds = POSITIVE * (rng.random(len(scores)) < scores)
    histogram.add_scores(scores, kinds, scores)
    expected, positives, events = histogram.compute_calibration()
    assert len(events) > 5
    assert positives / events == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("outlier_index", [0, 4096, 99_999])
def test_outlier_timestamp_does_not_affect_duration(outlier_index):
    timeline, times = Timeline(2), 1.7e9 + np.arange(100_000.0)
    times[outlier_index] = 4.1e9
    for batch in np.array_split(times, 7):
        timeline.add_losses(batch, np.zeros(len(batch), np.int8), np.ones(len(batch)))
    assert timeline.estimate_duration() == pytest.approx(100_000, rel=0.01)
    assert timeline.build_curve().losses == pytest.approx(1)
