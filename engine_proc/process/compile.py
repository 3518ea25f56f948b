"""Compiles the CPU kernels ahead of the first engine.

As a program, its argument is the lifeline. The fork server calls `compile_in_background` instead.
"""

import gc
import socket
import sys
from contextlib import suppress

import multiprocess

from engine_proc.process.lifeline import tie


def compile_in_background(control: socket.socket) -> None:
    """Forks a compiler if the kernels are not built. Once they are, it starts no process.

    The compiler stays in the caller's process group, and so ends with it. An engine that finds
    the kernels unfinished waits for it, or compiles them itself if it has died.
    """
    from bulkhead_kernels.cpu import build

    def run() -> None:
        control.close()  # or the router could not tell when the fork server has died
        gc.enable()
        with suppress(OSError):
            build.compile_here()

    with suppress(OSError):  # an engine that needs the kernels gets the same error, and reports it
        if not build.is_built():
            multiprocess.get_context("fork").Process(target=run, daemon=True).start()


if __name__ == "__main__":
    tie(int(sys.argv[1]))
    from bulkhead_kernels.cpu import build

    build.compile_here()
