"""How the CPU kernels are compiled, and where the compiled code is kept."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding
from numba.core import caching
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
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


def entry_point(function: Callable[..., None]) -> Any:
    """A parallel function that Python calls, whose code is kept on disk."""
    compiled = numba.njit(parallel=True, nogil=True, **_OPTIONS)(function)
    compiled._cache = _PackageCache(function)
    return compiled


@cache
def export(symbol: str, function: Callable[[int], None]) -> object:
    """Compiles a function of one address by itself, for callers that name its `symbol`.

    Numba compiles a callee again inside each of its callers, which for a large one takes long.
    """
    compiled: Any = CFunc(function, ((numba.int64,), numba.void), {}, _OPTIONS)
    compiled._cache = _PackageCache(function)
    compiled.compile()
    binding.add_symbol(symbol, compiled.address)
    return compiled


@cache
def build_id() -> str:
    """Changes with any source file here, with the CPU, and with the compiler."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    target = cpu_target.target_context.codegen().magic_tuple()
    build = (sources, target, numba.__version__, sys.version)
    return hashlib.sha256(repr(build).encode()).hexdigest()[:16]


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
        return signature, build_id()
