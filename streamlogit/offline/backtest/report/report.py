"""Accumulates the report's data during a replay, and renders the page."""

from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from streamlogit.config import Settings
from streamlogit.engine.batch import NO_LABEL, EventBatch
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import DecisionBatch
from streamlogit.offline.backtest.outcomes import Outcomes, can_flag, find_positives
from streamlogit.offline.backtest.report import charts, tables
from streamlogit.offline.backtest.report.decision_boundary import BoundarySampler
from streamlogit.offline.backtest.report.histogram import (
    KINDS,
    NEGATIVE,
    POSITIVE,
    UNLABELLED,
    UNOBSERVABLE,
    ScoreHistogram,
)
from streamlogit.offline.backtest.report.markup import Markup, render_card, render_image, render_tag
from streamlogit.offline.backtest.report.timeline import Timeline
from streamlogit.offline.backtest.summary import Summary
from streamlogit.offline.event_stream import StreamBatch
from streamlogit.offline.formatting import describe_settings
from streamlogit.storage.atomic import open_atomically

TOP_EVENT_COUNT = 15
TOP_FEATURE_COUNT = 15
TOP_FEATURE_COUNT_PER_CLASS = 5
HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
)


class Report:
    """An observer of `replay_stream` whose memory does not grow with the number of events."""

    def __init__(self, settings: Settings, kind: str = "back-test") -> None:
        self._settings, self._kind = settings, kind
        class_count = len(settings.model.classes)
        fixed = settings.threshold.policy == "fixed"
        self._histogram = ScoreHistogram(settings.threshold.target if fixed else None)
        self._timeline = Timeline(max(class_count, 2))
        self._sampler = BoundarySampler(settings)
        self._confusion = np.zeros((class_count, class_count), np.int64)
        self._flag_counts = np.zeros(len(KINDS))
        self._was_ready = False
        self._top_events: list[tables.FlaggedEvent] = []

    def add_decisions(self, batch: StreamBatch, decisions: DecisionBatch) -> None:
        """Sample the events of `batch`, and keep those with the highest flagged `decisions`."""
        self._sampler.add_decisions(batch.events._replace(labels=batch.truth), decisions)
        reported_labels = np.where(batch.assumed, np.int8(NO_LABEL), batch.truth)
        self._update_top_events(batch.events._replace(labels=reported_labels), decisions)

    def add_outcomes(self, outcomes: Outcomes) -> None:
        """Add the evaluated `outcomes` to the curves, the threshold table and the matrix."""
        labels, known = outcomes.labels, outcomes.labels != NO_LABEL
        kinds = np.where(known, find_positives(labels, self._settings.model), UNLABELLED)
        kinds[outcomes.unobservable] = UNOBSERVABLE
        self._histogram.add_scores(outcomes.scores, kinds, outcomes.amounts)
        self._flag_counts += np.bincount(kinds[outcomes.flags], minlength=len(KINDS))
        self._was_ready |= bool(outcomes.ready.any())
        if self._settings.model.classes:
            np.add.at(self._confusion, (labels[known], outcomes.predictions[known]), 1)
        self._timeline.add_losses(outcomes.times, labels, outcomes.losses)

    def _update_top_events(self, events: EventBatch, decisions: DecisionBatch) -> None:
        flagged = np.flatnonzero(decisions.flags & ~decisions.duplicates)
        highest = flagged[np.argsort(-decisions.scores[flagged], kind="stable")[:TOP_EVENT_COUNT]]
        self._top_events += (
            tables.FlaggedEvent(
                events.ids.get_value(row).decode(errors="replace"),
                events.times[row],
                events.amounts[row],
                events.labels[row],
                decisions.scores[row],
                decisions.reasons.get(row, []),
            )
            for row in highest.tolist()
        )
        self._top_events.sort(key=lambda event: -event.score)
        del self._top_events[TOP_EVENT_COUNT:]

    def write(self, path: Path, engine: Engine, summary: Summary) -> None:
        title = f"{self._settings.name}: {self._kind}"
        style = Markup(files(__package__).joinpath("style.css").read_text("utf-8"))
        metrics = (
            render_tag(
                "div",
                render_tag("dt", name),
                render_tag("dd", value, " ", render_tag("small", interval)),
            )
            for name, value, interval in summary.format_metrics()
        )
        body = render_tag(
            "body",
            render_tag("header", render_tag("p", "streamlogit"), render_tag("h1", title)),
            render_tag("dl", *metrics, class_="metrics"),
            *(render_tag("p", note, class_="note") for note in summary.notes),
            render_tag(
                "main", *self._render_charts(engine, summary), *self._render_tables(engine, summary)
            ),
        )
        page = render_tag(
            "html",
            render_tag("head", HEAD, render_tag("title", title), render_tag("style", style)),
            body,
            lang="en",
        )
        with open_atomically(path) as stream:
            stream.write(f"<!doctype html>\n{page}\n".encode())

    def _render_charts(self, engine: Engine, summary: Summary) -> Iterator[Markup]:
        histogram, totals = self._histogram, self._histogram.counts.sum(axis=1)
        if curve := self._timeline.build_curve():
            yield _render_chart(
                "Cost over time",
                "Lower is better. The base rate knows only how common each class is.",
                lambda axes: charts.draw_loss(axes, curve),
            )
        if totals[NEGATIVE] and totals[POSITIVE]:
            false_positive_rate, recall = self._flag_counts[:UNLABELLED] / totals[:UNLABELLED]
            yield _render_chart(
                "Precision and recall",
                "Precision against recall at every threshold, over the evaluated events.",
                lambda axes: charts.draw_precision_recall(
                    axes, histogram, (recall, summary.precision.value)
                ),
            )
            yield _render_chart(
                "ROC",
                "Recall against the false positive rate, over the evaluated events.",
                lambda axes: charts.draw_roc(axes, histogram, (false_positive_rate, recall)),
            )
            yield _render_chart(
                "Calibration",
                "On the diagonal, a ready model's scores are true probabilities.",
                lambda axes: charts.draw_calibration(axes, histogram),
            )
        if can_flag(self._settings.model) and totals.any():
            by_amount = self._settings.threshold.policy == "cost"
            yield _render_chart(
                "Scores by class",
                "The logistic curve turns log-odds into a score. Each class has its own scale."
                + (" The threshold depends on each event's amount." if by_amount else ""),
                lambda axes: charts.draw_score_distributions(
                    axes, histogram, None if by_amount else summary.threshold
                ),
            )
        if boundary := self._sampler.compute_boundary(engine):
            names = " and ".join(axis.name for axis in boundary.axes)
            yield _render_chart(
                "Decision boundary",
                f"The final model as {names} {'vary' if boundary.axes[1:] else 'varies'}"
                + (
                    " in an otherwise typical event."
                    if len(self._settings.features.fields) > len(boundary.axes)
                    else "."
                )
                + (" Dots are a sample of each class." if boundary.axes[1:] else ""),
                lambda axes: charts.draw_boundary(axes, boundary, self._settings.model.classes),
            )

    def _render_tables(self, engine: Engine, summary: Summary) -> Iterator[Markup]:
        settings, classes = self._settings, self._settings.model.classes
        if classes:
            yield render_card(
                "Confusion matrix",
                "Rows are the true class; columns are the most probable one.",
                tables.render_confusion_matrix(self._confusion, classes),
                wide=True,
            )
        if summary.actions:
            yield render_card(
                "Actions and rules",
                "Each evaluated event counts once: under the first rule that matched it, or else"
                " under its score's band. Precision is the fraction that is positive.",
                tables.render_actions(
                    summary.actions, self._timeline.estimate_duration(), settings
                ),
                wide=True,
            )
        if can_flag(self._settings.model) and self._was_ready:
            yield render_card(
                "Thresholds",
                "What each fixed threshold would have done with the evaluated events."
                + (" Rules are not applied." if settings.rules else "")
                + (
                    " Money lost is the amount of the positives let through."
                    if settings.events.amount
                    else ""
                ),
                tables.render_thresholds(
                    self._histogram, self._timeline.estimate_duration(), settings
                ),
                wide=True,
            )
        by_class = {
            name: engine.get_top_weights(TOP_FEATURE_COUNT_PER_CLASS, index)
            for index, name in enumerate(classes)
        }
        yield render_card(
            "Strongest features",
            "The final model's largest weights. A positive one raises the score.",
            tables.render_features_by_class(by_class)
            if classes
            else tables.render_features(engine.get_top_weights(TOP_FEATURE_COUNT)),
            wide=True,
        )
        if self._top_events:
            yield render_card(
                "Top flagged events",
                "The highest scores, with what weighed most in each, in log-odds.",
                tables.render_flagged_events(self._top_events, settings),
                wide=True,
            )
        lines = describe_settings(settings)
        described = (
            render_tag("div", render_tag("dt", key), render_tag("dd", value))
            for key, value in lines
        )
        yield render_card(
            "Settings", "", render_tag("dl", *described, class_="settings"), wide=True
        )


def _render_chart(title: str, caption: str, draw: Callable[[Axes], None]) -> Markup:
    return render_card(title, caption, render_image(charts.render_svg(draw), title))
