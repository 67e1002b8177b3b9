"""Draws the report's charts. Each `draw_` function takes the axes that `render_svg` creates."""

import io
import warnings
from collections.abc import Callable, Sequence

import matplotlib as mpl
import matplotlib.dates
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, ListedColormap, to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from streamlogit.engine.batch import NO_LABEL
from streamlogit.offline.backtest.report.decision_boundary import BoundaryAxis, DecisionBoundary
from streamlogit.offline.backtest.report.histogram import (
    NEGATIVE,
    POSITIVE,
    UNLABELLED,
    UNOBSERVABLE,
    ScoreHistogram,
    to_log_odds,
)
from streamlogit.offline.backtest.report.timeline import LossCurve

BLACK, GREY, BLUE, RED = "#1c2430", "#8a94a3", "#2f6fb7", "#d9482b"
AMBER = "#d99a2b"
KIND_STYLES = {
    NEGATIVE: ("negative", BLUE),
    POSITIVE: ("positive", RED),
    UNLABELLED: ("no label", GREY),
    UNOBSERVABLE: ("not observable", AMBER),
}
MAX_LEGEND_ENTRY_COUNT = 10
MAX_LABEL_LENGTH = 44
MAX_TICK_COUNT = 5
SMOOTHING_SIGMA = 2.5  # in grid steps: a number's narrowest bins would make the contour jagged
STYLE = {
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "streamlogit",
    "text.parse_math": False,  # a "$" in a name is literal
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9.5,
    "text.color": BLACK,
    "axes.labelcolor": BLACK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.color": "#5b6675",
    "ytick.color": "#5b6675",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.8,
}


def render_svg(draw: Callable[[Axes], None]) -> bytes:
    with mpl.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((4.8, 3.5), layout="constrained")
        axes = figure.add_subplot()
        draw(axes)
        if 0 < len(axes.get_legend_handles_labels()[0]) <= MAX_LEGEND_ENTRY_COUNT:
            figure.legend(loc="outside upper center", ncols=3)
        image = io.BytesIO()
        figure.savefig(image, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return image.getvalue()


def draw_loss(axes: Axes, curve: LossCurve) -> None:
    if curve.times is None:
        x_values = curve.row_indexes
        axes.set_xlabel("evaluated events")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    else:
        x_values = curve.times.astype("datetime64[s]")
        locator = mpl.dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(mpl.dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    axes.plot(x_values, curve.losses, color=BLUE, marker=".", markersize=4, label="model")
    axes.axhline(curve.base_rate, color=GREY, linestyle="--", linewidth=1.2, label="base rate")
    # The loss during the cold start can be a hundred times the rest, and would set the scale.
    top = 1.3 * max(curve.base_rate, float(np.quantile(curve.losses, 0.85)))
    axes.set(ylabel="log loss", ylim=(0, top or 1))


def draw_precision_recall(
    axes: Axes, histogram: ScoreHistogram, point: tuple[float, float]
) -> None:
    negatives, positives = histogram.get_cumulative_counts()
    recall, precision = positives / positives[-1], positives / (positives + negatives)
    axes.plot([0, *recall], [precision[0], *precision], color=BLUE, drawstyle="steps-pre")
    axes.axhline(precision[-1], color=GREY, linestyle="--", linewidth=1.2, label="chance")
    _configure_rate_axes(axes, "recall", "precision", point)


def draw_roc(axes: Axes, histogram: ScoreHistogram, point: tuple[float, float]) -> None:
    negatives, positives = histogram.get_cumulative_counts()
    axes.plot([0, *negatives / negatives[-1]], [0, *positives / positives[-1]], color=BLUE)
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1.2, label="chance")
    _configure_rate_axes(axes, "false positive rate", "recall", point)


def _configure_rate_axes(axes: Axes, x: str, y: str, point: tuple[float, float]) -> None:
    if np.isfinite(point).all():
        axes.plot(*point, "o", color=RED, label="as flagged")
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def draw_calibration(axes: Axes, histogram: ScoreHistogram) -> None:
    scores, positives, events = histogram.compute_calibration()
    observed = positives / events
    error = 1.96 * np.sqrt(observed * (1 - observed) / events)
    low = max(float(scores.min()) / 3, 1e-6)
    if low < 0.003:
        axes.set(xscale="log", yscale="log", xlim=(low, 1.3), ylim=(low, 1.3))
    else:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([low, 1], [low, 1], color=GREY, linestyle="--", linewidth=1.2, label="perfect")
    axes.errorbar(
        scores, observed, error, color=BLUE, marker="o", markersize=4, elinewidth=1, label="model"
    )
    axes.set(xlabel="mean score", ylabel="fraction of positives")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%"))
        axis.set_minor_formatter(NullFormatter())


def draw_score_distributions(
    axes: Axes, histogram: ScoreHistogram, threshold: float | None
) -> None:
    counts, bin_log_odds = histogram.counts, to_log_odds(histogram.lower_edges)
    visible = [kind for kind in KIND_STYLES if counts[kind].any()]
    ranges = [
        np.quantile(bin_log_odds, [0.002, 0.998], weights=counts[kind], method="inverted_cdf")
        for kind in visible
    ]
    threshold_log_odds = float(to_log_odds(0.5 if threshold is None else threshold))
    low, high = (
        min(np.min(ranges), threshold_log_odds - 1, -5),
        max(np.max(ranges), threshold_log_odds + 1, 5),
    )
    edges = np.linspace(low, high, int(np.clip(np.sqrt(counts.sum()) * 2, 20, 60)))
    for kind in visible:
        name, colour = KIND_STYLES[kind]
        heights = np.histogram(np.clip(bin_log_odds, low, high), edges, weights=counts[kind])[0]
        axes.stairs(
            0.8 * heights / heights.max(), edges, fill=True, color=colour, alpha=0.45, label=name
        )
    line = np.linspace(low, high, 200)
    axes.plot(line, expit(line), color=BLACK)
    if threshold is not None:
        axes.axvline(
            threshold_log_odds,
            color=BLACK,
            linestyle="--",
            linewidth=1.2,
            label=f"threshold {threshold:.3g}",
        )
        axes.plot(threshold_log_odds, threshold, "o", color=BLACK)
    axes.set(xlabel="log-odds", ylabel="score", xlim=(low, high), ylim=(0, 1.03))
    axes.xaxis.set_major_locator(MaxNLocator(MAX_TICK_COUNT + 2, integer=True))


def draw_boundary(axes: Axes, boundary: DecisionBoundary, classes: Sequence[str]) -> None:
    palette = mpl.colormaps["tab10" if len(classes) <= 10 else "tab20"]
    class_styles = {
        label: (_shorten_label(name, MAX_LABEL_LENGTH // 3), to_hex(palette(label % palette.N)))
        for label, name in enumerate(classes)
    }
    legend = {
        NO_LABEL: KIND_STYLES[UNLABELLED],
        **(class_styles or {0: KIND_STYLES[NEGATIVE], 1: KIND_STYLES[POSITIVE]}),
    }
    x, *others = boundary.axes
    _configure_axis(axes, "x", x)
    if not others:
        for label, (name, colour) in class_styles.items():
            axes.plot(x.grid, boundary.probabilities[0, :, label], color=colour, label=name)
        if not classes:
            axes.plot(x.grid, boundary.scores[0], color=BLUE, label="score")
            axes.plot(
                x.grid, boundary.thresholds[0], "--", color=BLACK, linewidth=1.2, label="threshold"
            )
        axes.set(ylabel="score", ylim=(-0.02, 1.02))
        return
    [y] = others
    _configure_axis(axes, "y", y)
    axes.grid(False)
    colormap: Colormap
    cell_values: NDArray[np.number]
    if classes:
        colormap = ListedColormap([_lighten_colour(colour) for _, colour in class_styles.values()])
        cell_values, max_value = boundary.probabilities.argmax(axis=2), len(classes) - 1
    else:
        colormap = LinearSegmentedColormap.from_list(
            "score", [_lighten_colour(BLUE), "white", _lighten_colour(RED)]
        )
        cell_values, max_value = boundary.scores, 1
    axes.pcolormesh(
        x.grid, y.grid, cell_values, cmap=colormap, vmin=0, vmax=max_value, rasterized=True
    )
    for label, (name, colour) in legend.items():
        if (rows := boundary.labels == label).any():
            size = 16 if len(rows) < 300 else 6
            axes.scatter(
                x.sample[rows],
                y.sample[rows],
                size,
                color=colour,
                alpha=0.8,
                linewidths=0,
                label=name,
                rasterized=True,
            )
    margins = to_log_odds(boundary.scores) - to_log_odds(np.minimum(boundary.thresholds, 1.0))
    margins = gaussian_filter(margins, SMOOTHING_SIGMA, mode="nearest")
    if margins.min() < 0 < margins.max():
        axes.contour(x.grid, y.grid, margins, [0.0], colors=BLACK, linewidths=1.6)
        axes.plot([], [], color=BLACK, label="threshold, smoothed")


def _configure_axis(axes: Axes, dimension: str, axis: BoundaryAxis) -> None:
    axes.set(
        **{
            f"{dimension}scale": "log" if axis.logarithmic else "linear",
            f"{dimension}lim": axis.grid[[0, -1]],
            f"{dimension}label": _shorten_label(axis.name, MAX_LABEL_LENGTH),
        }
    )
    ticks = axes.xaxis if dimension == "x" else axes.yaxis
    if axis.logarithmic:
        ticks.set_major_locator(LogLocator(numticks=MAX_TICK_COUNT + 1))
        ticks.set_major_formatter(FuncFormatter(_format_log_tick))
        ticks.set_minor_formatter(NullFormatter())
    else:
        ticks.set_major_locator(MaxNLocator(MAX_TICK_COUNT))


def _format_log_tick(value: float, _: object) -> str:
    return f"{value:,g}" if value < 1e4 else EngFormatter(sep="").format_eng(value)


def _shorten_label(text: str, max_length: int) -> str:
    """Replace the middle of `text` by an ellipsis if it exceeds `max_length` characters."""
    half_length = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half_length]}…{text[-half_length:]}"


def _lighten_colour(colour: str) -> str:
    red, green, blue = (0.72 + 0.28 * channel for channel in to_rgb(colour))
    return to_hex((red, green, blue))
