"""Parses rules, and finds the first that matches an event.

A condition is split in two. Its parts that read only the record are *operands*, which the event
parser evaluates into `EventBatch.rule_operands`. The engine evaluates the rest, which reads the
operands, the score, profile values and lists, and so handles no strings.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.config import Settings
from streamlogit.config.expressions import create_scope
from streamlogit.engine.batch import ACTIONS, NO_RULE
from streamlogit.engine.features.layout import create_layout
from streamlogit.engine.features.reasons import ReasonFormatter
from streamlogit.engine.features.row import Row
from streamlogit.errors import InputError
from streamlogit.expressions.compiler import compile_program
from streamlogit.expressions.interpreter import Cells, encode_number, evaluate_expression, is_true
from streamlogit.expressions.tree import (
    Conditional,
    Constant,
    Input,
    ListMembership,
    Lookup,
    Node,
    Opcode,
    Operation,
    Type,
    Variable,
    get_children,
    iterate_fields,
)
from streamlogit.jit.decorators import jit_inline, jit_internal

# The kinds of input, in column 0 of `RuleProgram.sources`. Column 1 is the index of an operand or
# of a row's value, and column 2 that of a list.
OPERAND, SCORE, ROW_VALUE, MEMBERSHIP = range(4)
OPERAND_PREFIX = "operand."


class ParsedRules(NamedTuple):
    conditions: tuple[Node, ...]  # with a variable in place of each operand
    operands: tuple[Node, ...]


class RuleProgram(NamedTuple):
    """The compiled rules, with the members of the lists."""

    instructions: Cells
    entry_points: Cells  # by rule
    lookup_tables: Cells
    sources: NDArray[np.int64]  # by input
    actions: NDArray[np.int8]  # by rule
    name_indexes: NDArray[np.int16]  # by rule, into the names of all rules so far
    hit_counts: NDArray[np.int64]  # by name index
    member_hashes: NDArray[np.int64]  # sorted within each list
    list_starts: NDArray[np.int64]  # into `member_hashes`, followed by its length
    # Scratch space.
    inputs: Cells
    stack: Cells
    no_strings: NDArray[np.uint8]


@functools.lru_cache(maxsize=16)
def parse_rules(settings: Settings) -> ParsedRules:
    """Parse the rules of `settings`. Raises InputError with the position of an invalid one."""
    variables = dict.fromkeys(["score", *_index_profile_values(settings)], Type.NUMBER)
    scope = create_scope(settings.events, settings.features, variables, settings.lists)
    operands: dict[Node, int] = {}
    conditions = []
    for rule in settings.rules:
        key = f'the rule "{rule.name}"'
        tree = scope.parse_condition(rule.when, key)
        for name in {field.name for field in iterate_fields(tree)}:
            if name == settings.events.label:
                raise InputError(f'{key} cannot read the label, "{name}"')
            if name.startswith("profile.") and len(variables) == 1:
                raise InputError(f'{key} reads "{name}", which needs features.entities')
        conditions.append(_extract_operands(tree, operands, key))
    return ParsedRules(tuple(conditions), tuple(operands))


def compile_rules(settings: Settings, rule_names: Sequence[str]) -> RuleProgram:
    """Compile the rules of `settings`, with empty lists. `rule_names` includes their names."""
    program = compile_program(parse_rules(settings).conditions)
    value_indexes, list_names = _index_profile_values(settings), list(settings.lists)
    sources = [_get_source(node, value_indexes, list_names) for node in program.inputs]
    return RuleProgram(
        program.instructions,
        program.entry_points,
        program.lookup_tables,
        np.array(sources, np.int64).reshape(-1, 3),
        np.array([ACTIONS.index(rule.action) for rule in settings.rules], np.int8),
        np.array([rule_names.index(rule.name) for rule in settings.rules], np.int16),
        np.zeros(len(rule_names), np.int64),
        np.zeros(0, np.int64),
        np.zeros(len(list_names) + 1, np.int64),
        np.zeros(len(sources), np.int64),
        np.zeros(program.stack_size, np.int64),
        np.zeros(0, np.uint8),
    )


@jit_internal
def find_matching_rule(rules: RuleProgram, row: Row, operands: Cells) -> int:
    """Return the index of the first rule that matches `row` and its `operands`, or NO_RULE.

    The score is missing until the model is ready.
    """
    for input_index in range(len(rules.inputs)):
        kind, index = rules.sources[input_index, 0], rules.sources[input_index, 1]
        if kind == OPERAND:
            cell = operands[index]
        elif kind == MEMBERSHIP:
            is_member = _is_member(rules, rules.sources[input_index, 2], operands[index])
            cell = encode_number(1.0 if is_member else 0.0)
        else:
            score = row.score if row.ready else math.nan
            cell = encode_number(score if kind == SCORE else np.float64(row.values[index]))
        rules.inputs[input_index] = cell
    for rule_index in range(len(rules.entry_points)):
        _, result, _ = evaluate_expression(
            rules.instructions,
            rules.entry_points[rule_index],
            rules.lookup_tables,
            rules.inputs,
            rules.no_strings,
            0,
            rules.stack,
        )
        if is_true(result):
            return rule_index
    return NO_RULE


@jit_inline
def _is_member(rules: RuleProgram, list_index: int, key_hash: int) -> bool:
    low, end = rules.list_starts[list_index], rules.list_starts[list_index + 1]
    high = end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if rules.member_hashes[middle] < key_hash else (low, middle)
    return bool(low < end and rules.member_hashes[low] == key_hash)


def _index_profile_values(settings: Settings) -> dict[str, int]:
    """Return the index in a row's `values` of each `profile.` variable."""
    layout, formatter = create_layout(settings), ReasonFormatter(settings)
    return {
        f"profile.{formatter.source_names[index]}": int(layout.first_number) + index - 1
        for index in range(1, layout.first_category_source)
        if formatter.sources[index].kind != "number"
    }


def _reads_engine_state(node: Node) -> bool:
    is_leaf = isinstance(node, Variable | ListMembership)
    return is_leaf or any(map(_reads_engine_state, get_children(node)))


def _extract_operands(node: Node, operands: dict[Node, int], key: str) -> Node:
    """Return `node` with its record-only subtrees moved to `operands`. `key` names its rule."""

    def extract_child(child: Node) -> Node:
        return _extract_operands(child, operands, key)

    def extract_key(child: Node) -> Node:
        is_string = child.type == Type.STRING
        return extract_child(Operation(Opcode.HASH, (child,), Type.NUMBER) if is_string else child)

    if node.type == Type.STRING:
        raise InputError(f"{key} has a string that depends on the score, a profile or a list")
    match node:
        case Constant() | Variable():
            return node
        case ListMembership():
            return dataclasses.replace(node, key=extract_key(node.key))
        case Operation() if _reads_engine_state(node):
            return dataclasses.replace(node, operands=tuple(map(extract_child, node.operands)))
        case Conditional() if _reads_engine_state(node):
            condition, if_true, if_false = map(extract_child, get_children(node))
            return Conditional(condition, if_true, if_false, node.type)
        case Lookup() if _reads_engine_state(node):
            default = extract_child(node.default)
            return dataclasses.replace(node, key=extract_key(node.key), default=default)
    return Variable(f"{OPERAND_PREFIX}{operands.setdefault(node, len(operands))}", node.type)


def _get_source(
    node: Input, value_indexes: dict[str, int], list_names: list[str]
) -> tuple[int, int, int]:
    """Return the row of `RuleProgram.sources` for the input `node`."""
    if isinstance(node, ListMembership):
        assert isinstance(node.key, Variable)
        _, operand_index, _ = _get_source(node.key, value_indexes, list_names)
        return MEMBERSHIP, operand_index, list_names.index(node.list_name)
    if node.name.startswith(OPERAND_PREFIX):
        return OPERAND, int(node.name.removeprefix(OPERAND_PREFIX)), 0
    return (SCORE, 0, 0) if node.name == "score" else (ROW_VALUE, value_indexes[node.name], 0)
