"""Formats benchmark results as a table and a chart."""

import statistics

import msgspec

PRODUCT = "streamlogit"
PRODUCT_LINEAR = f'{PRODUCT} with encoding = "linear"'
RELAY = "aiokafka relay that does nothing"
RATE = "events/s"


class Result(msgspec.Struct):
    benchmark: str
    unit: str
    runs: dict[str, list[float]]  # by candidate
    target: str = ""
    met: bool | None = None

    def get_median(self, candidate):
        return statistics.median(self.runs[candidate])

    @property
    def fastest_peer(self):
        return max(
            self.runs.keys() - {PRODUCT, PRODUCT_LINEAR, RELAY}, key=self.get_median, default=None
        )

    @property
    def ratio(self):
        return self.get_median(PRODUCT) / self.get_median(self.fastest_peer)


def compare_rates(benchmark, runs, target_ratio):
    """Return a `Result` whose target is `target_ratio` times the fastest peer's rate."""
    result = Result(benchmark, RATE, runs, f"{target_ratio:g}× the fastest peer")
    result.met = result.ratio >= target_ratio
    return result


def run_interleaved(run_count, candidates):
    """Run `candidates` round-robin `run_count` times, so that load changes affect all equally."""
    runs = {name: [] for name in candidates}
    for _ in range(run_count):
        for name, measure in candidates.items():
            runs[name].append(measure())
    return runs


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(results):
    """Format `results` as a Markdown table with aligned columns."""
    rows = [["Work", "Who", "Median", "Range", "Ours ÷ theirs", "Target"]]
    for result in results:
        outcome = (
            "" if result.met is None else f"{result.target}: {'met' if result.met else 'MISSED'}"
        )
        for index, (name, runs) in enumerate(result.runs.items()):
            median, compared = result.get_median(name), PRODUCT in result.runs and name != PRODUCT
            rows.append(
                [
                    "" if index else result.benchmark,
                    name,
                    f"{_format_number(median)} {result.unit}",
                    f"{_format_number(min(runs))} to {_format_number(max(runs))}",
                    f"{result.get_median(PRODUCT) / median:.2f}×" if compared else "",
                    "" if index else outcome,
                ]
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def draw_chart(results, path):
    """Save to `path` a chart of streamlogit's rate divided by the fastest peer's."""
    from matplotlib.figure import Figure

    comparisons = [result for result in results if result.unit == RATE and result.target]
    figure = Figure((10, 0.9 + 0.55 * len(comparisons)), layout="constrained")
    axes = figure.add_subplot()
    bars = axes.barh(
        [comparison.benchmark for comparison in comparisons],
        [comparison.ratio for comparison in comparisons],
        0.6,
        color="#2f6fb7",
    )
    notes = [
        f"{comparison.ratio:.1f}×: {_format_number(comparison.get_median(PRODUCT))} a second\n"
        f"against {_format_number(comparison.get_median(comparison.fastest_peer))}"
        f" for {comparison.fastest_peer}"
        for comparison in comparisons
    ]
    axes.bar_label(bars, notes, padding=6, fontsize=8)
    axes.axvline(1, color="#1c2430", linewidth=1, linestyle="--")
    axes.set(xlabel="streamlogit's events a second ÷ the fastest peer's")
    axes.set_xlim(0, 1.7 * max((comparison.ratio for comparison in comparisons), default=1))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
