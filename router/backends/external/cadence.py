"""Reads the streams of a busy server together, at intervals.

A server writes each token of a step by itself. Woken for each one, with cold caches, the router
takes several times the CPU that it needs for the same events in a row. A server that computes on
the same cores loses that time.
"""

import asyncio

INTERVAL_SECONDS = 0.05
BUSY_STREAMS = 4  # fewer are read as soon as they have something


class Cadence:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._transports: set[asyncio.Transport] = set()
        self._is_running = False

    def add(self, transport: asyncio.Transport) -> None:
        """The transport must be closed after its answer, since it may be left paused."""
        self._transports.add(transport)
        if not self._is_running:
            self._pause()

    def _pause(self) -> None:
        self._transports = {each for each in self._transports if not each.is_closing()}
        self._is_running = len(self._transports) >= BUSY_STREAMS
        if self._is_running:
            for transport in self._transports:
                transport.pause_reading()
            self._loop.call_later(INTERVAL_SECONDS, self._resume)

    def _resume(self) -> None:
        for transport in self._transports:
            if not transport.is_closing():
                transport.resume_reading()
        # The loop polls its sockets once before this timer is due.
        self._loop.call_later(0.001, self._loop.call_soon, self._pause)
