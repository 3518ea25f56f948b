"""The order in which an engine serves its requests."""

from itertools import count

from engine_proc.protocol import Priority


class Ranks:
    """Numbers requests as they arrive, and the lowest number goes first.

    Each step down in priority counts as having come `head_start` requests later. So only that many
    can overtake a request, and none starves.
    """

    def __init__(self, head_start: int) -> None:
        self._head_start = head_start
        self._arrivals = count()

    def next(self, priority: Priority) -> int:
        """No two requests get the same."""
        return (next(self._arrivals) + priority * self._head_start) * len(Priority) + priority
