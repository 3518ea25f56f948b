"""Ends a process, and those that it started, when the router is gone."""

import fcntl
import os
import select
import signal
import sys
import threading


def tie(lifeline: int) -> None:
    """`lifeline` is the read end of a pipe that only the router holds open and never writes.

    The caller must lead its own process group. On Linux the kernel sends the signal, so this
    also works for a process that is stopped, or stuck with the GIL held.
    """
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        arm(lifeline, group=os.getpid())
        _die_when_cut(lifeline, timeout=0)  # the router may have gone before the line was tied
    else:
        threading.Thread(target=_die_when_cut, args=(lifeline, None), daemon=True).start()


def arm(lifeline: int, group: int) -> None:
    """On Linux, has the kernel kill a process group when the pipe's other end is closed."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _die_when_cut(lifeline: int, timeout: int | None) -> None:
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    if poller.poll(timeout):
        os.killpg(0, signal.SIGKILL)
