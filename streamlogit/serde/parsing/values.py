"""The intermediate representation of field values, before they are coerced to a role's type.

Every input format is first converted to this one table, so a value is interpreted identically
whatever its source. A value is a kind and a 64-bit payload. Variable-length kinds also have a size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MISSING = 0
BOOLEAN = 1
INTEGER = 2
UNSIGNED = 3  # an integer of 2**63 or more; the payload holds its bits
FLOAT = 4  # the payload holds the bits of a float64
TIMESTAMP = 5  # the payload is microseconds since the epoch
OTHER = 6  # an object, or a value of an unsupported type
# The remaining kinds have variable length: the payload is the value's offset in the data buffer.
TEXT = 7  # a string or a binary value, which may be invalid UTF-8
VALIDATED_TEXT = 8  # needs no further validation or normalization
VALIDATED_BIG_INTEGER = 9
BIG_INTEGER = 10  # the unvalidated digits of an integer of more than 64 bits
LIST = 11  # a complete msgpack array

type Bytes = NDArray[np.uint8]
# A kind, and its payload or its bytes.
type Value = tuple[int, int | bytes]
# One field index for all rows, or one for each row.
type FieldIndexes = int | NDArray[np.intp]


class FieldValues(NamedTuple):
    """The values of a batch of records. Each array has the shape (fields, rows)."""

    kinds: Bytes
    payloads: NDArray[np.int64]
    sizes: NDArray[np.int32]

    @classmethod
    def create_missing(cls, field_count: int, row_count: int) -> FieldValues:
        shape = field_count, row_count
        return cls(np.zeros(shape, np.uint8), np.empty(shape, np.int64), np.empty(shape, np.int32))

    @property
    def row_count(self) -> int:
        return int(self.kinds.shape[1])

    def select_fields(self, field_indexes: FieldIndexes) -> FieldValues:
        """Return a copy of the fields at `field_indexes`, or 1-D views for a single index."""
        kinds, payloads, sizes = self
        return FieldValues(kinds[field_indexes], payloads[field_indexes], sizes[field_indexes])

    def get_values(
        self, data: bytes, field_indexes: FieldIndexes, row_indexes: NDArray[np.intp]
    ) -> list[Value]:
        """Return the values at `field_indexes` and `row_indexes`, with their bytes from `data`."""
        kinds, payloads, sizes = (array[field_indexes, row_indexes].tolist() for array in self)
        return [
            (kind, data[payload : payload + size] if kind >= TEXT else payload)
            for kind, payload, size in zip(kinds, payloads, sizes, strict=True)
        ]

    def set_values(
        self,
        data: bytes,
        field_indexes: FieldIndexes,
        row_indexes: NDArray[np.intp],
        values: Sequence[Value],
    ) -> bytes:
        """Store `values` at `field_indexes` and `row_indexes`. Return `data` plus their bytes."""
        chunks, offset, payloads, sizes = [data], len(data), [], []
        for _, content in values:
            if isinstance(content, bytes):
                chunks.append(content)
                payloads.append(offset)
                sizes.append(len(content))
                offset += len(content)
            else:
                payloads.append(content)
                sizes.append(0)
        self.kinds[field_indexes, row_indexes] = [kind for kind, _ in values]
        self.payloads[field_indexes, row_indexes] = payloads
        self.sizes[field_indexes, row_indexes] = sizes
        return b"".join(chunks)

    def fill_missing(self, target_index: int, source_index: int) -> None:
        """Copy field `source_index` to the rows in which field `target_index` is missing."""
        is_missing = self.kinds[target_index] == MISSING
        for array in self:
            np.copyto(array[target_index], array[source_index], where=is_missing)
