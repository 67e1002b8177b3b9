"""The roles in which a field can be read, and the table that assigns fields to them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Role(IntEnum):
    """Determines the type to which a field's values are coerced."""

    ID = 0
    LABEL = 1
    ACTION = 2
    TIME = 3
    AMOUNT = 4
    NUMBER = 5
    CATEGORY = 6
    ENTITY = 7
    TEXT = 8
    DATE = 9  # TIME, for a field whose name suggests that a number is not in seconds
    # Only for the operands of expressions.
    NUMBER_OR_TIME = 10
    TRUTH = 11
    PRESENCE = 12


class Binding(NamedTuple):
    """One field in one role. A field may have several bindings."""

    role: Role
    field_name: str | None  # None for a role that the config leaves unset
    column_index: int  # in the role's output array


class BindingTable:
    """`bindings` for kernels: a row of `array` is a role, a field index and a column index."""

    def __init__(
        self, bindings: Sequence[Binding], field_indexes: Mapping[str | None, int]
    ) -> None:
        self.bindings = bindings
        self.column_counts = Counter(binding.role for binding in bindings)
        rows = [(role, field_indexes[name], column_index) for role, name, column_index in bindings]
        self.array = np.array(rows, np.intp).reshape(-1, 3)


def bind_fields(field_names: Mapping[Role, Sequence[str | None]]) -> list[Binding]:
    """Bind the `field_names` of each role to consecutive columns."""
    return [
        Binding(role, name, column_index)
        for role, names in field_names.items()
        for column_index, name in enumerate(names)
    ]
