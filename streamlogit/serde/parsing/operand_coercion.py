"""The fast path of coercion for the fields that expressions read: `FieldValues` to input cells."""

import numpy as np
from numpy.typing import NDArray

from streamlogit.expressions.interpreter import Cells, encode_number
from streamlogit.expressions.strings import pack_span
from streamlogit.jit.decorators import jit_inline, kernel
from streamlogit.serde.parsing.coercion import (
    MAX_RAW_TEXT_BYTES,
    coerce_number,
    coerce_time,
    load_value,
    write_key,
    write_text,
)
from streamlogit.serde.parsing.msgpack_scanner import read_item
from streamlogit.serde.parsing.roles import Role
from streamlogit.serde.parsing.scalars import parse_iso_timestamp
from streamlogit.serde.parsing.values import LIST, MISSING, TEXT, TIMESTAMP, Bytes


@kernel
def coerce_operands(
    data: Bytes,
    kinds: Bytes,
    payloads: NDArray[np.int64],
    sizes: NDArray[np.int32],
    bindings: NDArray[np.intp],
    cells: Cells,
    string_data: Bytes,
    offset: int,
    parsed_mask: NDArray[np.bool_],
) -> tuple[int, int]:
    """Coerce the field of each row of `bindings` into its column of `cells`.

    Strings are written to `string_data` from `offset`. Returns the number of values that were not
    parsed, and the end offset of the strings.
    """
    unparsed_count = 0
    for binding_index in range(len(bindings)):
        role, field_index = bindings[binding_index, 0], bindings[binding_index, 1]
        field = kinds[field_index], payloads[field_index], sizes[field_index]
        for row in range(len(cells)):
            kind, payload, size = load_value(field, row)
            if role in (Role.CATEGORY.value, Role.TEXT.value):
                arguments = data, kind, payload, size, string_data, offset, MAX_RAW_TEXT_BYTES
                end, is_parsed = (
                    write_key(*arguments) if role == Role.CATEGORY else write_text(*arguments)
                )
                cell, offset = pack_span(offset, end), end
            else:
                number, is_parsed = _coerce_numeric(role, data, kind, payload, size)
                cell = encode_number(number)
            cells[row, bindings[binding_index, 2]] = cell
            parsed_mask[binding_index, row] = is_parsed
            unparsed_count += not is_parsed
    return unparsed_count, offset


@jit_inline
def _coerce_numeric(
    role: int, data: Bytes, kind: int, payload: int, size: int
) -> tuple[float, bool]:
    """Coerce a value for `role`, one of those whose cell is a number."""
    if role == Role.TIME:
        return coerce_time(False, data, kind, payload, size)
    if role == Role.PRESENCE:
        return 0.0 if kind == MISSING else 1.0, True
    number, is_parsed = coerce_number(data, kind, payload, size)
    if role == Role.TRUTH:
        if kind == LIST:
            return 1.0 if read_item(data, payload, payload + size)[1] else 0.0, True
        return 1.0 if abs(number) > 0 or not is_parsed else 0.0, True
    if not is_parsed and kind == TEXT:
        kind, payload = parse_iso_timestamp(data, payload, payload + size)
    return (payload / 1e6, True) if kind == TIMESTAMP else (number, is_parsed)
