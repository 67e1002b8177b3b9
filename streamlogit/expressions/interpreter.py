"""A stack machine that executes a `Program`, for one row or for a batch.

`compiler` describes the cells that it operates on. A missing operand makes a computed value
missing and a comparison false.
"""

import math
import sys

import numpy as np
from numpy.typing import NDArray

from streamlogit.expressions.strings import (
    Bytes,
    copy_string,
    count_characters,
    decode_base64_integer,
    find_character_offset,
    find_domain,
    has_match,
    has_substring,
    pack_span,
    unpack_span,
)
from streamlogit.expressions.tree import Opcode
from streamlogit.jit.arithmetic import compute_exp, compute_log
from streamlogit.jit.decorators import jit_inline, jit_internal, kernel
from streamlogit.jit.hashing import hash_bytes

type Cells = NDArray[np.int64]

# An input cell for a value that could not be coerced. It is an error only if it is loaded.
INVALID_CELL = -1
# The statuses of an evaluation. Any other is the index of the invalid input that was loaded.
SUCCESS, HEAP_EXHAUSTED, FILTERED = -1, -2, -3
# A longer concatenation is missing.
MAX_STRING_BYTES = 1 << 20

_UPPERCASE_A, _LOWERCASE_A = b"Aa"
_MIN_NORMAL_NUMBER = sys.float_info.min
_MAX_EXP_ARGUMENT = 700


@jit_inline
def decode_number(cell: int) -> float:
    return np.int64(cell).view(np.float64)


@jit_inline
def encode_number(number: float) -> int:
    """Return the cell of `number`. An infinity is missing, and -0.0 is 0.0."""
    return np.float64(number + 0.0 if math.isfinite(number) else math.nan).view(np.int64)  # type: ignore[return-value]


@jit_inline
def is_true(cell: int) -> bool:
    return abs(decode_number(cell)) > 0


@kernel
def evaluate_rows(
    instructions: Cells,
    entry_points: Cells,
    lookup_tables: Cells,
    has_filter: bool,
    inputs: Cells,
    data: Bytes,
    heap_offset: int,
    stack: Cells,
    results: Cells,
    statuses: NDArray[np.int32],
) -> bool:
    """Evaluate every expression on each row of `inputs`, into `results[expression, row]`.

    A row stops at its first error or, if `has_filter`, when the first expression is not true. That
    is recorded in `statuses`. Returns False if `data` has too little space after `heap_offset`.
    """
    for row_index in range(len(statuses)):
        status = SUCCESS
        for index in range(len(entry_points)):
            status, result, heap_offset = evaluate_expression(
                instructions,
                entry_points[index],
                lookup_tables,
                inputs[row_index],
                data,
                heap_offset,
                stack,
            )
            results[index, row_index] = result
            if status == SUCCESS and has_filter and index == 0 and not is_true(result):
                status = FILTERED
            if status != SUCCESS:
                break
        if status == HEAP_EXHAUSTED:
            return False
        statuses[row_index] = status
    return True


@jit_inline
def evaluate_expression(
    instructions: Cells,
    instruction_index: int,
    lookup_tables: Cells,
    inputs: Cells,
    data: Bytes,
    heap_offset: int,
    stack: Cells,
) -> tuple[int, int, int]:
    """Execute `instructions` from `instruction_index` on one row of `inputs`.

    New strings are written to `data` from `heap_offset`. Returns the status, the result and the
    next heap offset.
    """
    top = -1
    while True:
        opcode, argument = instructions[instruction_index, 0], instructions[instruction_index, 1]
        instruction_index += 1
        if opcode == Opcode.LOAD_INPUT:
            if inputs[argument] == INVALID_CELL:
                return argument, 0, heap_offset
            top += 1
            stack[top] = inputs[argument]
        elif opcode == Opcode.LOAD_CONSTANT:
            top += 1
            stack[top] = argument
        elif opcode == Opcode.RETURN:
            return SUCCESS, stack[top], heap_offset
        elif opcode == Opcode.JUMP:
            instruction_index = argument
        elif opcode == Opcode.JUMP_IF_FALSE:
            instruction_index = instruction_index if is_true(stack[top]) else argument
            top -= 1
        elif opcode == Opcode.LOOK_UP:
            top -= 1
            stack[top] = _look_up_key(lookup_tables, argument, stack[top], stack[top + 1])
        elif opcode <= Opcode.NOT_EQUAL:
            top -= 1
            left, right = decode_number(stack[top]), decode_number(stack[top + 1])
            stack[top] = encode_number(_apply_binary(opcode, left, right))
        elif opcode <= Opcode.IS_NUMBER:
            stack[top] = encode_number(_apply_unary(opcode, decode_number(stack[top])))
        elif opcode <= Opcode.ENDS_WITH:
            top -= 1
            is_match = _compare_strings(opcode, data, stack[top], stack[top + 1])
            stack[top] = encode_number(1.0 if is_match else 0.0)
        elif opcode <= Opcode.UPPER:
            top -= opcode == Opcode.CONCATENATE
            suffix = stack[top + 1] if opcode == Opcode.CONCATENATE else 0
            end_offset = _write_string(opcode, data, stack[top], suffix, heap_offset)
            if end_offset > len(data):
                return HEAP_EXHAUSTED, 0, heap_offset
            stack[top], heap_offset = pack_span(heap_offset, end_offset), end_offset
        elif opcode == Opcode.SLICE:
            top -= 2
            start, stop = decode_number(stack[top + 1]), decode_number(stack[top + 2])
            stack[top] = _slice_string(data, stack[top], start, stop)
        else:
            stack[top] = _apply_string_function(opcode, data, stack[top])


@jit_inline
def _look_up_key(tables: Cells, table_index: int, key: int, default: int) -> int:
    """Binary-search the table at `table_index` for `key`, and return its value or `default`."""
    entry_count, low = tables[table_index], table_index + 1
    high = end_index = low + entry_count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if tables[middle] < key else (low, middle)
    return tables[low + entry_count] if low < end_index and tables[low] == key else default


@jit_inline
def _apply_binary(opcode: int, left: float, right: float) -> float:
    if math.isnan(left) or math.isnan(right):
        return 0.0 if opcode >= Opcode.LESS else math.nan
    if opcode == Opcode.ADD:
        return left + right
    if opcode == Opcode.SUBTRACT:
        return left - right
    if opcode == Opcode.MULTIPLY:
        return left * right
    if opcode == Opcode.DIVIDE:
        return left / right
    if opcode == Opcode.FLOOR_DIVIDE:
        return left // right
    if opcode == Opcode.MODULO:
        return left % right
    if opcode == Opcode.POWER:
        return _compute_power(left, right)
    if opcode == Opcode.MIN:
        return min(left, right)
    if opcode == Opcode.MAX:
        return max(left, right)
    if opcode == Opcode.LESS:
        return left < right
    if opcode == Opcode.LESS_EQUAL:
        return left <= right
    return (left == right) == (opcode == Opcode.EQUAL)


@jit_internal
def _compute_power(base: float, exponent: float) -> float:
    """Return `base ** exponent` without libm, whose results differ between CPUs."""
    if exponent == np.floor(exponent) and abs(exponent) < 2**31:
        result, remaining_bits = 1.0, int(abs(exponent))
        while remaining_bits:
            result *= base if remaining_bits & 1 else 1.0
            base, remaining_bits = base * base, remaining_bits >> 1
        return result if exponent >= 0 else 1 / result
    if exponent == 0.5:
        return math.sqrt(base)
    if base < _MIN_NORMAL_NUMBER:
        return 0.0 if base >= 0 and exponent > 0 else math.nan
    logarithm = exponent * compute_log(base)
    return compute_exp(logarithm) if logarithm <= _MAX_EXP_ARGUMENT else math.nan


@jit_inline
def _apply_unary(opcode: int, number: float) -> float:
    if opcode == Opcode.NOT:
        return not abs(number) > 0
    if opcode == Opcode.IS_NUMBER:
        return not math.isnan(number)
    if opcode == Opcode.ABS:
        return abs(number)
    if opcode == Opcode.SQRT:
        return math.sqrt(number)
    if opcode == Opcode.LOG:
        return compute_log(number) if number >= _MIN_NORMAL_NUMBER else math.nan
    if opcode == Opcode.FLOOR:
        return float(np.floor(number))
    if opcode == Opcode.CEIL:
        return float(np.ceil(number))
    return float(np.trunc(number) if opcode == Opcode.TRUNCATE else np.rint(number))


@jit_internal
def _compare_strings(opcode: int, data: Bytes, text: int, pattern: int) -> bool:
    (start, end), (pattern_start, pattern_end) = unpack_span(text), unpack_span(pattern)
    size_difference = (end - start) - (pattern_end - pattern_start)
    if not text or not pattern:
        return False
    if opcode <= Opcode.STRING_NOT_EQUAL:
        is_equal = size_difference == 0 and has_match(data, start, pattern)
        return is_equal == (opcode == Opcode.STRING_EQUAL)
    if size_difference < 0:
        return False
    if opcode == Opcode.CONTAINS:
        return has_substring(data, text, pattern)
    offset = start if opcode == Opcode.STARTS_WITH else start + size_difference
    return has_match(data, offset, pattern)


@jit_internal
def _write_string(opcode: int, data: Bytes, text: int, suffix: int, offset: int) -> int:
    """Write the result of CONCATENATE, LOWER or UPPER at `offset`, and return its end offset.

    Nothing is written if that is past the end of `data`.
    """
    (start, end), (suffix_start, suffix_end) = unpack_span(text), unpack_span(suffix)
    size = (end - start) + (suffix_end - suffix_start)
    if opcode == Opcode.CONCATENATE and (not text or not suffix or size > MAX_STRING_BYTES):
        return offset
    if offset + size <= len(data):
        first_letter = _UPPERCASE_A if opcode == Opcode.LOWER else _LOWERCASE_A
        first_letter *= opcode != Opcode.CONCATENATE
        suffix_offset = copy_string(data, text, offset, first_letter)
        copy_string(data, suffix, suffix_offset, first_letter)
    return offset + size


@jit_internal
def _slice_string(data: Bytes, text: int, start: float, stop: float) -> int:
    if math.isnan(start) or math.isnan(stop):
        return 0
    start_offset = find_character_offset(data, text, start)
    return pack_span(start_offset, find_character_offset(data, text, stop))


@jit_internal
def _apply_string_function(opcode: int, data: Bytes, text: int) -> int:
    if opcode == Opcode.HASH:
        start, end = unpack_span(text)
        return np.int64(hash_bytes(data, start, end))  # type: ignore[return-value]
    if opcode == Opcode.DOMAIN:
        return find_domain(data, text)
    if opcode == Opcode.LENGTH:
        return encode_number(float(count_characters(data, text)) if text else math.nan)
    return encode_number(decode_base64_integer(data, text))
