"""Numba decorators for the package's compiled functions, with a disk cache that never returns stale code.

Numba's own cache checks only the file that defines a function, although the machine code also contains callees and
global constants from other files. This cache is keyed on all of them. It is attached to each dispatcher separately,
so other packages' caches are unaffected.
"""

import hashlib
import inspect
import pickle
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher

# No "nnan" or "ninf": the interpolation code relies on comparisons with NaN.
_FAST_MATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_JIT_IMPORT_PATTERN = re.compile(rb"^ *(?:from|import) .*\b(?:jit|numba)\b", re.MULTILINE)
_DIRECTORY_PREFIX = f"kernels-{sys.implementation.cache_tag}-"


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` at its first call and cache the machine code on disk.

    The code is serial and releases the GIL, because Dask provides the parallelism.
    """
    dispatcher: Any = numba.njit(function, nogil=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy")
    dispatcher._cache = _KernelCache(function)  # Numba has no public way to choose a cache for one function
    return cast(F, dispatcher)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` into each `jit` function that calls it."""
    return cast(F, numba.njit(function, forceinline=True, fastmath=_FAST_MATH_FLAGS, error_model="numpy"))


@cache
def get_cache_directory() -> Path | None:
    """Create and return the cache directory for the current sources, or None if no location is writable.

    The locations are Numba's, in its order: `NUMBA_CACHE_DIR`, `__pycache__`, and the user's cache directory.
    Directories left by other versions of the sources are deleted.
    """
    for locator_class in (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, caching.UserWideCacheLocator):
        if locator := locator_class.from_function(jit, __file__):  # type: ignore[no-untyped-call]
            directory = Path(locator.get_cache_path(), _DIRECTORY_PREFIX + _SOURCE_HASH)
            for stale_directory in set(directory.parent.glob(f"{_DIRECTORY_PREFIX}*")) - {directory}:
                shutil.rmtree(stale_directory, ignore_errors=True)
            with suppress(OSError):
                directory.mkdir(exist_ok=True)
                return directory
    return None


def _hash_values(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def _hash_kernel_sources() -> str:
    """Hash the compiler versions and every module of the package that imports Numba or this module."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("[!.]*.py")))
    kernel_sources = [source for source in sources if _JIT_IMPORT_PATTERN.search(source)]
    return _hash_values((kernel_sources, numba.__version__, llvmlite.__version__, np.__version__))


# Computed at import, so that a process that outlives an upgrade does not store its old code under the new hash.
_SOURCE_HASH = _hash_kernel_sources()


def _iterate_constants(function: Callable[..., Any], visited: set[object]) -> Iterator[bytes]:
    """Yield the bytecode and non-local constants of `function` and its callees, which Numba freezes into the code."""
    visited.add(function)
    yield function.__code__.co_code
    variables = inspect.getclosurevars(function)
    for _, value in sorted({**variables.globals, **variables.nonlocals}.items()):
        if isinstance(value, Dispatcher) and value.py_func not in visited:
            yield from _iterate_constants(value.py_func, visited)
        elif isinstance(value, int | float | str | tuple | np.generic | np.ndarray):
            yield pickle.dumps(value)


class _KernelCache(caching.NullCache):
    """The disk cache of one function, with one file for each signature and CPU type.

    Unlike Numba's cache it has no index file, so concurrent processes cannot mix up its entries.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if path := self._get_path(sig, target_context.codegen()):
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # a missing or truncated file is a cache miss
                return CompileResult._rebuild(target_context, *pickle.loads(path.read_bytes()))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        path = self._get_path(sig, cres.codegen)
        if path is None or cres.library.has_dynamic_globals:  # such code holds addresses in this process
            return
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):  # a full disk only costs a compilation in the next process
            try:
                temporary_path.write_bytes(serialize.dumps(cres._reduce()))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _get_path(self, signature: Any, codegen: Any) -> Path | None:
        if (directory := get_cache_directory()) is None:
            return None
        function = self._function
        constants = list(_iterate_constants(function, set()))
        key = _hash_values((function.__module__, function.__qualname__, signature, codegen.magic_tuple(), constants))
        return directory / f"{function.__name__}-{key}.nbc"
