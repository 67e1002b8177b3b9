"""Passes a tree of NamedTuples to kernels as one pointer.

Numba passes a tuple by value: seven words for each array in it, at every call, after checking each
array's type. A `StructPointer` lays it out in memory once. Kernels read its fields by name as they
would the tuple's own, so one function serves both.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.types.abstract import Type
from numba.core.types.containers import BaseNamedTuple
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, intrinsic, models, register_model, unbox

from streamlogit.jit.decorators import kernel

LAYOUT_BYTES = 8192


class StructPointer:
    """Represents a NamedTuple in a call to a kernel, and keeps its arrays alive."""

    def __init__(self, tree: tuple[Any, ...]) -> None:
        self._numba_type_ = _Pointer(numba.typeof(tree))
        self._layout = np.zeros(LAYOUT_BYTES, np.uint8)
        self.address = self._layout.ctypes.data
        self.set_target(tree)

    def set_target(self, tree: tuple[Any, ...]) -> None:
        """Point to `tree`, whose arrays must have the same types as the original target's."""
        _write_layout(self, tree)
        self._tree = tree


def compile_unchecked(function: Any, *examples: object) -> Any:
    """Compile `function` for the types of `examples`, and skip the type check on each call."""
    return function.compile(tuple(map(numba.typeof, examples)))


class _Pointer(Type):
    def __init__(self, tree: Any) -> None:
        self.tree = tree
        super().__init__(f"pointer({tree})")

    @property
    def key(self) -> Any:
        return self.tree

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"pointer{self.tree.instance_class.__name__}", ()


@register_model(_Pointer)
class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, pointer: _Pointer) -> None:
        super().__init__(manager, pointer, manager[pointer.tree].get_value_type().as_pointer())


@infer_getattr
class _FieldResolver(AttributeTemplate):  # type: ignore[misc]
    key = _Pointer

    def generic_resolve(self, pointer: _Pointer, name: str) -> Any:
        if name not in pointer.tree.fields:
            return None
        field = pointer.tree[pointer.tree.fields.index(name)]
        return _Pointer(field) if isinstance(field, BaseNamedTuple) else field


@lower_getattr_generic(_Pointer)  # type: ignore[untyped-decorator]
def _read_field(_context: Any, builder: Any, pointer: _Pointer, value: Any, name: str) -> Any:
    index = pointer.tree.fields.index(name)
    field = cgutils.gep_inbounds(builder, value, 0, index)
    return field if isinstance(pointer.tree[index], BaseNamedTuple) else builder.load(field)


@unbox(_Pointer)  # type: ignore[untyped-decorator]
def _unbox(pointer: _Pointer, struct_pointer: Any, call: Any) -> Any:
    address = call.pyapi.object_getattr_string(struct_pointer, "address")
    value = call.pyapi.long_as_voidptr(address)
    call.pyapi.decref(address)
    return NativeValue(call.builder.bitcast(value, call.context.get_value_type(pointer)))


@intrinsic  # type: ignore[untyped-decorator]
def _store_tuple(_typing: Any, pointer: _Pointer, tree: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        assert context.get_abi_sizeof(arguments[1].type) <= LAYOUT_BYTES
        builder.store(arguments[1], arguments[0])
        return context.get_dummy_value()

    return (numba.none(pointer, tree), generate_code) if tree == pointer.tree else None


@intrinsic  # type: ignore[untyped-decorator]
def _load_tuple(_typing: Any, pointer: _Pointer) -> Any:
    return pointer.tree(pointer), lambda _context, builder, _, values: builder.load(values[0])


# Load the tuple by value. Through a pointer, its fields are loaded again after every store.
load_struct: Callable[[Any], Any] = _load_tuple


@kernel
def _write_layout(struct_pointer: StructPointer, tree: tuple[Any, ...]) -> None:
    _store_tuple(struct_pointer, tree)
