"""Type inference, and constructors for typed nodes.

Records have no schema, so a field takes its type from the context in which it is used: `amount` is
a number in `amount > 5` and a string in `amount == "5"`. The functions here raise `TypeError` for
an invalid combination, and the parser adds the position.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from streamlogit.expressions.tree import (
    FALSE,
    TRUE,
    Coercion,
    Conditional,
    Constant,
    Field,
    Lookup,
    Node,
    Opcode,
    Operation,
    Scalar,
    Type,
)

# The types that the config implies for fields. They apply only where the context implies none.
type TypeHints = Mapping[str, Type]

_FIELD_COERCIONS = {
    Type.NUMBER: Coercion.NUMBER,
    Type.TIME: Coercion.TIME,
    Type.STRING: Coercion.STRING,
    Type.BOOLEAN: Coercion.TRUTH,
}


def convert_node(node: Node, target: Type) -> Node:
    """Return `node` with the type `target`. Conversion to a boolean tests for truth."""
    if target in (node.type, Type.UNKNOWN):
        return node
    match node:
        case Constant(None):
            return Constant(None, target)
        case Field(name, None):
            return Field(name, _FIELD_COERCIONS[target], target)
        case Conditional(condition, if_true, if_false, Type.UNKNOWN):
            branches = convert_node(if_true, target), convert_node(if_false, target)
            return Conditional(condition, *branches, target)
        case Constant(str(text)) if target == Type.TIME:
            return Constant(_parse_time_literal(text), target)
        case Constant(int(integer)) if target == Type.STRING:
            return Constant(str(integer).lower(), target)
    if target == Type.BOOLEAN:
        number = build_length(node) if node.type == Type.STRING else node
        return Operation(Opcode.NOT_EQUAL, (number, Constant(0, Type.NUMBER)), target)
    if Type.STRING in (node.type, target):
        raise TypeError(f"expected {target.value}, found {node.type.value}")
    return dataclasses.replace(node, type=target)


def get_hinted_type(node: Node, hints: TypeHints) -> Type:
    """Return the type of `node`, or its entry in `hints` if it is a field of unknown type."""
    if isinstance(node, Field) and node.type == Type.UNKNOWN:
        return hints.get(node.name, Type.UNKNOWN)
    return node.type


def find_common_type(nodes: Sequence[Node]) -> Type:
    """Return the type to which all `nodes` are converted when they are alternatives."""
    types = {node.type for node in nodes} - {Type.UNKNOWN}
    if len(types) > 1 and Type.STRING in types:
        raise TypeError("cannot mix strings with numbers or booleans")
    if len(types) > 1:
        return Type.TIME if Type.TIME in types else Type.NUMBER
    return types.pop() if types else Type.UNKNOWN


def build_operation(opcode: Opcode, operand_type: Type, result_type: Type, *operands: Node) -> Node:
    converted = tuple(convert_node(operand, operand_type) for operand in operands)
    return Operation(opcode, converted, result_type)


def build_arithmetic(opcode: Opcode, *operands: Node) -> Node:
    return build_operation(opcode, Type.NUMBER, Type.NUMBER, *operands)


def build_length(string: Node) -> Node:
    return build_operation(Opcode.LENGTH, Type.STRING, Type.NUMBER, string)


def build_negation(node: Node) -> Node:
    return build_operation(Opcode.NOT, Type.BOOLEAN, Type.BOOLEAN, node)


def build_binary(opcode: Opcode, left: Node, right: Node, hints: TypeHints) -> Node:
    """Build arithmetic on `left` and `right`, or their concatenation if it adds strings."""
    if opcode == Opcode.ADD and Type.STRING in (left.type, right.type):
        return build_operation(Opcode.CONCATENATE, Type.STRING, Type.STRING, left, right)
    is_time = [get_hinted_type(node, hints) == Type.TIME for node in (left, right)]
    if opcode not in (Opcode.ADD, Opcode.SUBTRACT) or not any(is_time):
        return build_arithmetic(opcode, left, right)
    # A field beside a time is read as a time. That leaves a duration in seconds unchanged.
    is_shift = opcode == Opcode.ADD or right.type == Type.NUMBER
    return build_operation(opcode, Type.TIME, Type.TIME if is_shift else Type.NUMBER, left, right)


def build_conditional(condition: Node, if_true: Node, if_false: Node) -> Node:
    result_type = find_common_type([if_true, if_false])
    branches = convert_node(if_true, result_type), convert_node(if_false, result_type)
    return Conditional(convert_node(condition, Type.BOOLEAN), *branches, result_type)


def build_conjunction(left: Node, right: Node) -> Node:
    return build_conditional(left, convert_node(right, Type.BOOLEAN), FALSE)


def build_disjunction(left: Node, right: Node) -> Node:
    """Build `left or right`. As in Python, it selects a value unless the operands are tests."""
    types = {left.type, right.type} - {Type.UNKNOWN}
    if Type.BOOLEAN in types or (Type.STRING in types and len(types) > 1):
        return build_conditional(left, TRUE, convert_node(right, Type.BOOLEAN))
    return build_conditional(left, left, right)


def build_presence_test(node: Node, hints: TypeHints) -> Node:
    """Build `node is not None`."""
    match node:
        case Field(name, None) if hints.get(name) not in (Type.NUMBER, Type.TIME):
            return Field(name, Coercion.IS_PRESENT, Type.BOOLEAN)
        case Conditional(condition, if_true, if_false, Type.UNKNOWN):
            branches = build_presence_test(if_true, hints), build_presence_test(if_false, hints)
            return Conditional(condition, *branches, Type.BOOLEAN)
    if node.type == Type.STRING:
        return convert_node(node, Type.BOOLEAN)
    return Operation(Opcode.IS_NUMBER, (_convert_to_numeric(node, hints),), Type.BOOLEAN)


def build_ordering(opcode: Opcode, operands: Sequence[Node], hints: TypeHints) -> Operation:
    """Build LESS, LESS_EQUAL, MIN or MAX of two `operands`. A string literal is a time."""
    is_time = any(
        get_hinted_type(node, hints) == Type.TIME
        or (isinstance(node, Constant) and node.type == Type.STRING)
        for node in operands
    )
    operand_type = Type.TIME if is_time else Type.NUMBER
    result_type = operand_type if opcode in (Opcode.MIN, Opcode.MAX) else Type.BOOLEAN
    converted = tuple(convert_node(node, operand_type) for node in operands)
    return Operation(opcode, converted, result_type)


def build_equality(is_negated: bool, left: Node, right: Node, hints: TypeHints) -> Node:
    for node in left, right:
        if isinstance(node, Constant) and node.value in (None, ""):
            raise TypeError('a comparison with a missing value is always false; use "is None"')
    operand_type = _infer_equality_type(left, [right], hints)
    if operand_type == Type.STRING:
        opcode = Opcode.STRING_NOT_EQUAL if is_negated else Opcode.STRING_EQUAL
        left, right = _normalize_literal(left, right), _normalize_literal(right, left)
    else:
        opcode = Opcode.NOT_EQUAL if is_negated else Opcode.EQUAL
    return build_operation(opcode, operand_type, Type.BOOLEAN, left, right)


def build_lookup(
    key: Node, entries: Sequence[tuple[Constant, Constant]], default: Node, hints: TypeHints
) -> Node:
    """Build the lookup of `key` in the literal `entries`, which are keys and values."""
    if any(entry_key.value in (None, "") for entry_key, _ in entries):
        raise TypeError('a missing value matches nothing; use "is None"')
    key_type = _infer_equality_type(key, [entry_key for entry_key, _ in entries], hints)
    value_type = find_common_type([*(value for _, value in entries), default])
    if value_type == Type.UNKNOWN:
        raise TypeError("expected a dict with at least one value")
    table: dict[Scalar, Scalar] = {}
    for entry_key, value in entries:
        converted = convert_node(entry_key, key_type)
        normalized = _normalize_literal(converted, key)
        assert isinstance(normalized, Constant)
        table[normalized.value] = value.value
    key, default = convert_node(key, key_type), convert_node(default, value_type)
    return Lookup(key, tuple(table.items()), default, value_type)


def _convert_to_numeric(node: Node, hints: TypeHints) -> Node:
    is_time = get_hinted_type(node, hints) == Type.TIME
    return convert_node(node, Type.TIME if is_time else Type.NUMBER)


def _infer_equality_type(left: Node, others: Sequence[Node], hints: TypeHints) -> Type:
    """Return the type in which `left` is compared with `others`."""
    nodes = [left, *others]
    hinted_types = {get_hinted_type(node, hints) for node in nodes}
    if Type.TIME in hinted_types:
        return Type.TIME
    if any(node.type == Type.STRING for node in nodes):
        return Type.STRING
    # Integer literals are compared with a category as text, which is exact at any length.
    is_key_comparison = Type.STRING in hinted_types and all(
        node.type == Type.UNKNOWN or (isinstance(node, Constant) and type(node.value) is int)
        for node in nodes
    )
    is_numeric = not is_key_comparison and hinted_types & {Type.NUMBER, Type.BOOLEAN}
    return Type.NUMBER if is_numeric else Type.STRING


def _normalize_literal(node: Node, other: Node) -> Node:
    """If `node` is a string literal that is compared with a field, normalize it like the field."""
    if not isinstance(node, Constant) or not isinstance(node.value, str):
        return node
    text = unicodedata.normalize("NFC", node.value)
    if isinstance(other, Field | Conditional):
        text = text.lower() if text.lower() in ("true", "false") else text
        text = text[:-2] if re.fullmatch(r"[-+]?[0-9]{1,18}\.0", text) else text
    return Constant(text, Type.STRING)


def _parse_time_literal(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise TypeError(f'expected a number or an ISO 8601 time, found "{text}"') from None
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
