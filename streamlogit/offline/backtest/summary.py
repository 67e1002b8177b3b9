"""Summarizes the scores that a model gave before it saw the labels."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from streamlogit.engine.batch import NO_LABEL
from streamlogit.engine.results import DecisionBatch, Statistics
from streamlogit.offline.backtest.action_metrics import ActionMetrics, ActionRow
from streamlogit.offline.backtest.estimates import (
    Estimate,
    estimate_average_precision,
    estimate_precision,
    estimate_proportion,
)
from streamlogit.offline.backtest.leak_check import LeakCheck
from streamlogit.offline.backtest.metrics import OutcomeCounts, OutcomeMetrics
from streamlogit.offline.backtest.outcomes import OutcomeLog, Outcomes, RowFilter, can_flag
from streamlogit.offline.event_stream import EventStream, StreamBatch
from streamlogit.offline.formatting import format_time

MIN_LEAK_AUC = 0.95  # A model with a leaking field exceeds this, so other runs skip the check.


class FormattedMetric(NamedTuple):
    name: str
    value: str
    interval: str = ""


class Summary(msgspec.Struct, frozen=True):
    """The counts cover the whole file, and the metrics the evaluated events. Undefined is NaN."""

    event_count: int
    duplicate_count: int
    labelled_count: int
    positive_count: int
    flag_count: int
    evaluated_count: int
    auc: float
    average_precision: Estimate
    log_loss: float
    precision: Estimate
    recall: Estimate
    accuracy: float  # one-vs-all only
    threshold: float  # the final one; NaN if no class raises a flag
    money: dict[str, float]  # caught, missed, wrongly_flagged; empty without events.amount
    actions: list[ActionRow]  # empty without rules, a review band or a holdout
    notes: list[str]

    def format_metrics(self) -> list[FormattedMetric]:
        """Return the counts and metrics that are defined, formatted for display."""
        metrics: list[tuple[str, float | Estimate, str]] = [
            ("Events", self.event_count, ","),
            ("Duplicates", self.duplicate_count or math.nan, ","),
            ("Labelled", self.labelled_count, ","),
            ("Positive", self.positive_count or math.nan, ","),
            ("Flagged", math.nan if math.isnan(self.threshold) else self.flag_count, ","),
            ("Evaluated", self.evaluated_count if self.labelled_count else math.nan, ","),
            ("Accuracy", self.accuracy, ".4f"),
            ("AUC", self.auc, ".5f"),
            ("Average precision", self.average_precision, ".4f"),
            ("Log loss", self.log_loss, "#.4g"),
            ("Threshold", self.threshold, ".4g"),
            ("Precision", self.precision, ".4f"),
            ("Recall", self.recall, ".4f"),
            *(
                (f"Money {name}".replace("_", " "), sum_, ",.2f")
                for name, sum_ in self.money.items()
            ),
        ]
        return list(filter(None, (_format_metric(*metric) for metric in metrics)))

    def __str__(self) -> str:
        lines = [
            f"{name:<22}{value:>14}{f'  ({interval})' if interval else ''}"
            for name, value, interval in self.format_metrics()
        ]
        tables = filter(None, (lines, _format_actions(self.actions)))
        return "\n\n".join([*map("\n".join, tables), *self.notes])


def _format_actions(rows: list[ActionRow]) -> list[str]:
    if not rows:
        return []
    width = max(len("Decided by"), *(len(row.source) for row in rows))
    lines = [f"Action  {'Decided by':<{width}}{'Events':>12}{'Positive':>10}{'Precision':>11}"]
    for action, source, event_count, precision, positive_count, *_ in rows:
        metric = _format_metric("", precision, ".4f")
        estimate = f"{metric.value:>11}  ({metric.interval})" if metric else ""
        lines.append(
            f"{action:<8}{source:<{width}}{event_count:>12,}{positive_count:>10,}{estimate}"
        )
    return lines


def _format_metric(name: str, metric: float | Estimate, spec: str) -> FormattedMetric | None:
    if not isinstance(metric, Estimate):
        return None if math.isnan(metric) else FormattedMetric(name, format(metric, spec))
    if math.isnan(metric.low):
        return None
    value = "unknown" if math.isnan(metric.value) else format(metric.value, spec)
    return FormattedMetric(name, value, f"{metric.low:.3f} to {metric.high:.3f}")


class SummaryBuilder:
    """Collects the decisions for `stream`, and evaluates them once it has ended."""

    def __init__(self, stream: EventStream) -> None:
        self._stream, self._settings = stream, stream.settings
        self._log, self._leak_check = OutcomeLog(), LeakCheck(stream.settings)
        self._totals = OutcomeCounts(stream.settings.model)
        self._duplicate_count = 0
        self._rule_names: tuple[str, ...] = ()

    def add_decisions(self, batch: StreamBatch, decisions: DecisionBatch) -> None:
        outcomes = Outcomes.from_decisions(batch, decisions).filter(~decisions.duplicates)
        self._duplicate_count += len(batch.truth) - len(outcomes.labels)
        self._rule_names = decisions.rule_names
        self._totals.add_outcomes(outcomes)
        self._log.append(outcomes)
        self._leak_check.add_events(batch.events, batch.truth)

    def build_summary(
        self, statistics: Statistics, observe: Callable[[Outcomes], None] | None = None
    ) -> Summary:
        """Summarize the run, given the final `statistics`. `observe` gets the evaluated rows."""
        totals, model = self._totals, self._settings.model
        row_filter = self._log.choose_filter(self._stream.compute_maturity_cutoff())
        metrics, actions = OutcomeMetrics(model), ActionMetrics(self._settings, self._rule_names)
        for outcomes in self._log:
            outcomes = outcomes.filter(row_filter.compute_mask(outcomes))
            if totals.labelled_count == totals.positive_count > 0:
                outcomes = outcomes._replace(unobservable=outcomes.labels == NO_LABEL)
            metrics.add_outcomes(outcomes)
            actions.add_outcomes(outcomes)
            if observe:
                observe(outcomes)
        auc, average_precision = metrics.ranking.compute_areas()
        has_money = can_flag(model) and self._settings.events.amount and metrics.labelled_count
        labelled_count = metrics.labelled_count or math.nan
        return Summary(
            event_count=totals.event_count,
            duplicate_count=self._duplicate_count,
            labelled_count=totals.labelled_count,
            positive_count=totals.positive_count,
            flag_count=totals.flag_count,
            evaluated_count=metrics.event_count,
            auc=auc,
            average_precision=estimate_average_precision(average_precision, metrics.positive_count),
            log_loss=metrics.loss_sum / labelled_count,
            precision=estimate_precision(
                metrics.true_positive_count,
                metrics.false_positive_count,
                metrics.unobserved_flag_count,
            ),
            recall=estimate_proportion(metrics.true_positive_count, metrics.positive_count),
            accuracy=metrics.correct_count / labelled_count if model.classes else math.nan,
            threshold=statistics.threshold if can_flag(model) else math.nan,
            money=metrics.money if has_money else {},
            actions=actions.build_rows(),
            notes=[
                *self._describe_leaks(auc),
                *self._describe_coverage(row_filter, metrics),
                *self._stream.notes,
                *self._describe_model_state(statistics),
            ],
        )

    def _describe_leaks(self, auc: float) -> Iterator[str]:
        if not auc >= MIN_LEAK_AUC:
            return
        positive_rate = self._totals.positive_count / self._totals.labelled_count
        if names := self._leak_check.find_leaking_fields(positive_rate):
            listed = ", ".join(f'"{name}"' for name in names)
            yield (
                f"Probable label leak: {listed}. Alone, {'each' if names[1:] else 'it'} separates"
                " the classes almost perfectly. Unless it is known when an event is scored, remove"
                " it from [features]."
            )

    def _describe_coverage(self, row_filter: RowFilter, metrics: OutcomeMetrics) -> Iterator[str]:
        """Yield the notes that state which events `row_filter` selected for `metrics`."""
        totals = self._totals
        if not totals.labelled_count:
            return
        start, end = metrics.time_range.minimum, metrics.time_range.estimate_bounds()[1]
        if row_filter.cutoff < math.inf:
            end = metrics.time_range.maximum
        period = f", from {format_time(start)} to {format_time(end)} UTC" if start <= end else ""
        positives = f" ({metrics.positive_count:,} positive)" if metrics.positive_count else ""
        sentences = [f"The metrics cover {metrics.event_count:,} events{positives}{period}."]
        candidate_count = totals.ready_count if row_filter.requires_ready else totals.event_count
        if unready_count := totals.event_count - candidate_count:
            sentences.append(f"Excluded: {unready_count:,} scored while the model was not ready.")
        if immature_count := candidate_count - metrics.event_count:
            sentences.append(
                f"Excluded: {immature_count:,} later events, whose labels were not yet due when"
                " the data ends."
            )
        if metrics.positive_count:
            sentences.append("Ranges are 95% confidence intervals.")
        yield " ".join(sentences)
        if row_filter.has_immature_rows:
            yield (
                "Too few events are old enough for their labels to be due, so recent ones are"
                " included. Precision is unreliable: a positive that is not yet reported counts as"
                " negative or not at all. Use a longer file, or a shorter labels.wait."
            )
        if metrics.unobserved_flag_count:
            yield (
                f"Flagged events whose class cannot be observed: {metrics.unobserved_flag_count:,}."
                " They have no label, and were blocked or the file has only positive labels. The"
                " range of precision allows for either class, and the other metrics omit them."
            )

    def _describe_model_state(self, statistics: Statistics) -> Iterator[str]:
        totals = self._totals
        if totals.event_count and not totals.ready_count:
            if 0 < totals.labelled_count == totals.positive_count < totals.event_count:
                cause = (
                    "every label is positive. If an event with no label is negative, set"
                    ' labels.unlabelled = "negative".'
                )
            else:
                cause = (
                    f"it learned from {statistics.examples_learned:,} examples, and needs more of"
                    " each class."
                )
            flags = "" if totals.flag_count else ", so it flagged nothing"
            yield f"The model never became ready{flags}: {cause}"
        elif totals.event_count and not statistics.ready:
            yield "The model was ready for part of the file, but is not ready at its end."
        if statistics.guard_tripped:
            yield (
                "The guard froze learning: the labels changed so abruptly that they looked wrong."
                " Later events were scored by the frozen model. If the labels are right, set"
                " model.guard = false."
            )
        if expired_count := statistics.labels.get("expired", 0):
            yield f"Labels that came after labels.wait, too late to learn from: {expired_count:,}."
