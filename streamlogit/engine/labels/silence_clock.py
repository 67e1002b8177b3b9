"""The time up to which the absence of a label counts as evidence.

It follows the event clock only while reports arrive at about their usual rate. Advancing it costs
the reports that were expected meanwhile, and each report that arrives pays for one. So it stops in
a label outage, and events wait longer. A backlog of reports then moves it on step by step, which
interleaves them with the silence of the same period. If reports resume without a backlog, the
period is skipped, and its silence is never learned.
"""

from typing import Annotated

from streamlogit.engine.labels.clock import DAY_SECONDS
from streamlogit.engine.labels.delay_distribution import BUCKET_COUNT
from streamlogit.jit.decorators import jit_inline
from streamlogit.jit.structs import Bool, Float64, Int64, Int64Array, Struct, stored_as

MAX_MISSING_REPORTS = 12.0
# This fraction of a backlog's credit is spent after its last report. The error of a report that
# follows its event's silence does not shrink as scores rise, so a backlog must end with silence.
RESERVED_CREDIT_FRACTION = 0.5
MAX_LAG_WAITS = 3.0  # Past this lag, time is skipped, which bounds the number of stored events.


class SilenceClock(Struct):
    time: Float64 = stored_as("time")  # on the event clock's `elapsed` scale
    credit: Float64 = stored_as("credit")  # reports received less reports expected
    # The reports since the clock stalled, and when they became too many to be stragglers.
    resumed_report_count: Int64 = stored_as("resumed_reports")
    resumed_time: Float64 = stored_as("resumed_time")
    skip_end_time: Float64 = stored_as("skip_end")
    is_stalled: Bool = stored_as("is_stalled")
    # By age bucket: the sequence number of the oldest event that has not left it.
    cursors: Annotated[Int64Array, BUCKET_COUNT] = stored_as("cursors")


@jit_inline
def _get_stall_seconds(wait: float) -> float:
    return min(wait / 4, 3 * DAY_SECONDS)


@jit_inline
def is_stalled(silence: SilenceClock, time: float, wait: float) -> bool:
    """Return whether `silence` is so far behind `time` that reports have evidently stopped."""
    return time - silence.time > _get_stall_seconds(wait)


@jit_inline
def credit_report(silence: SilenceClock, time: float, wait: float) -> None:
    """Record a report that arrives at `time`."""
    if is_stalled(silence, time, wait):
        silence.credit += 1
        silence.resumed_report_count += 1
        if silence.resumed_report_count == MAX_MISSING_REPORTS:
            silence.resumed_time = time
    else:
        # A deficit is repaid twice as fast, so that half the usual rate keeps the clock running.
        silence.credit += 2 if silence.credit < 0 else 1


@jit_inline
def update_skip(silence: SilenceClock, time: float, wait: float) -> None:
    """Decide, at `time`, whether the reports that `silence` is waiting for have been lost."""
    silence.is_stalled = is_stalled(silence, time, wait)
    if not silence.is_stalled:
        silence.resumed_report_count = 0
        return
    has_resumed = silence.resumed_report_count >= MAX_MISSING_REPORTS
    if has_resumed and time - silence.resumed_time > _get_stall_seconds(wait) / 2:
        silence.skip_end_time, silence.resumed_report_count = silence.resumed_time, 0


@jit_inline
def is_skipping(silence: SilenceClock, time: float, wait: float) -> bool:
    is_overdue = not has_credit(silence, False) and silence.time < time - MAX_LAG_WAITS * wait
    return is_overdue or silence.time < silence.skip_end_time


@jit_inline
def has_credit(silence: SilenceClock, is_between_labels: bool) -> bool:
    """Return whether `silence` may advance. Between labels, it does not go into deficit."""
    if is_between_labels:
        return silence.credit > RESERVED_CREDIT_FRACTION * silence.resumed_report_count
    return silence.credit > -MAX_MISSING_REPORTS
