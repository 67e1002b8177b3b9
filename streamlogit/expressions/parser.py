"""Parses an expression with `ast`, and converts the supported nodes to a typed tree.

Nothing is executed: a syntax node without a case here is an error.
"""

import ast
import dataclasses
import difflib
import functools
import itertools
import sys
import warnings
from collections.abc import Collection, Mapping

from streamlogit.errors import InputError
from streamlogit.expressions import functions, inference
from streamlogit.expressions.inference import TypeHints, convert_node
from streamlogit.expressions.tree import (
    FALSE,
    ITEM_NAME,
    NONE,
    TRUE,
    Constant,
    Field,
    ListMembership,
    Node,
    Opcode,
    Type,
    Variable,
    get_children,
)

MAX_TEXT_LENGTH = 1_000_000
# Both apply to the tree, in which derived fields are expanded and a dict is one node.
MAX_NODE_COUNT = 10_000
MAX_DEPTH = 150

_MAX_QUOTED_LENGTH = 60
_BINARY_OPCODES = {
    ast.Add: Opcode.ADD,
    ast.Sub: Opcode.SUBTRACT,
    ast.Mult: Opcode.MULTIPLY,
    ast.Div: Opcode.DIVIDE,
    ast.FloorDiv: Opcode.FLOOR_DIVIDE,
    ast.Mod: Opcode.MODULO,
    ast.Pow: Opcode.POWER,
}
_JSON_KEYWORDS = {"true": "True", "false": "False", "null": "None"}


@dataclasses.dataclass
class Scope:
    """Defines the names in an expression. Any other name is a field of the record.

    `definitions` maps the names of derived fields to their expressions. `variables` are inputs
    such as "score" or "profile.card.count"; the first component of each is reserved. If
    `list_names` is not None, `x in lists.<name>` tests membership in one of them.
    """

    hints: TypeHints = frozendict()
    definitions: Mapping[str, str] = frozendict()
    variables: Mapping[str, Type] = frozendict()
    list_names: Collection[str] | None = None
    # The trees of `definitions`, and None for those that are being parsed.
    _trees: dict[str, Node | None] = dataclasses.field(default_factory=dict, init=False)

    def parse_condition(self, text: str, key: str) -> Node:
        """Parse `text` as a test. An `InputError` names the config `key` and the position."""
        return convert_node(_Parser(text, key, self).parse_tree(), Type.BOOLEAN)

    def parse_definition(self, name: str) -> Node:
        """Return the tree of the derived field `name`. If no type is implied, it is a string."""
        tree = self.resolve_definition(name)
        return convert_node(tree, Type.STRING) if tree.type == Type.UNKNOWN else tree

    def resolve_definition(self, name: str) -> Node:
        """Return the tree of the derived field `name`, whose type may still be unknown."""
        if name not in self._trees:
            self._trees[name] = None
            tree = _Parser(
                self.definitions[name], f"features.derived.{name}", self, name
            ).parse_tree()
            hint = self.hints.get(name)
            if tree.type in (Type.UNKNOWN, Type.NUMBER) and hint in (Type.NUMBER, Type.TIME):
                tree = convert_node(tree, hint)
            self._trees[name] = tree
        if (cached_tree := self._trees[name]) is None:
            raise TypeError(f'the derived field "{name}" depends on itself')
        return cached_tree


class _Parser:
    """Parses one expression. Within the definition of `own_name`, that name is the record's."""

    def __init__(self, text: str, key: str, scope: Scope, own_name: str | None = None) -> None:
        self._text, self._key, self._scope, self._own_name = text, key, scope, own_name
        self._lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        self._hints = scope.hints
        self._item_name: str | None = None  # the variable of the enclosing generator

    def parse_tree(self) -> Node:
        if not 0 < len(self._text.strip()) <= MAX_TEXT_LENGTH:
            raise InputError(
                f"{self._key} has {len(self._text.strip()):,} characters;"
                f" expected an expression of 1 to {MAX_TEXT_LENGTH:,}"
            )
        try:
            with warnings.catch_warnings(action="ignore"):
                # The parentheses allow line breaks and indentation.
                syntax = ast.parse(f"(\n{self._text}\n)", mode="eval").body
            if syntax.lineno == 1:
                raise self._create_error('unexpected "," or "for", or unbalanced parentheses', 1, 1)
            return self._convert_syntax(syntax)
        except SyntaxError as error:
            line_number, column = (error.lineno or 1) - 1, error.offset or 1
            raise self._create_error(error.msg, line_number, column) from None
        except RecursionError, MemoryError, UnicodeError:
            raise self._create_error("too deeply nested, or not valid text", 1, 1) from None

    def _create_error(self, message: str, line_number: int, column: int) -> InputError:
        """Return the error for `message` at a position in the text. Both numbers start at 1."""
        if not 1 <= line_number <= len(self._lines):
            line_number, column = len(self._lines), len(self._lines[-1]) + 1
        line = self._lines[line_number - 1]
        start = max(0, column - _MAX_QUOTED_LENGTH // 2)
        excerpt = "..." * (start > 0) + line[start : start + _MAX_QUOTED_LENGTH]
        excerpt += "..." * (len(line) > start + _MAX_QUOTED_LENGTH)
        position = f"line {line_number}, " * (len(self._lines) > 1) + f"column {column}"
        return InputError(f"{self._key}: {position} of `{excerpt}`: {message}")

    def _convert_syntax(self, syntax: ast.expr) -> Node:
        try:
            node = self._build_node(syntax)
            _check_size(node)
        except TypeError as error:
            prefix = self._lines[syntax.lineno - 2].encode()[: syntax.col_offset].decode()
            raise self._create_error(str(error), syntax.lineno - 1, len(prefix) + 1) from None
        return node

    def _build_node(self, syntax: ast.expr) -> Node:
        convert = self._convert_syntax
        if (path := _get_path(syntax)) is not None:
            return self._resolve_name(path)
        match syntax:
            case ast.Constant(value):
                return _create_constant(value)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
                return _create_constant(-value)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                opcode = Opcode.SUBTRACT if isinstance(sign, ast.USub) else Opcode.ADD
                return inference.build_arithmetic(opcode, _create_constant(0), convert(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return inference.build_negation(convert(operand))
            case ast.BinOp(left, operator, right) if type(operator) in _BINARY_OPCODES:
                opcode = _BINARY_OPCODES[type(operator)]
                return inference.build_binary(opcode, convert(left), convert(right), self._hints)
            case ast.BoolOp(operator, operands):
                is_and = isinstance(operator, ast.And)
                combine = inference.build_conjunction if is_and else inference.build_disjunction
                nodes = reversed(list(map(convert, operands)))
                return functools.reduce(lambda right, left: combine(left, right), nodes)
            case ast.Compare(first, operators, others):
                pairs = zip(operators, itertools.pairwise([first, *others]), strict=True)
                tests = [self._build_comparison(operator, *pair) for operator, pair in pairs]
                return functools.reduce(inference.build_conjunction, tests)
            case ast.IfExp(test, if_true, if_false):
                return inference.build_conditional(*map(convert, (test, if_true, if_false)))
            case ast.Subscript(ast.Dict() as table, key):
                return self._build_lookup(table, key, NONE)
            case ast.Subscript(string, ast.Slice(start, stop, None)):
                return functions.build_slice(
                    convert(string),
                    convert(start) if start else _create_constant(0),
                    convert(stop) if stop else _create_constant(sys.maxsize),
                )
            case ast.JoinedStr(parts) if parts:
                strings = [convert_node(convert(part), Type.STRING) for part in parts]
                add = functools.partial(inference.build_binary, Opcode.ADD, hints={})
                return functools.reduce(add, strings)
            case ast.FormattedValue(value, -1, None):
                return convert(value)
            case ast.Call(function, arguments, []):
                return self._build_call(function, arguments)
        raise TypeError(f"`{ast.unparse(syntax)[:_MAX_QUOTED_LENGTH]}` is not supported")

    def _resolve_name(self, path: str) -> Node:
        scope, root = self._scope, path.partition(".")[0]
        if path in _JSON_KEYWORDS:
            raise TypeError(f'write {_JSON_KEYWORDS[path]}, or field("{path}") for a field')
        path = path.removeprefix(_LITERAL_MARKER)
        if self._item_name is not None:
            if path.partition(".")[0] != self._item_name:
                raise TypeError(f'a generator can only read "{self._item_name}", not "{path}"')
            return Field(ITEM_NAME + path.removeprefix(self._item_name))
        if path in scope.variables and root in self._list_reserved_names():
            return Variable(path, scope.variables[path])
        if root in self._list_reserved_names():
            matches = difflib.get_close_matches(path, scope.variables, 1, cutoff=0)
            raise TypeError(f'unknown name "{path}"; did you mean "{matches[0]}"?')
        if root == "lists" and scope.list_names is not None:
            raise TypeError(f'a list can only follow "in" or "not in": x in {path}')
        if path in scope.definitions and path != self._own_name:
            return scope.resolve_definition(path)
        return Field(path)

    def _list_reserved_names(self) -> set[str]:
        return {name.partition(".")[0] for name in self._scope.variables}

    def _build_comparison(self, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> Node:
        convert, hints = self._convert_syntax, self._hints
        match operator:
            case ast.Is() | ast.IsNot():
                if not (isinstance(right, ast.Constant) and right.value is None):
                    raise TypeError('"is" can only be followed by None; use "==" for a value')
                test = inference.build_presence_test(convert(left), hints)
                return inference.build_negation(test) if isinstance(operator, ast.Is) else test
            case ast.In() | ast.NotIn():
                test, operands = self._build_membership(convert(left), right)
                if isinstance(operator, ast.In):
                    return test
                test = inference.build_negation(test)
                for operand in operands:
                    is_present = inference.build_presence_test(operand, hints)
                    test = inference.build_conjunction(is_present, test)
                return test
            case ast.Eq() | ast.NotEq():
                is_negated = isinstance(operator, ast.NotEq)
                return inference.build_equality(is_negated, convert(left), convert(right), hints)
        opcode = Opcode.LESS if isinstance(operator, ast.Lt | ast.Gt) else Opcode.LESS_EQUAL
        operands = [convert(left), convert(right)]
        is_reversed = isinstance(operator, ast.Gt | ast.GtE)
        return inference.build_ordering(opcode, operands[::-1] if is_reversed else operands, hints)

    def _build_membership(self, item: Node, container: ast.expr) -> tuple[Node, list[Node]]:
        """Return the test `item in container`, and those of its operands that can be missing."""
        list_names = self._scope.list_names
        match container:
            case ast.Tuple(members) | ast.List(members) | ast.Set(members):
                entries = [(self._convert_literal(member), TRUE) for member in members]
                return inference.build_lookup(item, entries, FALSE, self._hints), [item]
            case ast.Attribute(ast.Name("lists"), name) if list_names is not None:
                if name not in list_names:
                    raise TypeError(f'unknown list "{name}"; [lists] defines {sorted(list_names)}')
                return ListMembership(name, convert_node(item, Type.STRING)), [item]
        node = self._convert_syntax(container)
        return functions.build_containment(item, node), [item, node]

    def _convert_literal(self, syntax: ast.expr | None) -> Constant:
        node = self._convert_syntax(syntax) if syntax else None
        if not isinstance(node, Constant):
            found = ast.unparse(syntax) if syntax else "**"
            raise TypeError(f"expected a literal string or number, found `{found}`")
        return node

    def _build_lookup(self, table: ast.Dict, key: ast.expr, default: Node) -> Node:
        keys, values = (
            map(self._convert_literal, table.keys),
            map(self._convert_literal, table.values),
        )
        entries = list(zip(keys, values, strict=True))
        return inference.build_lookup(self._convert_syntax(key), entries, default, self._hints)

    def _build_call(self, function: ast.expr, arguments: list[ast.expr]) -> Node:
        match function, arguments:
            case ast.Attribute(ast.Dict() as table, "get"), [key, *defaults] if len(defaults) <= 1:
                default = self._convert_syntax(defaults[0]) if defaults else NONE
                return self._build_lookup(table, key, default)
            case ast.Attribute(receiver, name), _:
                arguments = [receiver, *arguments]
            case ast.Name(name), [ast.GeneratorExp() as generator] if (
                name in functions.AGGREGATE_FUNCTIONS
            ):
                return self._build_aggregate(name, generator)
            case ast.Name("field"), _:
                raise TypeError("field() expects one string literal")
            case ast.Name(name), _:
                pass
            case _:
                raise TypeError("expected a function name")
        return functions.build_call(name, list(map(self._convert_syntax, arguments)), self._hints)

    def _build_aggregate(self, function: str, generator: ast.GeneratorExp) -> Node:
        match generator.generators:
            case [ast.comprehension(ast.Name(item_name), iterable, tests, 0)] if isinstance(
                source := self._convert_syntax(iterable), Field
            ):
                outer_context = self._item_name, self._hints
                self._item_name, self._hints = item_name, {}
                element = self._convert_syntax(generator.elt)
                conditions = list(map(self._convert_syntax, tests))
                condition = (
                    functools.reduce(inference.build_conjunction, conditions) if tests else None
                )
                self._item_name, self._hints = outer_context
                return functions.build_aggregate(function, source.name, element, condition)
        raise TypeError("expected one loop over a field, as in sum(item.price for item in cart)")


# Prefixes the name in `field("...")`, so that it is never a keyword or a variable.
_LITERAL_MARKER = "\0"


def _get_path(syntax: ast.expr) -> str | None:
    """Return the dotted name that `syntax` denotes, or None if it is not a name."""
    match syntax:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name("field"), [ast.Constant(str(name))], []) if name:
            return _LITERAL_MARKER + name
        case ast.Attribute(parent, name) | ast.Subscript(parent, ast.Constant(str(name))):
            parent_path = _get_path(parent)
            return parent_path and f"{parent_path}.{name}"
    return None


def _create_constant(value: object) -> Constant:
    match value:
        case None:
            return NONE
        case bool():
            return Constant(value, Type.BOOLEAN)
        case int() | float() if abs(value) <= sys.float_info.max:
            return Constant(value, Type.NUMBER)
        case str():
            return Constant(value.encode().decode(), Type.STRING)  # A surrogate raises an error.
    raise TypeError("expected a finite number, a string, True, False or None")


def _check_size(tree: Node) -> None:
    """Raise `TypeError` if `tree` exceeds `MAX_NODE_COUNT` or `MAX_DEPTH`."""
    level, node_count = [tree], 0
    for _ in range(MAX_DEPTH):
        node_count += len(level)
        if node_count > MAX_NODE_COUNT:
            raise TypeError(f"more than {MAX_NODE_COUNT:,} operations")
        if not (level := [child for node in level for child in get_children(node)]):
            return
    raise TypeError(f"more than {MAX_DEPTH} levels of operations")
