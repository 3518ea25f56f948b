"""Bounds the memory that the bodies and fetched images of all open requests take together."""

import time
from collections.abc import Callable
from contextvars import ContextVar

from engine_proc.protocol import RequestError

TOTAL_BYTES = 192 << 20
FREE_BYTES = 32 << 10  # a request this small is never refused; the connection limit bounds them
_MAX_CHARGE = TOTAL_BYTES // 3  # so that any request within its own limits can be admitted
_SLOW_UPLOAD_SECONDS = 2.0


class Budget:
    """A request may hold no more than it leaves free, so large ones cannot lock out small ones."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.used = 0
        self._clock = clock
        self._uploads: dict[Hold, tuple[float, Callable[[], None]]] = {}  # oldest first

    def begin_upload(self, hold: "Hold", drop: Callable[[], None]) -> None:
        """`drop` is called if the upload is slow, and another request needs its memory."""
        self._uploads[hold] = (self._clock(), drop)

    def end_upload(self, hold: "Hold") -> None:
        self._uploads.pop(hold, None)

    def charge(self, hold: "Hold", size: int) -> None:
        """Charges `hold` a total of `size` bytes. Raises `RequestError` if there is no room."""
        while size > max(hold.charged, TOTAL_BYTES - (self.used - hold.charged + size)):
            slow_since = self._clock() - _SLOW_UPLOAD_SECONDS
            others = (each for each in self._uploads if each is not hold and each.charged)
            if (oldest := next(others, None)) is None or self._uploads[oldest][0] > slow_since:
                raise out_of_room()
            self.charge(oldest, 0)
            self._uploads.pop(oldest)[1]()
        self.used += size - hold.charged
        hold.charged = size


class Hold:
    """One request's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.charged = 0
        self._size = 0

    def grow(self, size: int) -> None:
        """Raises `RequestError` if there is no room."""
        self._size += size
        if self._size > FREE_BYTES:
            self.budget.charge(self, min(self._size, _MAX_CHARGE))

    def release(self) -> None:
        if self.charged:
            self.budget.charge(self, 0)


HOLD = ContextVar[Hold | None]("HOLD", default=None)
"""The hold of the HTTP request that this task serves."""


def out_of_room() -> RequestError:
    message = (
        f"The bodies of other requests fill the {TOTAL_BYTES >> 20} MiB that the server keeps "
        "for them. Send this one again shortly."
    )
    return RequestError(message, status=503, code="server_busy")
