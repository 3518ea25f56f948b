"""Returns freed heap memory to the system, because the router counts it against the share."""

import ctypes

import psutil

_GROWTH_BYTES = 16 << 20


class HeapTrimmer:
    """glibc keeps what a large request has freed. Other C libraries have no `malloc_trim`."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._process = psutil.Process()
        self._settled = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        if self._trim and self._process.memory_info().rss > self._settled + _GROWTH_BYTES:
            self._trim(0)
            self._settled = self._process.memory_info().rss
