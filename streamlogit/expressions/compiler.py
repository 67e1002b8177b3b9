"""Compiles typed trees to instructions for the stack machine in `interpreter`.

Every run-time value is one int64, called a cell. A number, time or boolean is the bits of a
float64, and NaN if it is missing. A string is its start offset in the data buffer, shifted left by
32 bits, plus its end offset; it is 0 if it is missing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamlogit.expressions.tree import (
    Conditional,
    Constant,
    Input,
    Lookup,
    Node,
    Opcode,
    Operation,
    Scalar,
    Type,
)
from streamlogit.jit.hashing import hash_spans


class Program(NamedTuple):
    """Several compiled expressions that share their inputs."""

    instructions: NDArray[np.int64]  # each row is an opcode and an argument
    entry_points: NDArray[np.int64]  # the index of the first instruction of each expression
    # The argument of LOOK_UP is the index of an entry count, the sorted keys and their values.
    lookup_tables: NDArray[np.int64]
    literals: bytes  # the data buffer must start with these
    inputs: tuple[Input, ...]  # the caller supplies one cell for each
    stack_size: int


def compile_program(trees: Sequence[Node]) -> Program:
    compiler, entry_points = _Compiler(), []
    for tree in trees:
        entry_points.append(len(compiler.instructions))
        compiler.emit_node(tree, 0)
        compiler.emit_instruction(Opcode.RETURN)
    return Program(
        np.array(compiler.instructions, np.int64).reshape(-1, 2),
        np.array(entry_points, np.int64),
        np.array(compiler.lookup_tables, np.int64),
        bytes(compiler.literals),
        tuple(compiler.input_indexes),
        compiler.stack_size,
    )


class _Compiler:
    def __init__(self) -> None:
        self.instructions: list[list[int]] = []
        self.lookup_tables: list[int] = []
        self.literals = bytearray()
        self.input_indexes: dict[Input, int] = {}
        self.stack_size = 1

    def emit_instruction(self, opcode: Opcode, argument: int = 0) -> list[int]:
        self.instructions.append([opcode, argument])
        return self.instructions[-1]

    def emit_node(self, node: Node, depth: int) -> None:
        """Emit the instructions that push the value of `node` on a stack of `depth` cells."""
        self.stack_size = max(self.stack_size, depth + 1)
        match node:
            case Constant():
                cell = self._encode_constant(node.value, node.type)
                self.emit_instruction(Opcode.LOAD_CONSTANT, cell)
            case Operation():
                for index, operand in enumerate(node.operands):
                    self.emit_node(operand, depth + index)
                self.emit_instruction(node.opcode)
            case Conditional():
                self.emit_node(node.condition, depth)
                jump_to_else = self.emit_instruction(Opcode.JUMP_IF_FALSE)
                self.emit_node(node.if_true, depth)
                jump_to_end = self.emit_instruction(Opcode.JUMP)
                jump_to_else[1] = len(self.instructions)
                self.emit_node(node.if_false, depth)
                jump_to_end[1] = len(self.instructions)
            case Lookup():
                self.emit_node(node.key, depth)
                if node.key.type == Type.STRING:
                    self.emit_instruction(Opcode.HASH)
                self.emit_node(node.default, depth + 1)
                self.emit_instruction(Opcode.LOOK_UP, self._add_lookup_table(node))
            case _:
                input_index = self.input_indexes.setdefault(node, len(self.input_indexes))
                self.emit_instruction(Opcode.LOAD_INPUT, input_index)

    def _add_lookup_table(self, lookup: Lookup) -> int:
        """Append the entries of `lookup` to `lookup_tables`, and return their index."""
        table = {
            _hash_string(key) if isinstance(key, str) else _encode_number(key): (
                self._encode_constant(value, lookup.type)
            )
            for key, value in lookup.entries
        }
        keys, table_index = sorted(table), len(self.lookup_tables)
        self.lookup_tables += [len(keys), *keys, *(table[key] for key in keys)]
        return table_index

    def _encode_constant(self, value: Scalar, value_type: Type) -> int:
        if value_type != Type.STRING:
            return _encode_number(value)
        start_offset = len(self.literals)
        self.literals += str(value or "").encode()
        return start_offset << 32 | len(self.literals) if value else 0


def _encode_number(value: Scalar) -> int:
    return int(np.float64(math.nan if value is None else float(value) + 0.0).view(np.int64))


def _hash_string(text: str) -> int:
    data, hashes = np.frombuffer(bytearray(text.encode()), np.uint8), np.empty((1, 1), np.uint64)
    hash_spans(data, np.zeros((1, 1), np.int32), np.full((1, 1), len(data), np.int32), hashes)
    return int(hashes.view(np.int64)[0, 0])
