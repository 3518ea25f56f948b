"""One model's state: its queue, and its replicas. Only the model's actor writes it."""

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
        self.stats = ModelStats()
        self.generation = self._loads = 0
        self.restarts = 0
        self.last_error: str | None = None
        self.failed = False
        self.activity: Activity | None = None if settings.on_demand else "starting"
        self.last_used = 0.0
        self.replicas: list[Replica] = []
        self.serving: dict[int, Replica] = {}  # the replicas that get new requests
        self.queue: OrderedDict[int, RequestRecord] = OrderedDict()  # by number
        self.arrivals = 0
        self.admit_up_to = math.inf  # the number of the last request that may be given a replica

    @property
    def any_serving(self) -> Replica | None:
        """One of the replicas that get new requests."""
        return next(iter(self.serving.values()), None)

    @property
    def can_serve(self) -> bool:
        """Whether a replica has an engine, or is about to get one."""
        return any(not replica.ended for replica in self.serving.values())

    @property
    def relays(self) -> bool:
        """Whether its engine is another server."""
        replicas = self.serving.values() or self.replicas[-1:]
        newest = max(replicas, key=lambda replica: replica.spec.number, default=None)
        return newest.spec.is_command if newest else self.settings.command is not None

    @property
    def state(self) -> State:
        if self.failed:
            return "failed"
        if self.activity:
            return self.activity
        if not self.serving:
            return "unloaded"
        return (
            "ready" if any(replica.is_ready for replica in self.serving.values()) else "restarting"
        )

    def serves(self, replica: Replica) -> bool:
        return self.serving.get(replica.index) is replica

    def has_open(self, up_to: float = math.inf) -> bool:
        """Whether any of the first `up_to` requests is still waiting or running."""
        if self.queue and next(iter(self.queue)) <= up_to:
            return True
        return any(
            e.number <= up_to
            for replica in self.replicas
            for e in (*replica.backlog, *replica.running)
        )

    def submit(self, record: RequestRecord, now: float) -> None:
        if self.failed:
            record.fail(self._failure())
            return
        if self.quarantine.refuse(record):
            return
        self.arrivals += 1
        record.number = self.arrivals
        record.arrived_at = record.waiting_since = self.last_used = now
        self.queue[record.number] = record
        self._dispatch(now)
        # Even with no queue at all, one request must be able to wake a sleeping model.
        room = max(self.settings.max_queue, not self.serving)
        if record.number in self.queue and len(self.queue) > room:
            message = f"The queue of {self.name!r} is full ({room} requests). Try again shortly."
            self.queue.pop(record.number).fail(RequestError(message, status=429, code="queue_full"))

    def abort(self, record: RequestRecord) -> None:
        if record.ended:
            return
        record.fail(RequestError("The client left.", status=499))
        if self.queue.pop(record.number, None) is None:
            for replica in self.replicas:
                replica.drop(record)

    def promote(self, replica: Replica, now: float, siblings: Iterable[ReplicaSpec] = ()) -> None:
        """Sends new requests to `replica`, in place of the last replica of that replica.

        A generation that has not served before is counted, once for all its `siblings`.
        """
        if not replica.spec.number:
            self._loads, self.last_error = self._loads + 1, None
            for generation in (replica.spec, *siblings):
                generation.number = self._loads
        self.generation = replica.spec.number
        self.serving[replica.index], replica.has_served = replica, True
        self.failed, self.admit_up_to, self.last_used = False, math.inf, now

    def retire(self, *replicas: Replica) -> None:
        """Sends them no new requests."""
        self.serving = {
            index: replica for index, replica in self.serving.items() if replica not in replicas
        }

    def hold_new_requests(self) -> None:
        """Those already here are still served; later ones wait for the next replica."""
        self.admit_up_to = self.arrivals

    def forgive(self) -> None:
        self.quarantine.clear()
        for record in self.queue.values():
            record.strikes, record.kills, record.suspected_at = 0, 0, None

    def fail(self, cause: str) -> None:
        self.failed, self.last_error, self.serving = True, cause, {}
        self.fail_queue(self._failure())

    def fail_queue(self, error: RequestError) -> None:
        while self.queue:
            self.queue.popitem()[1].fail(error)

    def tick(self, now: float) -> None:
        self.quarantine.tick(now)
        for replica in self.replicas:
            replica.tick(now)
        timeout = self.settings.queue_timeout
        for record in [e for e in self.queue.values() if now - e.waiting_since > timeout]:
            del self.queue[record.number]
            message = f"The request waited {timeout:g} s for {self.name!r}, which is {self.state}."
            record.fail(unavailable(message))

    def advance(self, now: float) -> None:
        """Does whatever the last messages have made possible."""
        for replica in self.replicas:
            replica.advance(now)
            if replica.ended and replica.backlog:
                self.queue.update((record.number, record) for record in replica.backlog)
                self.queue = OrderedDict(sorted(self.queue.items()))
                replica.backlog.clear()
            elif replica.backlog and len(self.serving) > 1:
                self._hand_over(replica, now)
        if self.failed:
            self.fail_queue(self._failure())
        self._dispatch(now)
        for replica in list(self.replicas):
            replica.retune()
            if not replica.is_idle:
                self.last_used = now
            if replica.ended and replica.engine is None:
                self.replicas.remove(replica)
                replica.on_vacated()

    def _hand_over(self, replica: Replica, now: float) -> None:
        """Moves requests whose engine has died to siblings that have room, suspects excepted."""
        siblings = [each for each in self.serving.values() if each is not replica]
        for record in [record for record in replica.backlog if record.suspected_at is None]:
            if sibling := choose(record, permitted(record, siblings)):
                replica.backlog.remove(record)
                self._give(record, sibling, now)

    def _dispatch(self, now: float) -> None:
        replicas, placed = list(self.serving.values()), []
        for record in self.queue.values() if replicas else ():
            if record.number > self.admit_up_to:
                break
            allowed = permitted(record, replicas)
            if replica := choose(record, allowed):
                self._give(record, replica, now)
            elif len(allowed) == len(replicas):
                break  # all are full; one that may use only some of them holds up nobody
            elif allowed or not self._is_stranded(record):
                continue
            else:
                message = (
                    f"The files or settings of {self.name!r} changed while this answer was being "
                    "written, and it cannot go on with other weights. Send the request again."
                )
                record.fail(unavailable(message))
            placed.append(record.number)
        for number in placed:
            del self.queue[number]

    def _is_stranded(self, record: RequestRecord) -> bool:
        return not any(record.can_run_on(replica.spec) for replica in self.serving.values())

    def _give(self, record: RequestRecord, replica: Replica, now: float) -> None:
        if not self.quarantine.refuse(record) and record.bind(replica.spec):
            replica.take(record, now)

    def _failure(self) -> RequestError:
        return unavailable(f"The model {self.name!r} has failed: {self.last_error}")
