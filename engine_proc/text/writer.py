"""Turns one choice's sampled tokens into its deltas, and says when it has ended."""

from dataclasses import dataclass, field
from typing import Literal

from engine_proc.text.grammar import Matcher
from engine_proc.text.penalties import Penalties
from engine_proc.text.readers import Reader, Reading
from engine_proc.text.stream import TextStream


@dataclass(slots=True)
class Writer:
    """Its state is a function of the tokens pushed, so pushing them again resumes a choice."""

    stream: TextStream
    max_tokens: int
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    reader: Reader | None = None
    grammar: Matcher | None = None
    penalties: Penalties | None = None
    one_call: bool = False
    _count: int = field(default=0, init=False)
    _called: bool = field(default=False, init=False)

    def push(self, token: int) -> tuple[Reading, Literal["stop", "length", "tool_calls"] | None]:
        """Raises `RequestError` if the grammar has met one of its limits."""
        is_complete = self.grammar is not None and self.grammar.push(token)
        if self.penalties:
            self.penalties.push(token)
        stopped = token in self.stop_ids
        text = "" if stopped else self.stream.push(token, may_stop=self._count >= self.min_tokens)
        self._count += 1
        stopped |= is_complete or self.stream.stop is not None
        if last := stopped or self._count >= self.max_tokens:
            text += self.stream.flush()
        reading = self.reader.feed(text, last=last) if self.reader else Reading(text)
        self._called |= bool(reading.calls)
        if self._called and self.one_call:
            reading.calls, stopped = reading.calls[:1], True
        if stopped:
            return reading, "tool_calls" if self._called else "stop"
        return reading, "length" if last else None
