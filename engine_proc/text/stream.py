"""Turns one choice's tokens into text, a token at a time.

The output is a function of the tokens alone, so replaying them after a crash restores exactly
what was held back.
"""

from collections.abc import Callable

_CONTEXT = 4  # prompt tokens that decide whether the first token starts with a space
_LONGEST_WAIT = 8  # tokens to wait for a character to become whole


class Detokenizer:
    """Decodes each token beside those before it, and holds back half a character."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: list[int], *, needs_context: bool
    ) -> None:
        self._decode = decode
        self._needs_context = needs_context
        self._known = prompt[-_CONTEXT:] if needs_context else []
        self._known_text = decode(self._known)
        if self._known_text.endswith("\ufffd"):
            self._known, self._known_text = [], ""
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text() if self._known else self._decode(self._pending)
        if text.endswith("\ufffd") and len(self._pending) < _LONGEST_WAIT:
            return ""
        if text and self._needs_context:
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
    """A detokenizer that also ends at a stop string, and holds back any text that may begin one."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str]) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._held = ""
        self.stop: str | None = None  # the stop string that has ended the text

    def push(self, token: int, *, may_stop: bool = True) -> str:
        """Returns the text that may be sent now."""
        text = self._held + self._detokenizer.push(token)
        if not self._stops:
            return text
        text, self.stop, self._held = split_at(text, self._stops if may_stop else [])
        return text

    def flush(self) -> str:
        """Returns the text that was held back, once the choice has ended."""
        return "" if self.stop else self._held + self._detokenizer.flush()


def split_at(text: str, markers: list[str], last: bool = False) -> tuple[str, str | None, str]:
    """Returns the text before the first marker, that marker, and the rest.

    With no marker, the rest is the suffix that could begin one, or is empty for the `last` text.
    """
    if found := [(index, marker) for marker in markers if (index := text.find(marker)) >= 0]:
        index, marker = min(found)
        return text[:index], marker, text[index + len(marker) :]
    for index in range(len(text)) if markers and not last else ():
        if any(marker.startswith(text[index:]) for marker in markers):
            return text[:index], None, text[index:]
    return text, None, ""
