"""The typed syntax tree of an expression.

Inputs are the leaves whose values the caller of the interpreter supplies. Every construct of the
language is reduced to inputs, constants, operations, lookups and conditionals.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Type(Enum):
    """At run time a string is a span of bytes, and the other types are a float64."""

    NUMBER = "a number"
    TIME = "a time"  # seconds since the epoch
    BOOLEAN = "a boolean"
    STRING = "a string"
    UNKNOWN = "a value"  # not yet inferred from the context; absent from a finished tree


class Coercion(Enum):
    """How the value of a record's field becomes an input."""

    NUMBER = auto()  # a number, a boolean or a timestamp, or any of them as text
    TIME = auto()  # like `events.time`
    STRING = auto()  # normalized like a category
    RAW_STRING = auto()
    TRUTH = auto()  # false if missing, false, zero or an empty list
    IS_PRESENT = auto()
    IS_LIST = auto()


class Opcode(IntEnum):
    """The instructions. They are grouped by their operands, and the interpreter relies on that."""

    # Control flow and loads, which use the instruction's argument.
    RETURN = 0
    LOAD_INPUT = auto()
    LOAD_CONSTANT = auto()
    JUMP = auto()
    JUMP_IF_FALSE = auto()
    LOOK_UP = auto()
    # Two numbers.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    FLOOR_DIVIDE = auto()
    MODULO = auto()
    POWER = auto()
    MIN = auto()
    MAX = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    # One number.
    ABS = auto()
    SQRT = auto()
    LOG = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNCATE = auto()
    ROUND = auto()
    NOT = auto()
    IS_NUMBER = auto()
    # Two strings.
    STRING_EQUAL = auto()
    STRING_NOT_EQUAL = auto()
    CONTAINS = auto()
    STARTS_WITH = auto()
    ENDS_WITH = auto()
    CONCATENATE = auto()
    # One string.
    LOWER = auto()
    UPPER = auto()
    DOMAIN = auto()
    LENGTH = auto()
    HASH = auto()
    DECODE_BASE64_INTEGER = auto()
    # A string and two numbers.
    SLICE = auto()


type Scalar = int | float | str | None


@dataclass(frozen=True)
class Constant:
    value: Scalar  # None is the missing value
    type: Type


@dataclass(frozen=True)
class Field:
    """An input: the field `name` of the record."""

    name: str
    coercion: Coercion | None = None  # None while the type is unknown
    type: Type = Type.UNKNOWN


@dataclass(frozen=True)
class Aggregate:
    """An input: `reduction` (ADD, MIN or MAX) of `element` over the items of the list `name`.

    In `element`, the item is the field `ITEM_NAME`.
    """

    name: str
    reduction: Opcode
    element: Node
    type: Type = Type.NUMBER


@dataclass(frozen=True)
class Variable:
    """An input that does not come from the record, such as the score."""

    name: str
    type: Type


@dataclass(frozen=True)
class ListMembership:
    """An input: whether the string `key` is in the list `lists.<list_name>`."""

    list_name: str
    key: Node
    type: Type = Type.BOOLEAN


@dataclass(frozen=True)
class Operation:
    opcode: Opcode
    operands: tuple[Node, ...]
    type: Type


@dataclass(frozen=True)
class Lookup:
    """The value of `key` in `entries`, or `default` if it is missing or has no entry."""

    key: Node
    entries: tuple[tuple[Scalar, Scalar], ...]
    default: Node
    type: Type


@dataclass(frozen=True)
class Conditional:
    """Evaluates only the selected branch. A missing `condition` is false."""

    condition: Node
    if_true: Node
    if_false: Node
    type: Type


type Input = Field | Aggregate | Variable | ListMembership
type Node = Input | Constant | Operation | Lookup | Conditional

ITEM_NAME = "item"
TRUE, FALSE = Constant(True, Type.BOOLEAN), Constant(False, Type.BOOLEAN)
NONE = Constant(None, Type.UNKNOWN)


def get_children(node: Node) -> tuple[Node, ...]:
    """Return the nodes that are evaluated, for the same record, to compute `node`."""
    match node:
        case Operation():
            return node.operands
        case Lookup():
            return node.key, node.default
        case Conditional():
            return node.condition, node.if_true, node.if_false
        case ListMembership():
            return (node.key,)
    return ()


def iterate_fields(node: Node) -> Iterator[Field | Aggregate]:
    """Yield the inputs under `node` that read a field of the record."""
    if isinstance(node, Field | Aggregate):
        yield node
    for child in get_children(node):
        yield from iterate_fields(child)
