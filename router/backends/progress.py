"""Keeps the log from falling silent during a long step, such as a download or a load."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from structlog.typing import FilteringBoundLogger

_FIRST_SECONDS = 2  # a step that is quicker than this is not mentioned
_EVERY_SECONDS = 5


@contextmanager
def reporting(
    log: FilteringBoundLogger, event: str, **facts: object
) -> Iterator[dict[str, object]]:
    """Logs `event` every few seconds until the block ends, with the time that it has taken.

    Yields `facts`, which the block may update for the next line.
    """
    loop = asyncio.get_running_loop()
    began = loop.time()
    timer: asyncio.TimerHandle

    def report() -> None:
        nonlocal timer
        timer = loop.call_later(_EVERY_SECONDS, report)
        log.info(event, **facts, seconds=round(loop.time() - began))

    timer = loop.call_later(_FIRST_SECONDS, report)
    try:
        yield facts
    finally:
        timer.cancel()
