"""How the CPU kernels are compiled, and where the compiled code is kept."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching
from numba.extending import intrinsic as numba_intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, so that they vectorize, but NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}


def native(function: Function) -> Function:
    """Compiles a function that only other native code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS}
    return cast(Function, numba.njit(**options)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Declares a function by the LLVM code that it stands for."""
    return cast(Callable[..., Any], numba_intrinsic(definition))


def entry_point(function: Function) -> Function:
    """Compiles a parallel function that Python calls, and keeps the code on disk."""
    compiled = numba.njit(parallel=True, nogil=True, **_OPTIONS)(function)
    compiled._cache = _PackageCache(function)
    return cast(Function, compiled)


class _PackageCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    # Beside the source if that is writable, so that one install compiles once.
    _locator_classes = (
        caching.InTreeCacheLocator,
        caching.UserProvidedCacheLocator,
        caching.UserWideCacheLocator,
    )


class _PackageCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's own key covers one file, and would serve stale code after a callee had changed."""

    _impl_class = _PackageCacheImpl

    def _index_key(self, signature: object, codegen: object) -> object:
        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        return super()._index_key(signature, codegen), hashlib.sha256(sources).hexdigest()
