"""Decorators that compile kernels and the functions that they call."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import binding
from numba.core import codegen, compiler
from numba.extending import intrinsic

from streamlogit.jit.cache import KernelCache

# No fastmath: it drops NaN checks and lets CPUs disagree. No runtime: kernels cannot allocate, and
# in return pass arrays around without counting references.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _UnoptimizedLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Code that is only linked into kernels.

    Numba would optimize it and generate its native code, and then do so again inside each caller,
    which takes three times as long as doing so once for the kernel.
    """

    _final_module: Any

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        # Numba goes on to set the function's environment variable, so only that is emitted.
        code = self._final_module
        variables = (
            str(variable) for variable in code.global_variables if "NumbaEnv" in variable.name
        )
        self._final_module = binding.parse_assembly("\n".join(variables))
        super()._finalize_final_module()
        self._final_module = code


class _InternalCompiler(compiler.Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, _library: None, *arguments: Any) -> None:
        super().__init__(
            typing, target, _UnoptimizedLibrary(target.codegen(), "internal"), *arguments
        )


INTERNAL_OPTIONS = OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": _InternalCompiler}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. Its caller allocates whatever it fills."""
    dispatcher = numba.njit(**OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def jit_internal[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call."""
    # If omitted, `forceinline` is inherited from the first caller.
    return cast(Function, numba.njit(**INTERNAL_OPTIONS, forceinline=False)(function))


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small function that is inlined into each kernel that calls it."""
    return cast(Function, numba.njit(**INTERNAL_OPTIONS, forceinline=True)(function))


@intrinsic  # type: ignore[untyped-decorator]
def _cast_to_int64(_typing: Any, number: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], signature.args[0], numba.int64)

    return numba.int64(number), generate_code


# Numba's `int()` keeps a narrow type, and a function is compiled again for each argument type.
cast_to_int64: Callable[[Any], int] = _cast_to_int64
