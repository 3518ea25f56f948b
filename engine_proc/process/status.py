"""The pipe on which a parent tells the router its child's pid, and later the exit code."""

import contextlib
import os


def report(status: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # the router is gone, or has closed the pipe
        os.write(status, b"%d\n" % number)
