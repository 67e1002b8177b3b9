"""The functions that an expression can call. Each builds a tree from its arguments' trees."""

import functools
from collections.abc import Callable, Sequence

from streamlogit.expressions.inference import (
    TypeHints,
    build_arithmetic,
    build_conditional,
    build_equality,
    build_length,
    build_negation,
    build_operation,
    build_ordering,
    convert_node,
)
from streamlogit.expressions.tree import (
    ITEM_NAME,
    Aggregate,
    Coercion,
    Constant,
    Field,
    Node,
    Opcode,
    Operation,
    Type,
)

AGGREGATE_FUNCTIONS = ("sum", "min", "max", "any", "all")

_REDUCTIONS = {"sum": Opcode.ADD, "min": Opcode.MIN, "max": Opcode.MAX}
_SECONDS_PER_HOUR, _SECONDS_PER_DAY = 3600, 86_400
_EPOCH_WEEKDAY = 3  # Thursday


def build_call(name: str, arguments: Sequence[Node], hints: TypeHints) -> Node:
    """Build a call of the function `name`. Raise `TypeError` if it or `arguments` are invalid."""
    if name in AGGREGATE_FUNCTIONS and len(arguments) == 1:
        return _build_path_aggregate(name, arguments[0])
    if name in ("min", "max") and arguments:
        result = arguments[0]
        for argument in arguments[1:]:
            result = build_ordering(_REDUCTIONS[name], [result, argument], hints)
        return result
    if name not in FUNCTION_NAMES:
        raise TypeError(f'unknown function "{name}"; expected one of {", ".join(FUNCTION_NAMES)}')
    if (name, len(arguments)) not in _FUNCTIONS:
        counts = " or ".join(str(count) for other, count in _FUNCTIONS if other == name) or "1"
        raise TypeError(f"wrong argument count for {name}(): {len(arguments)}; expected {counts}")
    return _FUNCTIONS[name, len(arguments)](*arguments)


def build_aggregate(
    function: str, list_name: str, element: Node, condition: Node | None = None
) -> Node:
    """Build `function` of `element` over the items of `list_name` that satisfy `condition`."""
    if function in ("any", "all"):
        test = convert_node(element, Type.BOOLEAN) if function == "any" else build_negation(element)
        count = build_aggregate("sum", list_name, test, condition)
        opcode = Opcode.NOT_EQUAL if function == "any" else Opcode.EQUAL
        return Operation(opcode, (count, _create_number(0)), Type.BOOLEAN)
    element = convert_node(element, Type.NUMBER)
    if condition is not None:
        element = build_conditional(condition, element, Constant(None, Type.NUMBER))
    return Aggregate(list_name, _REDUCTIONS[function], element)


def build_containment(item: Node, container: Node) -> Node:
    """Build `item in container`: a substring test, or a search if the field holds a list."""
    substring_test = build_operation(Opcode.CONTAINS, Type.STRING, Type.BOOLEAN, container, item)
    if not (isinstance(item, Constant) and _is_untyped_field(container)):
        return substring_test
    assert isinstance(container, Field)
    is_equal = build_equality(False, Field(ITEM_NAME), item, {ITEM_NAME: Type.STRING})
    search = build_aggregate("any", container.name, is_equal)
    return build_conditional(_build_list_test(container.name), search, substring_test)


def build_slice(string: Node, start: Node, stop: Node) -> Node:
    bounds = convert_node(start, Type.NUMBER), convert_node(stop, Type.NUMBER)
    return Operation(Opcode.SLICE, (convert_node(string, Type.STRING), *bounds), Type.STRING)


def _is_untyped_field(node: Node) -> bool:
    return isinstance(node, Field) and node.coercion is None


def _create_number(value: float) -> Node:
    return Constant(value, Type.NUMBER)


def _build_list_test(name: str) -> Node:
    return Field(name, Coercion.IS_LIST, Type.BOOLEAN)


def _build_path_aggregate(function: str, path: Node) -> Node:
    """Build `function(a.b.c)`, in which the list may be `a`, `a.b` or `a.b.c`."""
    if not isinstance(path, Field):
        raise TypeError(f"{function}() expects a field that holds a list, or a generator")
    result = build_aggregate(function, path.name, Field(ITEM_NAME))
    parts = path.name.split(".")
    for index in reversed(range(1, len(parts))):
        list_name, member = ".".join(parts[:index]), ".".join([ITEM_NAME, *parts[index:]])
        aggregate = build_aggregate(function, list_name, Field(member))
        result = build_conditional(_build_list_test(list_name), aggregate, result)
    return result


def _build_len(node: Node) -> Node:
    if not (isinstance(node, Field) and _is_untyped_field(node)):
        return build_length(node)
    item_count = build_aggregate("sum", node.name, _create_number(1))
    return build_conditional(_build_list_test(node.name), item_count, build_length(node))


def _build_round(number: Node, digit_count: Node) -> Node:
    scale = _build_power_of_ten(digit_count)
    rounded = build_arithmetic(Opcode.ROUND, build_arithmetic(Opcode.MULTIPLY, number, scale))
    return build_arithmetic(Opcode.DIVIDE, rounded, scale)


def _build_decimal(encoded: Node, scale: Node) -> Node:
    """Build the value of a Kafka Connect decimal: a base64 integer divided by 10 ** `scale`."""
    if not isinstance(encoded, Field):
        raise TypeError("decimal() expects a field and a scale")
    string = Field(encoded.name, Coercion.RAW_STRING, Type.STRING)
    unscaled = Operation(Opcode.DECODE_BASE64_INTEGER, (string,), Type.NUMBER)
    return build_arithmetic(Opcode.DIVIDE, unscaled, _build_power_of_ten(scale))


def _build_power_of_ten(exponent: Node) -> Node:
    return build_arithmetic(Opcode.POWER, _create_number(10), exponent)


def _build_time_component(unit_seconds: int, offset: int, period: int, time: Node) -> Node:
    """Build `(time // unit_seconds + offset) % period`."""
    time = convert_node(time, Type.TIME)
    units = build_arithmetic(Opcode.FLOOR_DIVIDE, time, _create_number(unit_seconds))
    shifted = build_arithmetic(Opcode.ADD, units, _create_number(offset))
    return build_arithmetic(Opcode.MODULO, shifted, _create_number(period))


def _build_string_function(opcode: Opcode, string: Node) -> Node:
    return build_operation(opcode, Type.STRING, Type.STRING, string)


def _build_string_test(opcode: Opcode, string: Node, affix: Node) -> Node:
    return build_operation(opcode, Type.STRING, Type.BOOLEAN, string, affix)


# By name and argument count.
_FUNCTIONS: dict[tuple[str, int], Callable[..., Node]] = {
    ("abs", 1): functools.partial(build_arithmetic, Opcode.ABS),
    ("sqrt", 1): functools.partial(build_arithmetic, Opcode.SQRT),
    ("log", 1): functools.partial(build_arithmetic, Opcode.LOG),
    ("floor", 1): functools.partial(build_arithmetic, Opcode.FLOOR),
    ("ceil", 1): functools.partial(build_arithmetic, Opcode.CEIL),
    ("int", 1): functools.partial(build_arithmetic, Opcode.TRUNCATE),
    ("round", 1): functools.partial(build_arithmetic, Opcode.ROUND),
    ("round", 2): _build_round,
    ("decimal", 2): _build_decimal,
    ("len", 1): _build_len,
    ("lower", 1): functools.partial(_build_string_function, Opcode.LOWER),
    ("upper", 1): functools.partial(_build_string_function, Opcode.UPPER),
    ("domain", 1): lambda address: _build_string_function(
        Opcode.LOWER, _build_string_function(Opcode.DOMAIN, address)
    ),
    ("startswith", 2): functools.partial(_build_string_test, Opcode.STARTS_WITH),
    ("endswith", 2): functools.partial(_build_string_test, Opcode.ENDS_WITH),
    ("hour", 1): functools.partial(_build_time_component, _SECONDS_PER_HOUR, 0, 24),
    ("weekday", 1): functools.partial(_build_time_component, _SECONDS_PER_DAY, _EPOCH_WEEKDAY, 7),
    ("float", 1): functools.partial(convert_node, target=Type.NUMBER),
    ("str", 1): functools.partial(convert_node, target=Type.STRING),
    ("bool", 1): functools.partial(convert_node, target=Type.BOOLEAN),
    ("timestamp", 1): functools.partial(convert_node, target=Type.TIME),
}
FUNCTION_NAMES = sorted({*AGGREGATE_FUNCTIONS, *(name for name, _ in _FUNCTIONS), "field"})
