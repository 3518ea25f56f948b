"""Refuses a convicted request for a while, without letting it near an engine."""

from engine_proc.protocol import RequestError
from router.policy.record import RequestRecord

BAN_SECONDS = 600.0


class Quarantine:
    def __init__(self) -> None:
        self._banned_until: dict[bytes, float] = {}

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

    def tick(self, now: float) -> None:
        self._banned_until = {key: end for key, end in self._banned_until.items() if end > now}

    def clear(self) -> None:
        self._banned_until.clear()
