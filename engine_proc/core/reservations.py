"""Limits the memory that accepted requests hold while they wait or run."""

import gc
import time
from weakref import WeakSet

from engine_proc.text.pieces import POLL_SECONDS, InPieces

MEDIA_FILE_BYTES = 128 << 20
"""The most that the image or audio files of accepted requests take together."""

_SMALL_BYTES = 256 << 10  # smaller requests never wait; `max_num_seqs` bounds their sum
_GC_SECONDS = 10


class Reservation:
    """Counts against the limit for as long as something refers to it."""

    def __init__(self, size: int) -> None:
        self.size = size


class Reservations:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: WeakSet[Reservation] = WeakSet()
        self._queue: list[Reservation] = []

    def reserve(self, size: int) -> InPieces[Reservation]:
        """Waits in a queue until `size` bytes are free. A request above the limit runs alone."""
        reservation = Reservation(size)
        if size <= _SMALL_BYTES:
            return reservation
        self._queue.append(reservation)
        collected_at = time.monotonic()
        try:
            while self._queue[0] is not reservation or not self._has_room(size):
                if self._queue[0] is reservation and time.monotonic() > collected_at + _GC_SECONDS:
                    gc.collect()  # a traceback's reference cycle may hold a request that has ended
                    collected_at = time.monotonic()
                time.sleep(POLL_SECONDS)
                yield
        finally:
            self._queue.remove(reservation)
        self._held.add(reservation)
        return reservation

    def _has_room(self, size: int) -> bool:
        held = sum(each.size for each in self._held)
        return not held or held + size <= self._limit
