"""Remembers suspects and culprits by fingerprint, so that a retry does not escape the blame."""

from engine_proc.protocol import RequestError
from router.policy.record import RequestRecord

BAN_SECONDS = 600.0


class Quarantine:
    def __init__(self) -> None:
        self._banned_until: dict[bytes, float] = {}
        self._suspected_until: dict[bytes, float] = {}

    def convict(self, record: RequestRecord, now: float) -> None:
        self._banned_until[record.fingerprint] = now + BAN_SECONDS
        self.refuse(record)

    def refuse(self, record: RequestRecord) -> bool:
        """Fails the request if it is banned."""
        if not self._banned_until or record.fingerprint not in self._banned_until:
            return False
        message = (
            "This request crashed the model's engine, also when it ran alone. "
            "The same request is refused for ten minutes."
        )
        record.fail(RequestError(message, status=422, code="request_crashed_engine"))
        return True

    def keep_strike(self, record: RequestRecord, now: float) -> None:
        """Keeps the strike of a suspect whose client left before its replay."""
        self._suspected_until[record.fingerprint] = now + BAN_SECONDS

    def has_strike(self, record: RequestRecord) -> bool:
        return bool(self._suspected_until) and record.fingerprint in self._suspected_until

    def pass_on_strike(self, record: RequestRecord) -> None:
        """Gives a new suspect the strike that was kept from an earlier copy of it."""
        if self._suspected_until and self._suspected_until.pop(record.fingerprint, 0.0):
            record.strikes += 1

    def tick(self, now: float) -> None:
        for deadlines in (self._banned_until, self._suspected_until):
            for fingerprint in [key for key, end in deadlines.items() if end <= now]:
                del deadlines[fingerprint]

    def clear(self) -> None:
        self._banned_until.clear()
        self._suspected_until.clear()
