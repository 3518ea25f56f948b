"""Turns one choice's tokens into text, a token at a time.

The output is a function of the tokens alone, so replaying them after a crash restores exactly
what was held back.
"""

from collections.abc import Callable

_CONTEXT = 4  # prompt tokens that decide whether the first token starts with a space
_LONGEST_WAIT = 8  # tokens to wait for a character to become whole


class Detokenizer:
    """Decodes each token beside those before it, and holds back half a character."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._known = prompt[-_CONTEXT:]
        self._known_text = decode(self._known)
        if self._known_text.endswith("\ufffd"):
            self._known, self._known_text = [], ""
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd") and len(self._pending) < _LONGEST_WAIT:
            return ""
        if text:
            self._known, self._known_text = self._pending, self._decode(self._pending)
        self._pending = []
        return text

    def flush(self) -> str:
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        text = self._decode(self._known + self._pending)
        if text.startswith(self._known_text):
            return text[len(self._known_text) :]
        return self._decode(self._pending)  # a stray byte has spoilt the run of bytes before it


class TextStream:
    """A detokenizer that also ends at a stop string, and lets no part of one out."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._held = ""

    def push(self, token: int, *, may_stop: bool = True) -> tuple[str, bool]:
        """The text that may be sent now, and whether a stop string has ended it."""
        text = self._held + self._detokenizer.push(token)
        self._held = ""
        if not (self._stops and may_stop):
            return text, False
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            return text[: min(found)], True
        for index in range(len(text)):
            if any(stop.startswith(text[index:]) for stop in self._stops):
                text, self._held = text[:index], text[index:]
                break
        return text, False

    def flush(self) -> str:
        """What was held back, for a choice that has ended in another way."""
        return self._held + self._detokenizer.flush()
