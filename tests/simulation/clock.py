"""An event loop whose clock jumps to the next timer, so that an hour passes in about a second."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now
