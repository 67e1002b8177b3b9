"""Renders the report's tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.engine.results import Reason
from streamlogit.offline.backtest.action_metrics import ActionRow
from streamlogit.offline.backtest.estimates import Estimate, estimate_precision, estimate_proportion
from streamlogit.offline.backtest.report.histogram import (
    NEGATIVE,
    POSITIVE,
    UNOBSERVABLE,
    ScoreHistogram,
)
from streamlogit.offline.backtest.report.markup import Markup, render_row, render_table, render_tag
from streamlogit.offline.formatting import format_time

SECONDS_PER_DAY = 86400


class FlaggedEvent(NamedTuple):
    id: str
    time: float
    amount: float
    label: int
    score: float
    reasons: list[Reason]


def render_thresholds(
    histogram: ScoreHistogram, seconds: float | None, settings: Settings
) -> Markup:
    configured = settings.threshold.target if settings.threshold.policy == "fixed" else None
    rows = []
    for outcome in map(histogram.evaluate_threshold, histogram.thresholds):
        alerts, true_positives = outcome.flagged.sum(), outcome.flagged[POSITIVE]
        cells = {"Threshold": f"{outcome.threshold:g}", "Alerts": f"{alerts:,.0f}"}
        if seconds:
            cells["Alerts per day"] = f"{alerts * SECONDS_PER_DAY / seconds:,.1f}"
        cells["Precision"] = _render_estimate(
            estimate_precision(true_positives, *outcome.flagged[[NEGATIVE, UNOBSERVABLE]])
        )
        cells["Recall"] = _render_estimate(
            estimate_proportion(true_positives, true_positives + outcome.passed[POSITIVE])
        )
        cells["False alarms"] = f"{outcome.flagged[NEGATIVE]:,.0f}"
        if settings.events.amount:
            cells["Money caught"] = f"{outcome.money_flagged[POSITIVE]:,.0f}"
            cells["Money lost"] = f"{max(outcome.money_passed[POSITIVE], 0):,.0f}"
            cells["Legitimate money flagged"] = f"{outcome.money_flagged[NEGATIVE]:,.0f}"
        rows.append(
            render_row(
                cells.values(), class_="configured" if outcome.threshold == configured else "other"
            )
        )
    return render_table(list(cells), rows, "numbers")


def render_actions(
    actions: Sequence[ActionRow], seconds: float | None, settings: Settings
) -> Markup:
    """Render a row for each of `actions`, whose events span `seconds`."""
    positive_count = sum(row.positive_count for row in actions)
    rows = []
    for row in actions:
        cells = {"Decided by": row.source, "Action": row.action, "Events": f"{row.event_count:,}"}
        if seconds:
            cells["Events per day"] = f"{row.event_count * SECONDS_PER_DAY / seconds:,.1f}"
        cells["Precision"] = _render_estimate(row.precision)
        cells["Share of positives"] = _format_percentage(row.positive_count, positive_count)
        if settings.events.amount:
            cells["Positive money"] = f"{row.positive_money:,.0f}"
            cells["Legitimate money"] = f"{row.negative_money:,.0f}"
        rows.append(render_row(cells.values()))
    return render_table(list(cells), rows, "numbers actions")


def _render_estimate(estimate: Estimate) -> str:
    if math.isnan(estimate.low):
        return "–"
    value = "unknown" if math.isnan(estimate.value) else f"{estimate.value:.1%}"
    digit_count = int(estimate.high < 0.1)
    interval = f"{100 * estimate.low:.{digit_count}f}–{estimate.high:.{digit_count}%}"
    return render_tag("span", value, " ", render_tag("small", interval))


def _format_percentage(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.1%}" if denominator else "–"


def render_features(top_features: Sequence[Reason]) -> Markup:
    max_weight = max((abs(feature.weight) for feature in top_features), default=0.0) or 1.0
    rows = []
    for feature in top_features:
        width = f"width:{abs(feature.weight) / max_weight:.1%}"
        bar = render_tag("div", class_="up" if feature.weight > 0 else "down", style=width)
        rows.append(render_row([feature.text, f"{feature.weight:+#.3g}", bar]))
    return render_table(["Feature", "Log-odds", ""], rows, "weights")


def render_features_by_class(top_features: dict[str, list[Reason]]) -> Markup:
    rows = (
        render_row([name, _render_reasons(features)]) for name, features in top_features.items()
    )
    return render_table(["Class", "Features"], rows, "reasons")


def render_flagged_events(events: Sequence[FlaggedEvent], settings: Settings) -> Markup:
    names = settings.model.classes or ("negative", "positive")
    rows = []
    for event in events:
        cells = {"Id": event.id}
        if settings.events.time:
            cells["Time (UTC)"] = format_time(event.time)
        if settings.events.amount:
            cells["Amount"] = f"{event.amount:,.2f}" if np.isfinite(event.amount) else "–"
        cells["Score"] = f"{event.score:.4f}"
        cells["Label"] = names[event.label] if event.label >= 0 else "–"
        cells["Reasons"] = _render_reasons(event.reasons)
        rows.append(render_row(cells.values()))
    return render_table(list(cells), rows, "reasons")


def _render_reasons(reasons: Sequence[Reason]) -> Markup:
    items = (
        render_tag("li", render_tag("b", f"{reason.weight:+.2f}"), reason.text)
        for reason in reasons
    )
    return render_tag("ul", *items)


def render_confusion_matrix(counts: NDArray[np.int64], classes: Sequence[str]) -> Markup:
    rows = []
    for label, (name, predicted_counts) in enumerate(zip(classes, counts, strict=True)):
        total = predicted_counts.sum()
        opacities = 0.65 * np.sqrt(predicted_counts / max(total, 1))
        cells = (
            render_tag("td", f"{count:,}" if count else "·", style=f"--shade:{opacity:.2f}")
            for count, opacity in zip(predicted_counts, opacities, strict=True)
        )
        rows.append(
            render_tag(
                "tr",
                render_tag("th", name),
                *cells,
                render_tag("td", _format_percentage(predicted_counts[label], total)),
            )
        )
    return render_table(["", *classes, "recall"], rows, "confusion")
