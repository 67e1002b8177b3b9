"""Evaluates expressions on `FieldValues`: coerces their operands, then runs the interpreter."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.engine.columns import gather_spans
from streamlogit.expressions.compiler import compile_program
from streamlogit.expressions.interpreter import (
    FILTERED,
    INVALID_CELL,
    SUCCESS,
    Cells,
    evaluate_rows,
)
from streamlogit.expressions.tree import (
    Aggregate,
    Coercion,
    Constant,
    Field,
    Node,
    Opcode,
    Type,
    iterate_fields,
)
from streamlogit.serde.parsing.coercion_fallback import coerce_with_fallback
from streamlogit.serde.parsing.field_extractor import FieldExtractor, RawBatch
from streamlogit.serde.parsing.label_vocabulary import Vocabulary
from streamlogit.serde.parsing.lists import MAX_LIST_ITEM_COUNT, ListColumn, warm_up
from streamlogit.serde.parsing.operand_coercion import coerce_operands
from streamlogit.serde.parsing.roles import Binding, BindingTable, Role
from streamlogit.serde.parsing.scalars import MAX_INTEGER_BYTES
from streamlogit.serde.parsing.values import BOOLEAN, FLOAT, MISSING, TEXT, Bytes, FieldValues
from streamlogit.serde.rejects import InvalidRecordError, RowErrors

_OPERAND_ROLES = {
    Coercion.NUMBER: Role.NUMBER_OR_TIME,
    Coercion.TIME: Role.TIME,
    Coercion.STRING: Role.CATEGORY,
    Coercion.RAW_STRING: Role.TEXT,
    Coercion.TRUTH: Role.TRUTH,
    Coercion.IS_PRESENT: Role.PRESENCE,
}


class Evaluation(NamedTuple):
    results: Cells  # (expressions, rows); undefined in a row that is not `is_complete`
    string_data: Bytes
    is_complete: NDArray[np.bool_]
    is_filtered: NDArray[np.bool_]
    errors: RowErrors


@dataclass
class _Operands:
    cells: Cells  # (rows, inputs)
    string_data: Bytes
    parsed_mask: NDArray[np.bool_]
    unparsed_count: int
    heap_offset: int


class ExpressionEvaluator:
    """Evaluates `trees` on values whose fields are at `field_indexes`.

    If `has_filter`, the first tree is a condition, and the others are skipped where it is false.
    If `is_lenient`, an invalid value is missing instead of an error.
    """

    def __init__(
        self,
        trees: Sequence[Node],
        field_indexes: Mapping[str | None, int],
        has_filter: bool = False,
        is_lenient: bool = False,
    ) -> None:
        self._program = compile_program(trees)
        self._field_indexes, self._has_filter = field_indexes, has_filter
        self._is_lenient = is_lenient
        self._vocabulary = Vocabulary(())
        bindings = []
        self._list_tests: dict[int, str] = {}
        self._aggregators: dict[int, _Aggregator] = {}
        for input_index, node in enumerate(self._program.inputs):
            match node:
                case Field(name, Coercion.IS_LIST):
                    self._list_tests[input_index] = name
                case Field(name, Coercion() as coercion):
                    bindings.append(Binding(_OPERAND_ROLES[coercion], name, input_index))
                case Aggregate():
                    self._aggregators[input_index] = _Aggregator(node)
                case _:
                    raise TypeError(f"{node} is not an input that a record supplies")
        self._binding_table = BindingTable(bindings, field_indexes)

    def evaluate_batch(self, data: bytes, values: FieldValues) -> Evaluation:
        operands, input_errors = self._load_inputs(data, values)
        program, string_data = self._program, operands.string_data
        results = np.zeros((len(program.entry_points), values.row_count), np.int64)
        statuses, stack = (
            np.empty(values.row_count, np.int32),
            np.empty(program.stack_size, np.int64),
        )
        while not evaluate_rows(
            program.instructions,
            program.entry_points,
            program.lookup_tables,
            self._has_filter,
            operands.cells,
            string_data,
            operands.heap_offset,
            stack,
            results,
            statuses,
        ):
            string_data = np.concatenate([string_data, np.empty(len(string_data) + 1, np.uint8)])
        errors = {
            row: input_errors[statuses[row], row] for row in np.flatnonzero(statuses >= 0).tolist()
        }
        return Evaluation(results, string_data, statuses == SUCCESS, statuses == FILTERED, errors)

    def _load_inputs(
        self, data: bytes, values: FieldValues
    ) -> tuple[_Operands, dict[tuple[int, int], InvalidRecordError]]:
        """Return the input cells, and the error of each invalid one by input and row index."""
        table = self._binding_table
        operands, value_errors = coerce_with_fallback(
            self._run_kernel, data, values, table, self._vocabulary
        )
        errors = {
            (table.bindings[binding_index].column_index, row_index): error
            for (binding_index, row_index), error in value_errors.items()
        }
        numbers = operands.cells.view(np.float64)
        get_lists = functools.cache(
            lambda name: ListColumn(data, values, self._field_indexes[name])
        )
        for input_index, name in self._list_tests.items():
            numbers[:, input_index] = get_lists(name).is_list
        for input_index, aggregator in self._aggregators.items():
            lists = get_lists(aggregator.aggregate.name)
            numbers[:, input_index], row_errors = aggregator.reduce_lists(lists)
            numbers[list(row_errors), input_index] = np.nan
            errors |= {(input_index, row_index): error for row_index, error in row_errors.items()}
        for input_index, row_index in () if self._is_lenient else errors:
            operands.cells[row_index, input_index] = INVALID_CELL
        return operands, errors

    def _run_kernel(
        self, data: bytes, values: FieldValues, bindings: NDArray[np.intp]
    ) -> _Operands:
        literals, row_count = self._program.literals, values.row_count
        cells = np.empty((row_count, len(self._program.inputs)), np.int64)
        parsed_mask = np.empty((len(bindings), row_count), np.bool_)
        # A field is written at most twice: normalized and raw.
        capacity = len(literals) + 2 * len(data) + parsed_mask.size * MAX_INTEGER_BYTES
        string_data = np.empty(capacity, np.uint8)
        string_data.data[: len(literals)] = literals
        inputs = np.frombuffer(data, np.uint8), *values, bindings
        result = coerce_operands(*inputs, cells, string_data, len(literals), parsed_mask)
        return _Operands(cells, string_data, parsed_mask, *result)


class _Aggregator:
    """Computes `aggregate` by evaluating its element on a batch of the lists' items."""

    def __init__(self, aggregate: Aggregate) -> None:
        warm_up()  # Otherwise the first non-empty list would wait for the compiler.
        self.aggregate = aggregate
        self._extractor = FieldExtractor(
            [field.name for field in iterate_fields(aggregate.element)]
        )
        self._evaluator = ExpressionEvaluator([aggregate.element], self._extractor.field_indexes)

    def reduce_lists(self, lists: ListColumn) -> tuple[NDArray[np.float64], RowErrors]:
        """Return the result for each row of `lists`, and the errors. Missing items are ignored."""
        name, reduction = self.aggregate.name, self.aggregate.reduction
        error = InvalidRecordError("bad_number", f'"{name}" is not a list')
        errors = dict.fromkeys(np.flatnonzero(lists.is_invalid).tolist(), error)
        results = np.where(lists.is_list & (reduction == Opcode.ADD), 0.0, np.nan)
        if reduction == Opcode.ADD and self.aggregate.element == Constant(1, Type.NUMBER):
            return results + lists.item_counts, errors
        for row_index in np.flatnonzero(lists.item_counts > MAX_LIST_ITEM_COUNT).tolist():
            errors[row_index] = InvalidRecordError(
                "too_large",
                f'"{name}" has {lists.item_counts[row_index]:,} items;'
                f" the limit is {MAX_LIST_ITEM_COUNT:,}",
            )
        for row_indexes, records in lists.iterate_items():
            items = self._extractor.extract_batch(records)
            evaluation = self._evaluator.evaluate_batch(items.data, items.values)
            numbers = evaluation.results[0].view(np.float64)
            item_rows = row_indexes.repeat(lists.item_counts[row_indexes])
            with np.errstate(over="ignore", invalid="ignore"):
                if reduction == Opcode.ADD:
                    np.add.at(results, item_rows, np.nan_to_num(numbers))
                else:
                    (np.fmin if reduction == Opcode.MIN else np.fmax).at(
                        results, item_rows, numbers
                    )
            for item_index, error in evaluation.errors.items():
                item_error = InvalidRecordError(error.cause, f'in "{name}", {error.detail}')
                errors.setdefault(int(item_rows[item_index]), item_error)
        return np.where(np.isfinite(results), results, np.nan), errors


class FieldDeriver:
    """Applies the condition `filter_tree`, and stores the value of each tree in `derived`."""

    def __init__(
        self,
        filter_tree: Node | None,
        derived: Mapping[str, Node],
        field_indexes: Mapping[str | None, int],
    ) -> None:
        trees = [filter_tree, *derived.values()] if filter_tree else list(derived.values())
        self._evaluator = ExpressionEvaluator(trees, field_indexes, filter_tree is not None)
        # The index of each field's result, its index in the values, and its type.
        self._outputs = [
            (result_index, field_indexes[name], tree.type)
            for result_index, (name, tree) in enumerate(derived.items(), len(trees) - len(derived))
        ]

    def derive_fields(self, batch: RawBatch) -> tuple[RawBatch, NDArray[np.bool_]]:
        """Return `batch` with its derived fields, and a mask of the rows that are filtered out.

        Every field of such a row is made missing, so that none of them can be rejected.
        """
        data, values, errors = batch
        evaluation = self._evaluator.evaluate_batch(data, values)
        chunks, data_size = [data], len(data)
        for result_index, field_index, result_type in self._outputs:
            cells = evaluation.results[result_index]
            kinds, payloads, sizes = values.select_fields(field_index)
            if result_type == Type.STRING:
                starts, ends = (cells >> 32).astype(np.int32), cells.astype(np.int32)
                chunks.append(gather_spans(evaluation.string_data, starts, ends).tobytes())
                kinds[:], payloads[:], sizes[:] = TEXT, starts, ends - starts
                payloads += data_size
                data_size += len(chunks[-1])
            elif result_type == Type.BOOLEAN:
                numbers = cells.view(np.float64)
                kinds[:], payloads[:] = np.where(np.isnan(numbers), MISSING, BOOLEAN), numbers != 0
            else:
                kinds[:], payloads[:] = FLOAT, cells
        values.kinds[:] *= evaluation.is_complete
        evaluation.is_filtered[list(errors)] = False
        return RawBatch(
            b"".join(chunks), values, evaluation.errors | errors
        ), evaluation.is_filtered
