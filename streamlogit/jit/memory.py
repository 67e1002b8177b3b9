"""Prefetch and copy intrinsics for kernels. Indexes are flat."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from streamlogit.jit.decorators import jit_inline

CACHE_LINE_BYTES = 64
SHORT_BYTES = 16
_BOUNDS_ARE_CHECKED = bool(numba.config.BOUNDSCHECK)


def _get_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    start = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [index]), cgutils.voidptr_t)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_typing: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = _get_address(context, builder, array, *arguments)
        hints = [
            cgutils.int32_t(hint) for hint in (1, 3, 1)
        ]  # write access, maximum locality, data
        function_type = ir.FunctionType(
            ir.VoidType(), [address.type, *(hint.type for hint in hints)]
        )
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *hints])
        return context.get_dummy_value()

    return numba.none(array, numba.uint64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_typing: Any, target: Any, offset: Any, source: Any, start: Any, count: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        destination = _get_address(context, builder, target, *arguments[:2])
        origin = _get_address(context, builder, source, *arguments[2:4])
        cgutils.raw_memcpy(builder, destination, origin, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return numba.int64(target, numba.int64, source, numba.int64, numba.int64), generate_code


# Start fetching `array[index]` into the cache. Any index is harmless.
prefetch: Callable[[Any, Any], None] = _prefetch
_copy_unchecked: Callable[[Any, int, Any, int, int], int] = _copy


@jit_inline
def prefetch_range(array: Any, start: int, stop: int) -> None:
    """Prefetch `array[start:stop]`. The hardware prefetcher cannot track a dozen streams."""
    for offset in range(start, stop, CACHE_LINE_BYTES // array.itemsize):
        prefetch(array, offset)


@jit_inline
def copy_bytes(target: Any, offset: int, source: Any, start: int, end: int) -> int:
    """Copy `source[start:end]` to `target[offset:]`, and return the end offset in `target`.

    Up to `SHORT_BYTES` from `offset` may be overwritten, which avoids a call for a short copy.
    """
    if end - start <= SHORT_BYTES <= min(len(source) - start, len(target) - offset):
        _copy_unchecked(target, offset, source, start, SHORT_BYTES)
        return offset + end - start
    if _BOUNDS_ARE_CHECKED and end > start:
        target[offset + end - start - 1] = source[end - 1]
    return _copy_unchecked(target, offset, source, start, end - start)
