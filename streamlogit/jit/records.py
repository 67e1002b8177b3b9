"""Views raw bytes as a NumPy record inside a kernel."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic


def create_record_cast(dtype: np.dtype[np.void]) -> Callable[[Any, int], Any]:
    """Return an intrinsic `(data, offset)` that gives the `dtype` record at `data[offset]`."""
    record_type = numba.from_dtype(dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.gep(start, [arguments[1]])
        return builder.bitcast(address, context.get_value_type(record_type))

    def cast_to_record(_typing: object, data: Any, offset: Any) -> tuple[Any, Callable[..., Any]]:
        return record_type(data, numba.int64), generate_code

    cast: Callable[[Any, int], Any] = intrinsic(cast_to_record)
    return cast
