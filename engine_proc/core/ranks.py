"""The order in which an engine serves its requests."""

from itertools import count

from engine_proc.protocol import Priority


class Ranks:
    """Numbers requests as they arrive, and the lowest number is served first.

    Each level of lower priority counts as arriving `head_start` requests later. That bounds how
    many requests can overtake another, so none starves.
    """

    def __init__(self, head_start: int) -> None:
        self._head_start = head_start
        self._arrivals = count()

    def next(self, priority: Priority) -> int:
        """Returns the rank of a new request. Ranks are unique."""
        return (next(self._arrivals) + priority * self._head_start) * len(Priority) + priority
