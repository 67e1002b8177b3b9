"""Runs the engine over a file, with learning (`replay`) or without it (`score`)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from streamlogit.config import Settings
from streamlogit.engine.engine import Engine
from streamlogit.engine.results import DecisionBatch
from streamlogit.offline.backtest.feature_file import open_feature_file
from streamlogit.offline.backtest.outcomes import Outcomes
from streamlogit.offline.backtest.summary import Summary, SummaryBuilder
from streamlogit.offline.backtest.writer import open_decision_file
from streamlogit.offline.event_stream import EventStream, StreamBatch
from streamlogit.offline.prefetch import run_in_background


class Observer(Protocol):
    def add_decisions(self, batch: StreamBatch, decisions: DecisionBatch) -> None:
        """Record the `decisions` for every event of `batch`, during the run."""

    def add_outcomes(self, outcomes: Outcomes) -> None:
        """Record the `outcomes` that the metrics cover, after the run."""


class ReplayResult[ObserverType: Observer](NamedTuple):
    engine: Engine
    summary: Summary
    observer: ObserverType | None


def replay_stream[ObserverType: Observer](
    stream: EventStream,
    create_engine: Callable[[], Engine],
    *,
    out: Path | None = None,
    features: Path | None = None,
    observe: Callable[[Settings], ObserverType] | None = None,
) -> ReplayResult[ObserverType]:
    """Score and then learn from each event of `stream`, on an engine from `create_engine`.

    Decisions are written to `out`, and passed to the observer that `observe` creates. Each event's
    feature values are written to `features`.
    """
    delay, explain = stream.label_delay, bool(out or observe)

    def process_batches(batches: Iterator[StreamBatch]) -> ReplayResult[ObserverType]:
        engine = create_engine()
        builder, observer = SummaryBuilder(stream), observe(stream.settings) if observe else None
        with (
            _open_recorder(stream, out, builder, observer) as record,
            open_feature_file(features, stream, engine)
            if features
            else nullcontext() as add_features,
        ):
            for batch in batches:
                if batch.labels is not None:
                    engine.apply_labels(batch.labels)
                if add_features:
                    decisions, values = engine.decide_with_values(
                        batch.events, label_delay=delay, explain=explain
                    )
                    add_features(batch, decisions, values)
                else:
                    decisions = engine.decide(batch.events, label_delay=delay, explain=explain)
                record(batch, decisions)
        add_outcomes = observer.add_outcomes if observer else None
        summary = builder.build_summary(engine.get_statistics(), add_outcomes)
        return ReplayResult(engine, summary, observer)

    return stream.run(process_batches)


def score_stream(stream: EventStream, engine: Engine, out: Path) -> Summary:
    """Score `stream` with `engine`, without changing it, and write the decisions to `out`."""

    def process_batches(batches: Iterator[StreamBatch]) -> Summary:
        builder = SummaryBuilder(stream)
        with _open_recorder(stream, out, builder) as record:
            for batch in batches:
                record(batch, engine.score(batch.events))
        return builder.build_summary(engine.get_statistics())

    return stream.run(process_batches)


@contextmanager
def _open_recorder(
    stream: EventStream, out: Path | None, builder: SummaryBuilder, observer: Observer | None = None
) -> Iterator[Callable[[StreamBatch, DecisionBatch], None]]:
    """Yield a callback that passes decisions to `out`, `builder` and `observer` on a thread."""

    def record_decisions(batch: StreamBatch, decisions: DecisionBatch) -> None:
        write(batch, decisions)
        builder.add_decisions(batch, decisions)
        if observer:
            observer.add_decisions(batch, decisions)

    with (
        open_decision_file(out, stream.settings, stream.reordered) as write,
        run_in_background(record_decisions) as submit,
    ):
        yield submit
