"""Long work on a request is a generator that yields between pieces of bounded size.

The intake thread can then report progress, drop an aborted request, and give other requests a turn.
"""

from collections.abc import Generator
from typing import TypeVar

Result = TypeVar("Result")
InPieces = Generator[None, None, Result]

POLL_SECONDS = 0.005
"""How long one piece may wait for another thread or process."""


def finish(work: InPieces[Result]) -> Result:
    """Runs all the pieces without a break."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
