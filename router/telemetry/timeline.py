"""What has happened to the models lately: crashes, reloads, loads and failures."""

from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

_KEPT = 200
_LONGEST_TEXT = 500


@dataclass(frozen=True)
class Happening:
    time: datetime
    model: str
    kind: str  # "crashed", "failed", or the action of a change
    text: str
    report: str | None  # the id of a crash report


class Timeline:
    def __init__(self) -> None:
        self.happenings: deque[Happening] = deque(maxlen=_KEPT)  # oldest first

    def add(
        self,
        model: str,
        kind: str,
        text: str = "",
        report: str | None = None,
        time: datetime | None = None,
    ) -> None:
        happening = Happening(time or datetime.now(UTC), model, kind, text[:_LONGEST_TEXT], report)
        self.happenings.append(happening)
