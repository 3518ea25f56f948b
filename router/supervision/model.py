"""One model's state: its queue, and its seats. Only the model's actor writes it."""

import math
from collections import OrderedDict
from typing import Literal

from engine_proc.protocol import RequestError
from router.config.schema import ModelConfig
from router.supervision.journal import Entry, unavailable
from router.supervision.quarantine import Quarantine
from router.supervision.seat import Seat

State = Literal["unloaded", "starting", "ready", "restarting", "reloading", "failed"]
Activity = Literal["starting", "reloading"]


class Model:
    def __init__(self, name: str, settings: ModelConfig) -> None:
        self.name = name
        self.settings = settings
        self.quarantine = Quarantine()
        self.generation = 0
        self.restarts = 0
        self.last_error: str | None = None
        self.failed = False
        self.activity: Activity | None = None if settings.on_demand else "starting"
        self.last_used = 0.0
        self.seats: list[Seat] = []
        self.serving: Seat | None = None  # the seat that gets new requests
        self.queue: OrderedDict[int, Entry] = OrderedDict()  # by number
        self.arrivals = 0
        self._admit_up_to = math.inf

    @property
    def state(self) -> State:
        if self.failed:
            return "failed"
        if self.activity:
            return self.activity
        if self.serving is None:
            return "unloaded"
        return "ready" if self.serving.is_ready else "restarting"

    def has_open(self, up_to: float = math.inf) -> bool:
        """Whether any of the first `up_to` requests is still waiting or running."""
        if self.queue and next(iter(self.queue)) <= up_to:
            return True
        return any(e.number <= up_to for seat in self.seats for e in (*seat.backlog, *seat.running))

    def submit(self, entry: Entry, now: float) -> None:
        if self.failed:
            entry.fail(self._failure())
            return
        if self.quarantine.refuse(entry):
            return
        self.arrivals += 1
        entry.number, entry.waiting_since, self.last_used = self.arrivals, now, now
        self.queue[entry.number] = entry
        self._dispatch(now)
        # Even with no queue at all, one request must be able to wake a sleeping model.
        room = max(self.settings.max_queue, self.serving is None)
        if entry.number in self.queue and len(self.queue) > room:
            message = f"The queue of {self.name!r} is full ({room} requests). Try again shortly."
            self.queue.pop(entry.number).fail(RequestError(message, status=429, code="queue_full"))

    def abort(self, entry: Entry) -> None:
        if entry.ended:
            return
        entry.fail(RequestError("The client left.", status=499))
        if self.queue.pop(entry.number, None) is None:
            for seat in self.seats:
                seat.drop(entry)

    def promote(self, seat: Seat, now: float) -> None:
        """Sends new requests to `seat`. A generation that has not served before is counted."""
        if not seat.generation.number:
            self.generation = seat.generation.number = self.generation + 1
            self.last_error = None
        self.serving, self.failed, self._admit_up_to, self.last_used = seat, False, math.inf, now

    def hold_new_requests(self) -> None:
        """Those already here are still served; later ones wait for the next seat."""
        self._admit_up_to = self.arrivals

    def forgive(self) -> None:
        self.quarantine.clear()
        for entry in self.queue.values():
            entry.strikes = entry.kills = 0

    def fail(self, cause: str) -> None:
        self.failed, self.last_error, self.serving = True, cause, None
        self.fail_queue(self._failure())

    def fail_queue(self, error: RequestError) -> None:
        while self.queue:
            self.queue.popitem()[1].fail(error)

    def tick(self, now: float) -> None:
        self.quarantine.tick(now)
        for seat in self.seats:
            seat.tick(now)
        timeout = self.settings.queue_timeout
        for entry in [e for e in self.queue.values() if now - e.waiting_since > timeout]:
            del self.queue[entry.number]
            message = f"The request waited {timeout:g} s for {self.name!r}, which is {self.state}."
            entry.fail(unavailable(message))

    def advance(self, now: float) -> None:
        """Does whatever the last messages have made possible."""
        for seat in self.seats:
            seat.advance(now)
            if seat.ended and seat.backlog:
                self.queue.update((entry.number, entry) for entry in seat.backlog)
                self.queue = OrderedDict(sorted(self.queue.items()))
                seat.backlog.clear()
        if self.failed:
            self.fail_queue(self._failure())
        self._dispatch(now)
        for seat in list(self.seats):
            seat.retune()
            if not seat.is_idle:
                self.last_used = now
            if seat.ended and seat.engine is None:
                self.seats.remove(seat)
                seat.on_vacated()

    def _dispatch(self, now: float) -> None:
        seat = self.serving
        while seat and self.queue:
            entry = next(iter(self.queue.values()))
            if entry.number > self._admit_up_to or not seat.has_room(entry):
                return
            del self.queue[entry.number]
            if not entry.bind(seat.generation):
                message = (
                    f"The files or settings of {self.name!r} changed while this answer was being "
                    "written, and it cannot go on with other weights. Send the request again."
                )
                entry.fail(unavailable(message))
            elif not self.quarantine.refuse(entry):
                seat.take(entry, now)

    def _failure(self) -> RequestError:
        return unavailable(f"The model {self.name!r} has failed: {self.last_error}")
