"""The on-disk cache of compiled kernels.

Numba's own cache goes stale when a callee or a constant in another file changes, and raises when
no directory is writable or an entry is truncated. Here an entry is keyed on the contents of every
source file that its module imports, directly or not, and any failure to use it is a cache miss.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching

SOURCE_ROOT = Path(__file__).parents[2]
# A regular expression, since parsing a hundred modules would slow every start.
IMPORT_STATEMENT = re.compile(
    rb"^\s*(?:lazy )?(?:from (streamlogit[\w.]*) import (\([^)]*|.*)|import (streamlogit[\w.]*))",
    re.MULTILINE,
)


@functools.cache
def _read_module(path: Path, source_root: Path) -> tuple[bytes, set[Path]]:
    """Return the digest of the module at `path`, and the project's modules that it imports."""
    source, module_names = path.read_bytes(), set[bytes]()
    for package, members, module in IMPORT_STATEMENT.findall(source):
        module_names.add(package or module)
        module_names.update(package + b"." + member for member in re.findall(rb"\w+", members))
    stems = (source_root.joinpath(*name.decode().split(".")) for name in module_names)
    candidates = (
        path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")
    )
    # The root package only re-exports the API, which imports everything.
    imports = {path for path in candidates if path.is_file()}
    return hashlib.sha256(source).digest(), imports - {source_root / "streamlogit" / "__init__.py"}


@functools.cache
def compute_source_digest(path: Path, source_root: Path = SOURCE_ROOT) -> str:
    """Hash the module at `path` and all its transitive imports under `source_root`."""
    digests: dict[Path, bytes] = {}
    unvisited = {path}
    while unvisited:
        current = unvisited.pop()
        digests[current], imports = _read_module(current, source_root)
        unvisited |= imports - digests.keys()
    options = f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode()
    return hashlib.sha256(b"".join([options, *sorted(digests.values())])).hexdigest()[:16]


class _Locator(caching.InTreeCacheLocator):  # type: ignore[misc]
    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> _Locator:
        return cls(function, source_path)

    def get_cache_path(self) -> str:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
        root = Path(numba.config.CACHE_DIR or user_cache / "streamlogit" / "kernels")
        return str(root / f"{Path(self._py_file).stem}-{self.get_source_stamp()}")

    def get_source_stamp(self) -> str:
        return compute_source_digest(Path(self._py_file))


class _CacheFormat(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheFormat

    def _index_key(self, signature: object, codegen: object) -> object:
        """Return Numba's key for `signature`, and select an index file that holds only that key.

        Numba numbers the overloads in one index as they are added, so two processes that compile
        concurrently could overwrite each other's.
        """
        key = super()._index_key(signature, codegen)
        name = f"{self._impl.filename_base}-{hashlib.sha256(str(key).encode()).hexdigest()[:16]}"
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, name, stamp)
        return key

    def load_overload(self, signature: object, context: object) -> object:
        # A corrupt entry can raise any exception type.
        with contextlib.suppress(Exception):
            # The public method would first import every library that Numba can compile for.
            return self._load_overload(signature, context)
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError):
            self._impl.locator.ensure_cache_path()
            self._index_key(signature, compiled.codegen)  # type: ignore[attr-defined]
            self._cache_file.flush()  # The existing index may be corrupt.
            super().save_overload(signature, compiled)
