"""Opens and closes a model's seats, and connects them to real engines, memory and cores."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from engine_proc.protocol import Ready
from gpu_share.ledger import Lease
from gpu_share.sizes import format_bytes
from router.actor.actor import Actor
from router.actor.services import Services
from router.backends.handle import EngineEvent, EngineHandle, Launch, Machine
from router.planning.files import LoadFailed
from router.planning.spec import ReplicaSpec
from router.policy.fault import Incident
from router.policy.replica import Replica
from router.policy.restart import RestartPolicy


class NodeLost(LoadFailed):
    """Says nothing of the model: it may well load elsewhere."""


@dataclass(frozen=True)
class _Holding:
    machine: Machine
    leases: list[Lease]
    since: float


class ReplicaPool:
    def __init__(self, actor: Actor, services: Services, tasks: TaskGroup) -> None:
        self._actor = actor
        self._model = actor.model
        self._services = services
        self._tasks = tasks
        self._holdings: WeakKeyDictionary[Replica, _Holding] = WeakKeyDictionary()
        self.load_seconds = 0.0  # of the last seat

    async def open(self, generations: Sequence[ReplicaSpec], starts: int) -> list[Replica]:
        """Waits for the memory of all, and starts them. Raises `LoadFailed`.

        Each seat must then be given to `ready`.
        """
        replicas = {generation.index for generation in generations}

        def last_seats() -> list[Replica]:
            return [seat for seat in self._model.replicas if seat.index in replicas]

        await self._actor.until(lambda: all(seat.stuck for seat in last_seats()))
        if last_seats():
            raise LoadFailed("its last process has outlived SIGKILL, and still holds its memory")
        wanted = {generation: self._leases(generation) for generation in generations}
        granted = anyio.Event()
        self._tasks.start_soon(self._give_way_until, granted)
        try:
            await self._services.allocator.acquire(*(x for each in wanted.values() for x in each))
        finally:
            granted.set()
        return [self._start(generation, leases, starts) for generation, leases in wanted.items()]

    def open_beside(self, generation: ReplicaSpec) -> Replica | None:
        """A second seat for a replica, if spare memory holds one. It must be given to `ready`."""
        leases = self._leases(generation)
        return (
            self._start(generation, leases, 1) if self._services.allocator.borrow(leases) else None
        )

    async def ready(self, seat: Replica) -> None:
        """Raises `LoadFailed`. If cancelled, it stops the seat."""
        try:
            await self._actor.until(lambda: seat.has_been_ready or seat.ended)
        except BaseException:
            self._stop(seat)
            raise
        if not seat.has_been_ready:
            cause = seat.refusal.message if seat.refusal else "it was stopped"
            raise NodeLost(cause) if seat.displaced else LoadFailed(cause)
        self.load_seconds = self._actor.now() - self._holdings[seat].since

    async def close(self, seat: Replica, deadline: float) -> None:
        """Gives a seat no new requests, lets it finish its own, and then stops its engine."""
        self._actor.tell(lambda: self._model.retire(seat))
        with anyio.CancelScope(deadline=deadline):
            await self._actor.until(lambda: seat.is_idle)
        self._stop(seat)
        await self._actor.until(lambda: seat.engine is None or seat.stuck)

    def drain_deadline(self) -> float:
        return self._actor.now() + self._model.settings.drain_timeout

    def is_wanted_back(self, seat: Replica) -> bool:
        return not seat.ended and any(x.wanted_back for x in self._holdings[seat].leases)

    async def _give_way_until(self, granted: anyio.Event) -> None:
        """A model that waits for one replica's memory gives up its others' when they are wanted.
        Otherwise two models could each hold what the other waits for."""

        def wanted() -> Replica | None:
            return next(filter(self.is_wanted_back, self._model.serving.values()), None)

        while not granted.is_set():
            if seat := wanted():
                await self.close(seat, self.drain_deadline())
            await self._actor.until(lambda: granted.is_set() or wanted())

    def _leases(self, generation: ReplicaSpec) -> list[Lease]:
        model = self._model
        return [Lease(model.name, share, lambda: model.last_used) for share in generation.place]

    def _start(self, generation: ReplicaSpec, leases: list[Lease], starts: int) -> Replica:
        machine, held = self._services.machines[generation.engine.device.node], ExitStack()
        for lease in leases:
            held.callback(self._services.allocator.release, lease)
        if not generation.is_command:
            machine.keep_warm(generation.env)
            held.callback(machine.release, generation.env)
        seat = Replica(generation, self._model, self, RestartPolicy(starts), on_vacated=held.close)
        if (last := self._model.serving.get(seat.index)) and last.ended:
            seat.down_since = last.down_since
        self._holdings[seat] = _Holding(machine, leases, self._actor.now())
        self._actor.tell(lambda: self._model.replicas.append(seat))
        return seat

    def _stop(self, seat: Replica) -> None:
        self._actor.tell(lambda: seat.stop(self._actor.now()))

    # The host of a seat

    def start_engine(self, seat: Replica, session: int) -> EngineHandle:
        def on_event(event: EngineEvent) -> None:
            self._actor.tell(lambda: seat.on_event(session, event, self._actor.now()))
            if isinstance(event, Ready):
                self._log_ready(seat.spec, event, engine.pid)

        launch = Launch(seat.spec.engine, seat.spec.env, on_event, self._actor.log)
        engine = self._holdings[seat].machine.start(launch, self._tasks)
        return engine

    def threads(self, seat: Replica, *, busy: bool) -> int:
        cores = self._holdings[seat].machine.cores
        on_cpu = not seat.spec.engine.device.is_cuda
        cores.set_busy(seat, busy and on_cpu, self._actor.wake)
        return cores.threads(seat)

    def report(self, incident: Incident) -> None:
        self._services.crash_log.record(self._model.name, self._model.settings, incident)

    def _log_ready(self, generation: ReplicaSpec, ready: Ready, pid: int | None) -> None:
        self._actor.log.info(
            "engine ready",
            pid=pid,
            device=",".join(share.device for share in generation.place),
            share=format_bytes(generation.share.size),
            runner=ready.runner,
            context=ready.max_model_len,
            kv_tokens=ready.kv_tokens,
        )
        for note in ready.notes:
            self._actor.log.warning("note", note=note)
