"""One model's state: its queue, and its seats. Only the model's actor writes it."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Literal

from engine_proc.protocol import RequestError
from router.config.schema import ModelConfig
from router.planning.spec import ReplicaSpec
from router.policy.quarantine import Quarantine
from router.policy.record import RequestRecord, unavailable
from router.policy.replica import Replica
from router.policy.routing import choose, permitted
from router.policy.stats import ModelStats

State = Literal["unloaded", "starting", "ready", "restarting", "reloading", "failed"]
Activity = Literal["starting", "reloading"]


class ModelState:
    def __init__(self, name: str, settings: ModelConfig) -> None:
        self.name = name
        self.settings = settings
        self.quarantine = Quarantine()
        self.tally = ModelStats()
        self.generation = self._loads = 0
        self.restarts = 0
        self.last_error: str | None = None
        self.failed = False
        self.activity: Activity | None = None if settings.on_demand else "starting"
        self.last_used = 0.0
        self.seats: list[Replica] = []
        self.replicas: dict[int, Replica] = {}  # the seats that get new requests
        self.queue: OrderedDict[int, RequestRecord] = OrderedDict()  # by number
        self.arrivals = 0
        self.admit_up_to = math.inf  # the number of the last request that may be given a seat

    @property
    def serving(self) -> Replica | None:
        """One of the seats that get new requests."""
        return next(iter(self.replicas.values()), None)

    @property
    def can_serve(self) -> bool:
        """Whether a replica has an engine, or is about to get one."""
        return any(not seat.ended for seat in self.replicas.values())

    @property
    def relays(self) -> bool:
        """Whether its engine is another server."""
        seats = self.replicas.values() or self.seats[-1:]
        newest = max(seats, key=lambda seat: seat.generation.number, default=None)
        return newest.generation.is_command if newest else self.settings.command is not None

    @property
    def state(self) -> State:
        if self.failed:
            return "failed"
        if self.activity:
            return self.activity
        if not self.replicas:
            return "unloaded"
        return "ready" if any(seat.is_ready for seat in self.replicas.values()) else "restarting"

    def serves(self, seat: Replica) -> bool:
        return self.replicas.get(seat.replica) is seat

    def has_open(self, up_to: float = math.inf) -> bool:
        """Whether any of the first `up_to` requests is still waiting or running."""
        if self.queue and next(iter(self.queue)) <= up_to:
            return True
        return any(e.number <= up_to for seat in self.seats for e in (*seat.backlog, *seat.running))

    def submit(self, entry: RequestRecord, now: float) -> None:
        if self.failed:
            entry.fail(self._failure())
            return
        if self.quarantine.refuse(entry):
            return
        self.arrivals += 1
        entry.number = self.arrivals
        entry.arrived_at = entry.waiting_since = self.last_used = now
        self.queue[entry.number] = entry
        self._dispatch(now)
        # Even with no queue at all, one request must be able to wake a sleeping model.
        room = max(self.settings.max_queue, not self.replicas)
        if entry.number in self.queue and len(self.queue) > room:
            message = f"The queue of {self.name!r} is full ({room} requests). Try again shortly."
            self.queue.pop(entry.number).fail(RequestError(message, status=429, code="queue_full"))

    def abort(self, entry: RequestRecord) -> None:
        if entry.ended:
            return
        entry.fail(RequestError("The client left.", status=499))
        if self.queue.pop(entry.number, None) is None:
            for seat in self.seats:
                seat.drop(entry)

    def promote(self, seat: Replica, now: float, siblings: Iterable[ReplicaSpec] = ()) -> None:
        """Sends new requests to `seat`, in place of the last seat of that replica.

        A generation that has not served before is counted, once for all its `siblings`.
        """
        if not seat.generation.number:
            self._loads, self.last_error = self._loads + 1, None
            for generation in (seat.generation, *siblings):
                generation.number = self._loads
        self.generation = seat.generation.number
        self.replicas[seat.replica], seat.has_served = seat, True
        self.failed, self.admit_up_to, self.last_used = False, math.inf, now

    def retire(self, *seats: Replica) -> None:
        """Sends them no new requests."""
        self.replicas = {index: seat for index, seat in self.replicas.items() if seat not in seats}

    def hold_new_requests(self) -> None:
        """Those already here are still served; later ones wait for the next seat."""
        self.admit_up_to = self.arrivals

    def forgive(self) -> None:
        self.quarantine.clear()
        for entry in self.queue.values():
            entry.strikes, entry.kills, entry.suspected_at = 0, 0, None

    def fail(self, cause: str) -> None:
        self.failed, self.last_error, self.replicas = True, cause, {}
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
            elif seat.backlog and len(self.replicas) > 1:
                self._hand_over(seat, now)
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

    def _hand_over(self, seat: Replica, now: float) -> None:
        """Moves requests whose engine has died to siblings that have room, suspects excepted."""
        siblings = [each for each in self.replicas.values() if each is not seat]
        for entry in [entry for entry in seat.backlog if entry.suspected_at is None]:
            if sibling := choose(entry, permitted(entry, siblings)):
                seat.backlog.remove(entry)
                self._give(entry, sibling, now)

    def _dispatch(self, now: float) -> None:
        seats, placed = list(self.replicas.values()), []
        for entry in self.queue.values() if seats else ():
            if entry.number > self.admit_up_to:
                break
            allowed = permitted(entry, seats)
            if seat := choose(entry, allowed):
                self._give(entry, seat, now)
            elif len(allowed) == len(seats):
                break  # all are full; one that may use only some of them holds up nobody
            elif allowed or not self._is_stranded(entry):
                continue
            else:
                message = (
                    f"The files or settings of {self.name!r} changed while this answer was being "
                    "written, and it cannot go on with other weights. Send the request again."
                )
                entry.fail(unavailable(message))
            placed.append(entry.number)
        for number in placed:
            del self.queue[number]

    def _is_stranded(self, entry: RequestRecord) -> bool:
        return not any(entry.can_run_on(seat.generation) for seat in self.replicas.values())

    def _give(self, entry: RequestRecord, seat: Replica, now: float) -> None:
        if not self.quarantine.refuse(entry) and entry.bind(seat.generation):
            seat.take(entry, now)

    def _failure(self) -> RequestError:
        return unavailable(f"The model {self.name!r} has failed: {self.last_error}")
