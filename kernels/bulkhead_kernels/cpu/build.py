"""Loads the native code from the cache, and compiles it first if it is not there."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba

from bulkhead_kernels.cpu import decoding, dot, thread_pool, tile
from bulkhead_kernels.cpu.compiler import build_id, cache_on_disk, export


@cache
def load() -> None:
    """Compiles in a child, because the compiler's memory would stay in an engine's share."""
    if not (done := _marker()).exists():
        with done.with_name("build.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # engines that start together compile once
            if not done.exists():
                print("compiling the CPU kernels, once for this install", file=sys.stderr)
                compiler = subprocess.run([sys.executable, "-P", "-m", __name__])
                if compiler.returncode == errno.ENOSPC:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(done.parent))
                compiler.check_returncode()
                done.touch()
    _link()


def load_before_fork() -> None:
    """Loads all that is compiled already, but for the thread pool, which survives no fork."""
    with suppress(Exception):  # an engine that needs the kernels meets it again, and reports it
        if _marker().exists():
            _export()


@cache
def _marker() -> Path:
    return cache_on_disk(thread_pool.execute) / f"built-{build_id()}"


def _link() -> None:
    _export()
    thread_pool.execute.compile((numba.int64, numba.int64))


def _export() -> None:
    export(tile.SYMBOL, tile.multiply_at)
    export(decoding.EXPAND, decoding.expand_at)
    export(decoding.UNPACK, decoding.unpack_at)
    export(dot.DOT, dot.dot_at)
    export(dot.ROUND, dot.round_at)
    export(thread_pool.SYMBOL, thread_pool.work)


if __name__ == "__main__":
    try:
        cache_on_disk(thread_pool.execute)
        _link()
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        sys.exit(errno.ENOSPC)
