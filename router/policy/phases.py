"""Where a request's time goes."""

from typing import Literal, get_args

Phase = Literal["queue", "loading", "engine_queue", "prefill", "decode", "paused", "sending"]
"""It waits for room in an engine, for an engine to load, or for its turn inside one. A pause lasts
from a crash or a preemption until the answer goes on. `sending` follows the engine's last word.
"""

PHASES: tuple[Phase, ...] = get_args(Phase)
_MOST_SPANS = 64


class Phases:
    """A request is in one phase at a time, so their times add up to its whole time."""

    def __init__(self) -> None:
        self.current: Phase | None = None
        self.seconds = dict.fromkeys(PHASES, 0.0)  # of those that have ended
        self.spans: list[tuple[Phase, float, float]] = []  # the first of them, with start and end
        self.since = 0.0

    def enter(self, phase: Phase | None, now: float) -> None:
        """`now` may lie in the past, since a hang is noticed late. None ends the request."""
        if phase == self.current:
            return
        now = max(now, self.since)
        if self.current and now > self.since:
            self.seconds[self.current] += now - self.since
            if len(self.spans) < _MOST_SPANS:
                self.spans.append((self.current, self.since, now))
        self.current, self.since = phase, now
