"""Structs: named scalars in a NumPy record, which kernels and Python both change in place.

A `Struct` subclass declares the fields, for mypy and for the dtype. Its instances are NumPy
records, and a kernel takes one as a single pointer.
"""

import annotationlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Protocol, Self, cast, overload

import numpy as np
from numpy.typing import NDArray

Bool = Annotated[bool, np.bool_]
Int8 = Annotated[int, np.int8]
Int16 = Annotated[int, np.int16]
Int32 = Annotated[int, np.int32]
Int64 = Annotated[int, np.int64]
UInt8 = Annotated[int, np.uint8]
UInt16 = Annotated[int, np.uint16]
UInt32 = Annotated[int, np.uint32]
UInt64 = Annotated[np.uint64, np.uint64]
Float32 = Annotated[float, np.float32]
Float64 = Annotated[float, np.float64]
# An array field also states its length: `Annotated[Float64Array, 15]`.
UInt8Array = Annotated[NDArray[np.uint8], np.uint8]
Int64Array = Annotated[NDArray[np.int64], np.int64]
Float32Array = Annotated[NDArray[np.float32], np.float32]
Float64Array = Annotated[NDArray[np.float64], np.float64]

type Index = int | np.integer

_STORED_DTYPES: dict[tuple[str, ...] | None, np.dtype[np.void]] = {}  # by field names


class StructArray[Element](Protocol):
    """A NumPy array of structs."""

    shape: tuple[int, ...]
    nbytes: int

    @overload
    def __getitem__(self, index: Index | tuple[Index, Index], /) -> Element: ...
    @overload
    def __getitem__(self, field: str, /) -> NDArray[Any]: ...
    @overload
    def __getitem__(self, rows: slice | NDArray[Any] | tuple[Any, Any], /) -> Self: ...
    def __setitem__(self, index: Any, value: Any, /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Element]: ...
    def reshape(self, length: int, /) -> Self: ...


class CopyFunction(Protocol):
    def __call__[Array](self, *parts: Array) -> Array: ...


def stored_as(name: str) -> Any:
    """Declare the `name` of a field in model files and snapshots. It must never change."""
    return name


class Struct:
    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        fields = annotationlib.get_annotations(cls)
        formats = [(field.__metadata__[0], field.__metadata__[1:]) for field in fields.values()]
        cls.dtype = np.dtype({"names": list(fields), "formats": formats}, align=True)
        if stored_names := [getattr(cls, name) for name in fields if hasattr(cls, name)]:
            stored_dtype = np.dtype({"names": stored_names, "formats": formats}, align=True)
            _STORED_DTYPES[cls.dtype.names] = stored_dtype

    @classmethod
    def create(cls) -> Self:
        """Return a struct with every field zero."""
        return cast(Self, np.zeros(1, cls.dtype).view(np.recarray)[0])

    @classmethod
    def create_array(cls, *shape: int) -> StructArray[Self]:
        return cast(Any, np.zeros(shape, cls.dtype))  # type: ignore[no-any-return]

    @classmethod
    def import_array(cls, stored: NDArray[Any]) -> StructArray[Self]:
        """Convert the result of `export_array`. Fields that `stored` lacks are zero."""
        stored_dtype = _STORED_DTYPES[cls.dtype.names]
        converted = stored
        if stored.dtype.descr != stored_dtype.descr:
            converted = np.zeros(stored.shape, stored_dtype)
            for name in set(stored.dtype.names or ()) & set(stored_dtype.names or ()):
                _assign_prefix(converted[name], stored[name])
        return cast(Any, converted.view(cls.dtype))  # type: ignore[no-any-return]


def _assign_prefix(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copy `source` into `target`, which is longer if an array field has since grown."""
    target[tuple(map(slice, source.shape))] = source


def export_array(array: Any) -> NDArray[Any]:
    """Return a view of `array` whose fields, if it has any, have their stored names."""
    exported: NDArray[Any] = array.view(_STORED_DTYPES.get(array.dtype.names, array.dtype))
    return exported


def export_struct(struct: Struct) -> NDArray[Any]:
    """Return a copy of `struct` as an array of one element, with stored field names."""
    record = cast(np.void, struct)
    return np.frombuffer(bytearray(record.tobytes()), _STORED_DTYPES[record.dtype.names])


def import_struct(target: Struct, stored: NDArray[Any]) -> None:
    """Set the fields of `target` from the result of `export_struct`, and keep those it lacks."""
    record = cast(np.void, target)
    names, stored_names = record.dtype.names or (), _STORED_DTYPES[record.dtype.names].names or ()
    for name, stored_name in zip(names, stored_names, strict=True):
        if stored_name not in (stored.dtype.names or ()):
            continue
        if record.dtype[name].shape:
            _assign_prefix(record[name], stored[stored_name][0])
        else:
            record[name] = stored[stored_name][0]


# These copy bytes. NumPy would copy field by field, and leave the padding uninitialized.
def copy_arrays[Array](*parts: Array) -> Array:
    """Return the concatenation of `parts` along their first axis."""
    arrays = cast(tuple[NDArray[Any], ...], parts)
    return cast(Array, np.concatenate([a.view(np.uint8) for a in arrays]).view(arrays[0].dtype))


def fill_array(target: Any, source: Any) -> None:
    target.view(np.uint8)[:] = source.view(np.uint8)


class Arena:
    """Preallocated memory for copies.

    Page faults take far longer than copying, so another thread allocates the arena before a copy
    that blocks scoring.
    """

    def __init__(self, byte_count: int) -> None:
        self._free = np.ones(byte_count, np.uint8)

    def copy_arrays[Array](self, *parts: Array) -> Array:
        """Concatenate `parts` into the arena, or into new memory if the arena is exhausted."""
        arrays = cast(tuple[NDArray[Any], ...], parts)
        byte_count = sum(array.nbytes for array in arrays)
        if byte_count > len(self._free):
            return copy_arrays(*parts)
        copy = self._free[:byte_count].view(arrays[0].dtype).reshape(-1, *arrays[0].shape[1:])
        self._free = self._free[byte_count + -byte_count % 64 :]
        np.concatenate([array.view(np.uint8) for array in arrays], out=copy.view(np.uint8))
        return cast(Array, copy)
