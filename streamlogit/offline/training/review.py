"""Evaluates a fit on its own file, which also calibrates a moving threshold."""

from collections.abc import Callable

from msgspec.structs import replace

from streamlogit.config import Settings
from streamlogit.engine.engine import Engine
from streamlogit.offline.backtest.replay import Observer, ReplayResult, replay_stream
from streamlogit.offline.event_stream import EventStream
from streamlogit.offline.training.fit import Fit
from streamlogit.storage.scratch import ScratchFile

IN_SAMPLE_NOTE = (
    "These figures are from the rows that were fitted. Use replay to estimate those of new rows."
)


def evaluate_fit[ObserverType: Observer](
    stream: EventStream, fit: Fit, observe: Callable[[Settings], ObserverType] | None
) -> ReplayResult[ObserverType]:
    """Score `stream` with the weights of `fit`. The result's engine is the finished model."""
    scorer, summary, observer = replay_stream(
        stream, lambda: _create_scorer(fit.engine), observe=observe
    )
    summary = replace(summary, notes=[*summary.notes, *fit.notes, IN_SAMPLE_NOTE])
    fit.engine.copy_threshold_from(scorer)  # A moving one is found from scores.
    return ReplayResult(fit.engine, summary, observer)


def _create_scorer(fitted: Engine) -> Engine:
    """Return an engine with the weights of `fitted`, locked, and with empty profiles."""
    settings = fitted.settings
    model = replace(settings.model, guard=False)
    labels = settings.labels and replace(settings.labels, flags_block=False)  # as in the fit
    scorer = Engine(replace(settings, model=model, labels=labels), ScratchFile(None))
    scorer.rollback(fitted.capture())
    scorer.lock_weights()
    return scorer
