"""Finds the request that brings an engine down, by replaying each suspect alone."""

from collections.abc import Collection

from router.policy.record import RequestRecord

FIRST_TRIAL_STEPS = 1 + 8  # the replay's prefill, then decode steps: the fault may be in decode
KILLS_BEFORE_FAULT = 3


class Blame:
    """An inquiry opens at a fault, and closes when each suspect is cleared or convicted."""

    def __init__(self) -> None:
        self.on_trial: RequestRecord | None = None
        self._suspects: list[RequestRecord] = []  # oldest first
        self._accused: RequestRecord | None = (
            None  # alone in an engine that died; awaits the next canary
        )
        self._steps = 0
        self.culprits: list[RequestRecord] = []
        self.batch_size = 0  # of the fault that opened the inquiry
        self.all_heard = True  # no suspect has left without its trial

    @property
    def is_open(self) -> bool:
        return bool(self._suspects or self.on_trial or self._accused)

    def after_kill(self, held: Collection[RequestRecord]) -> bool:
        """A kill from outside. True if it must count as a fault: the OOM killer looks the same."""
        for record in held:
            record.kills += 1
        if any(record.kills >= KILLS_BEFORE_FAULT for record in held):
            return True
        if self.on_trial:
            self._suspects.append(self.on_trial)
            self.on_trial = None
        return False

    def after_fault(self, held: Collection[RequestRecord]) -> None:
        if not self.is_open:
            self.culprits, self.all_heard = [], True
            self.batch_size = sum(len(record.open_choices) for record in held)
        for record in held:
            record.strikes += 1
        if self.on_trial:
            self._accused, self.on_trial = self.on_trial, None
        else:
            self._suspects = sorted({*self._suspects, *held}, key=lambda record: record.number)

    def after_canary(self) -> RequestRecord | None:
        """An engine has started, so the model itself is sound. Returns whom that convicts."""
        convicted, self._accused = self._accused, None
        if convicted:
            self.culprits.append(convicted)
        return convicted

    def after_failed_start(self) -> None:
        if self._accused:
            self._suspects.append(self._accused)
            self._accused = None

    def next_trial(self) -> RequestRecord | None:
        """The newest suspect. Call only while the engine holds nothing."""
        while self._suspects and self._suspects[-1].ended:
            self._suspects.pop()
            self.all_heard = False
        self.on_trial = self._suspects.pop() if self._suspects else None
        self._steps = 0
        return self.on_trial

    def after_step(self) -> bool:
        """Counts a step that gave a token. True when the suspect on trial has passed."""
        self._steps += 1
        return bool(
            self.on_trial and self.on_trial.strikes < 2 and self._steps >= FIRST_TRIAL_STEPS
        )

    def after_release(self) -> None:
        """The engine has let go of a request, and has survived it."""
        self.on_trial = None
