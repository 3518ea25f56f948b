"""Runs background tasks so that an exception in one is logged, and cancels no other task."""

from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import anyio
import structlog
from anyio.abc import TaskGroup

_Arguments = TypeVarTuple("_Arguments")
_RESTART_SECONDS = 1.0


class Background:
    """Starts tasks in a task group, and logs their exceptions instead of raising them."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks

    def start_soon(
        self, job: Callable[[*_Arguments], Awaitable[object]], *arguments: *_Arguments
    ) -> None:
        self._tasks.start_soon(_succeeds, lambda: job(*arguments))

    def keep_running(self, job: Callable[[], Awaitable[object]]) -> None:
        """Starts the job, and starts it again after each exception."""

        async def run() -> None:
            while not await _succeeds(job):
                await anyio.sleep(_RESTART_SECONDS)

        self._tasks.start_soon(run)


async def _succeeds(job: Callable[[], Awaitable[object]]) -> bool:
    try:
        await job()
    except Exception:
        structlog.get_logger().exception("internal error")
        return False
    return True
