"""What has happened to the models lately: crashes, reloads, loads and failures."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

KEPT = 100
"""The number of crashes that are kept. Other entries have a separate limit of the same size."""

_LONGEST_TEXT = 500


@dataclass(frozen=True)
class Happening:
    time: datetime
    model: str
    kind: str  # "crashed", "failed", or the action of a change
    text: str
    report: str | None  # the id of a crash report
    while_loading: bool = False  # it is the crash of an engine that never became ready
    count: int = 1  # of repeated failed starts; the other fields describe the last one

    @property
    def is_failed_start(self) -> bool:
        return self.while_loading or self.kind == "failed"


class Timeline:
    def __init__(self) -> None:
        self.happenings: list[Happening] = []  # oldest first

    def add(
        self,
        model: str,
        kind: str,
        text: str = "",
        report: str | None = None,
        time: datetime | None = None,
        while_loading: bool = False,
    ) -> None:
        """Adds an entry. A failed model is retried every minute, so those repeats are merged."""
        time = time or datetime.now(UTC)
        new = Happening(time, model, kind, text[:_LONGEST_TEXT], report, while_loading)
        if new.is_failed_start and (earlier := self._repeated_by(new)):
            self.happenings.remove(earlier)
            new = replace(new, count=earlier.count + 1)
        self.happenings.append(new)
        alike = [each for each in self.happenings if bool(each.report) == bool(report)]
        if len(alike) > KEPT:
            self.happenings.remove(alike[0])

    def _repeated_by(self, new: Happening) -> Happening | None:
        """Finds the entry of the same kind, if the model has done nothing but fail since."""
        for earlier in (each for each in reversed(self.happenings) if each.model == new.model):
            if not (earlier.is_failed_start or earlier.kind == "refused"):
                break
            if earlier.kind == new.kind:
                return earlier
        return None
