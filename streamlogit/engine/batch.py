"""The engine's inputs: batches of events and labels, in columns.

Kernels are compiled once, for exactly these dtypes, C-contiguous and writable. They check no
bounds, so the code that builds a batch must keep its offsets inside its data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.jit.hashing import hash_spans

NO_LABEL = -1
RETRACTION = -2  # in a LabelBatch: withdraws the label of a mail
# An action is an index into ACTIONS. The values are stored.
ACTIONS = ("allow", "review", "block")
NO_ACTION, ALLOW, REVIEW, BLOCK = -1, 0, 1, 2
NO_RULE = -1
# The engine reads at most this many bytes of one value.
MAX_TEXT_BYTES = 4000
MAX_CATEGORY_BYTES = 200
# A mail's body is its visible text and, if it has any, the separator and its hidden text.
MAX_BODY_BYTES = 128 << 10
HIDDEN_TEXT_SEPARATOR = ord("\n")


class BinaryArray(NamedTuple):
    """A 2-D array of byte strings. Value (r, c) is `data[starts[r, c]:ends[r, c]]`.

    An empty value is a missing one.
    """

    data: NDArray[np.uint8]
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]

    @classmethod
    def from_values(cls, values: Sequence[bytes], row_count: int, column_count: int) -> BinaryArray:
        """Build an array of shape (`row_count`, `column_count`) from row-major `values`."""
        shape = row_count, column_count
        lengths = np.fromiter(map(len, values), np.int32, len(values)).reshape(shape)
        ends = np.cumsum(lengths, dtype=np.int32).reshape(shape)
        return cls(np.frombuffer(bytearray().join(values), np.uint8), ends - lengths, ends)

    def get_value(self, row: int, column: int = 0) -> bytes:
        return self.data[self.starts[row, column] : self.ends[row, column]].tobytes()

    def compute_hashes(self) -> NDArray[np.uint64]:
        """Return the hash of each value, or zero where it is missing."""
        hashes = np.empty(self.starts.shape, np.uint64)
        hash_spans(self.data, self.starts, self.ends, hashes)
        return hashes


class EventBatch(NamedTuple):
    """Events in the order they are decided. Columns follow the order of the config's lists."""

    ids: BinaryArray  # one column of UTF-8; an integer id is its decimal digits
    times: NDArray[np.float64]  # `events.time`, in seconds since the epoch; NaN if missing
    amounts: NDArray[np.float64]  # NaN if missing
    labels: NDArray[np.int8]  # 0 or 1, or an index into model.classes; or NO_LABEL
    numbers: NDArray[np.float64]  # (rows, numbers); NaN if missing
    categories: BinaryArray  # (rows, categories) of UTF-8
    entities: NDArray[np.uint64]  # (rows, entities): `BinaryArray.compute_hashes` of the keys
    texts: BinaryArray  # (rows, text_columns) of normalized UTF-8, then a mail's MAIL_KEYS
    actions: NDArray[np.int8]  # `events.action`: what was really done; or NO_ACTION
    arrival_times: NDArray[np.float64]  # the Kafka timestamp, in seconds; NaN if there is none
    rule_operands: NDArray[np.int64]  # (rows, operands) of cells; see `policy.rules`

    @property
    def row_count(self) -> int:
        return len(self.times)


class LabelBatch(NamedTuple):
    """Feedback that arrives apart from its events. Each row has a label, an action or both."""

    ids: NDArray[np.uint64]  # `BinaryArray.compute_hashes` of the ids
    times: NDArray[np.float64]  # when each became known; NaN for now
    labels: NDArray[np.int8]  # or NO_LABEL
    actions: NDArray[np.int8]  # or NO_ACTION
    reporters: NDArray[np.uint64]  # the hash of who gave each label; zero if unknown

    @property
    def row_count(self) -> int:
        return len(self.times)


def create_empty_events(
    number_count: int, category_count: int, entity_count: int, text_count: int
) -> EventBatch:
    return EventBatch(
        ids=BinaryArray.from_values([], 0, 1),
        times=np.zeros(0),
        amounts=np.zeros(0),
        labels=np.zeros(0, np.int8),
        numbers=np.zeros((0, number_count)),
        categories=BinaryArray.from_values([], 0, category_count),
        entities=np.zeros((0, entity_count), np.uint64),
        texts=BinaryArray.from_values([], 0, text_count),
        actions=np.zeros(0, np.int8),
        arrival_times=np.zeros(0),
        rule_operands=np.zeros((0, 0), np.int64),
    )


def create_empty_labels() -> LabelBatch:
    hashes, codes = np.zeros(0, np.uint64), np.zeros(0, np.int8)
    return LabelBatch(hashes, np.zeros(0), codes, codes, hashes)
