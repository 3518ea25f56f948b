"""Tracks what follows a crash: the verdict, the recovery time, and how each held request ends."""

from dataclasses import dataclass
from typing import Literal

from router.policy.fault import Incident
from router.policy.record import CLIENT_LEFT, RequestRecord

Outcome = Literal["waiting", "running", "finished", "left", "failed"]
"""`running` means that another engine has resumed it, and `left` that its client has hung up."""


@dataclass(frozen=True)
class Fate:
    """The fields of a report's request that change after the crash."""

    outcome: Outcome
    waited_seconds: float | None = None
    final_tokens: int | None = None
    error_status: int | None = None


class Aftermath:
    """Follows one crash until its report can no longer change.

    It drops each request that has ended, so that one long stream does not keep the rest in memory.
    """

    def __init__(self, incident: Incident) -> None:
        held = incident.held
        self.fates = [_fate(record, None) if record.ended else Fate("waiting") for record in held]
        self.recovery_seconds: float | None = None
        self._incident: Incident | None = incident  # until nothing in it can change
        # By position, each open request and the time for which it was paused before this crash.
        self._open = {
            index: (record, record.phases.seconds["paused"])
            for index, record in enumerate(held)
            if not record.ended
        }

    @property
    def is_over(self) -> bool:
        return self._incident is None and not self._open

    def update(self, now: float) -> bool:
        """Reads the incident and its requests again. Returns whether anything has changed."""
        before = (self.recovery_seconds, list(self.fates))
        # A suspect runs for a few steps in its replay, and then waits again for the verdict.
        has_verdict = self._incident is None or self._incident.verdict != "pending"
        if incident := self._incident:
            if incident.recovery_seconds is not None:
                self.recovery_seconds = round(incident.recovery_seconds, 3)
            if has_verdict and incident.down_since is None:
                self._incident = None
        for index, (record, paused_before) in list(self._open.items()):
            if record.ended or (has_verdict and record.phases.current != "paused"):
                waited = self.fates[index].waited_seconds
                if waited is None:
                    waited = round(_paused_seconds(record, now) - paused_before, 3)
                self.fates[index] = _fate(record, waited)
            if record.ended:
                del self._open[index]
        return before != (self.recovery_seconds, self.fates)


def _fate(record: RequestRecord, waited: float | None) -> Fate:
    if not record.ended:
        return Fate("running", waited)
    tokens = record.output.generated_tokens
    if record.error is None:
        return Fate("finished", waited, tokens)
    if record.error.status == CLIENT_LEFT:
        return Fate("left", waited, tokens)
    return Fate("failed", waited, tokens, record.error.status)


def _paused_seconds(record: RequestRecord, now: float) -> float:
    phases = record.phases
    return phases.seconds["paused"] + (now - phases.since if phases.current == "paused" else 0)
