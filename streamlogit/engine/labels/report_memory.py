"""What users have reported about mail: message fingerprints, sender preferences and reporter debt.

A report takes only a bounded gradient step, so these tables give it its immediate effect. Each is a
fixed-size, 4-way set-associative cache that evicts the oldest entry of a set.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.decorators import jit_inline, jit_internal
from streamlogit.jit.structs import Float64, Int64, Struct, StructArray, UInt64, stored_as

WAY_COUNT = 4
REPORT_SET_COUNT = 1 << 16
REPORTER_SLOT_COUNT = 1 << 14
NOT_REPORTED, REPORTED_NEGATIVE, REPORTED_POSITIVE = range(3)
_VALUE_MASK = np.uint64(3)

# Each report that contradicts the model adds 1 to its reporter's debt, and each other one repays a
# little. The weights of a burst of contradictions sum to about DEBT_SCALE, however many there are.
DEBT_SCALE = 5.0
DEBT_REPAYMENT = 0.1
DEBT_DECAY_SECONDS = 86400.0
# A reporter who confirms a negative decision is taken to be labelling a corpus, and not stating
# preferences, for this many further reports.
CORPUS_REPORT_COUNT = 100


class Reporter(Struct):
    key: UInt64 = stored_as("key")
    debt: Float64 = stored_as("debt")
    time: Float64 = stored_as("time")  # of the last report, on the clock's `elapsed` scale
    corpus_report_count: Int64 = stored_as("corpus_reports")  # remaining


class ReportMemory(NamedTuple):
    reports: NDArray[np.uint64]  # (sets, ways): a key, with its value in the low two bits
    reporters: StructArray[Reporter]  # direct-mapped


def create_report_memory(is_enabled: bool) -> ReportMemory:
    return ReportMemory(
        np.zeros((REPORT_SET_COUNT * is_enabled, WAY_COUNT), np.uint64),
        Reporter.create_array(REPORTER_SLOT_COUNT * is_enabled),
    )


@jit_inline
def _get_set_index(memory: ReportMemory, key: np.uint64) -> np.uint64:
    return (key >> np.uint64(32)) % np.uint64(len(memory.reports))


@jit_internal
def get_report(memory: ReportMemory, key: np.uint64) -> int:
    """Return the value that was last set for `key`, or NOT_REPORTED."""
    for entry in memory.reports[_get_set_index(memory, key), :]:
        if entry ^ key <= _VALUE_MASK:
            return int(np.int64(entry & _VALUE_MASK))
    return NOT_REPORTED


@jit_internal
def set_report(memory: ReportMemory, key: np.uint64, value: int) -> None:
    entries, way = memory.reports[_get_set_index(memory, key), :], 0
    while way < WAY_COUNT - 1 and entries[way] ^ key > _VALUE_MASK:
        way += 1
    if value == NOT_REPORTED and entries[way] ^ key > _VALUE_MASK:
        return
    for index in range(way, 0, -1):
        entries[index] = entries[index - 1]
    entries[0] = key & ~_VALUE_MASK | np.uint64(value)


@jit_internal
def charge_reporter(
    memory: ReportMemory, key: np.uint64, time: float, is_contradiction: bool, is_positive: bool
) -> tuple[float, bool]:
    """Add a report at `time` to the debt of reporter `key`.

    Return the report's weight, from 0 to 1, and whether the reporter is labelling a corpus.
    """
    reporter = memory.reporters[key % np.uint64(len(memory.reporters))]
    age = max(time - reporter.time, 0.0)
    debt = reporter.debt / (1.0 + age / DEBT_DECAY_SECONDS) if reporter.key == key else 0.0
    remaining_count = max(reporter.corpus_report_count - 1, 0) if reporter.key == key else 0
    is_confirmation = not (is_positive or is_contradiction)
    reporter.corpus_report_count = CORPUS_REPORT_COUNT if is_confirmation else remaining_count
    reporter.key, reporter.time = key, time
    reporter.debt = debt + 1.0 if is_contradiction else max(debt - DEBT_REPAYMENT, 0.0)
    divisor = 1.0 + debt / DEBT_SCALE
    return 1.0 / (divisor * divisor), reporter.corpus_report_count > 0
