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

    @property
    def is_waiting(self) -> bool:
        """Whether the last token ended in the middle of a character."""
        return bool(self._pending)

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


class StopFilter:
    """Ends a text at a stop string, and holds back whatever may begin one."""

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._held = ""  # after a stop, all that is cut off
        self.stop: str | None = None  # the stop string that has ended the text

    @property
    def withheld(self) -> int:
        return len(self._held)

    def push(self, text: str, *, may_stop: bool = True, last: bool = False) -> str:
        """Returns the text that may be sent now."""
        if not self._stops:
            return text
        text, stops = self._held + text, self._stops if may_stop else []
        end = len(text)
        if found := [(index, stop) for stop in stops if (index := text.find(stop)) >= 0]:
            end, self.stop = min(found)
        elif not last:
            starts = (i for i in range(end) if any(stop.startswith(text[i:]) for stop in stops))
            end = next(starts, end)
        self._held = text[end:]
        return text[:end]
