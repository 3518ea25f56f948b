"""Opens and closes a model's seats, and connects them to real engines, memory and cores."""

from contextlib import ExitStack
from weakref import WeakKeyDictionary

import anyio
from anyio.abc import TaskGroup

from engine_proc.protocol import Ready
from gpu_share.ledger import Lease
from gpu_share.sizes import format_bytes
from router.engines.handle import EngineEvent, EngineHandle
from router.engines.local import LocalEngine
from router.models.actor import Actor
from router.models.files import LoadFailed
from router.models.services import Services
from router.supervision.fault import Incident
from router.supervision.generation import Generation
from router.supervision.restart import RestartPolicy
from router.supervision.seat import Seat


class Seating:
    def __init__(self, actor: Actor, services: Services, tasks: TaskGroup) -> None:
        self._actor = actor
        self._model = actor.model
        self._services = services
        self._tasks = tasks
        self._leases: WeakKeyDictionary[Seat, Lease] = WeakKeyDictionary()
        self.load_seconds = 0.0  # of the last seat

    async def open(self, generation: Generation, starts: int) -> Seat:
        """Waits for the model's own memory, then for a ready engine. Raises `LoadFailed`."""
        seats = self._model.seats
        await self._actor.until(lambda: all(seat.stuck for seat in seats))
        if seats:
            raise LoadFailed("its last process has outlived SIGKILL, and still holds its memory")
        lease = self._lease(generation)
        await self._services.arbiter.acquire(lease)
        return await self._start(generation, lease, starts)

    async def open_beside(self, generation: Generation) -> Seat | None:
        """A second seat, if spare memory holds one. Raises `LoadFailed`."""
        lease = self._lease(generation)
        if not self._services.arbiter.ledger.borrow(lease):
            return None
        return await self._start(generation, lease, starts=1)

    async def close(self, seat: Seat, deadline: float) -> None:
        """Lets a seat that gets no new requests finish its own, then stops its engine."""
        with anyio.CancelScope(deadline=deadline):
            await self._actor.until(lambda: seat.is_idle)
        self._stop(seat)
        await self._actor.until(lambda: seat.engine is None or seat.stuck)

    def is_wanted_back(self, seat: Seat) -> bool:
        return self._leases[seat].wanted_back

    def _lease(self, generation: Generation) -> Lease:
        return Lease(self._model.name, generation.share, lambda: self._model.last_used)

    async def _start(self, generation: Generation, lease: Lease, starts: int) -> Seat:
        held = ExitStack()
        held.callback(self._services.arbiter.release, lease)
        self._services.fork_servers.keep_warm(generation.env)
        held.callback(self._services.fork_servers.release, generation.env)
        seat = Seat(generation, self._model, self, RestartPolicy(starts), on_vacated=held.close)
        self._leases[seat] = lease
        self._actor.tell(lambda: self._model.seats.append(seat))
        began = anyio.current_time()
        try:
            await self._actor.until(lambda: seat.has_been_ready or seat.ended)
        except BaseException:
            self._stop(seat)
            raise
        if not seat.has_been_ready:
            raise LoadFailed(seat.refusal.message if seat.refusal else "it was stopped")
        self.load_seconds = anyio.current_time() - began
        return seat

    def _stop(self, seat: Seat) -> None:
        self._actor.tell(lambda: seat.stop(anyio.current_time()))

    # The surroundings of a seat

    def start_engine(self, seat: Seat, incarnation: int) -> EngineHandle:
        def on_event(event: EngineEvent) -> None:
            self._actor.tell(lambda: seat.on_event(incarnation, event, anyio.current_time()))
            if isinstance(event, Ready):
                self._log_ready(seat.generation, event, engine.pid)

        engine = LocalEngine(on_event, self._actor.log)
        self._tasks.start_soon(engine.run, self._services.fork_servers, seat.generation.env)
        return engine

    def threads(self, seat: Seat, *, busy: bool) -> int:
        cores = self._services.cores
        on_cpu = not seat.generation.spec.device.is_cuda
        cores.set_busy(seat, busy and on_cpu, self._actor.wake)
        return cores.threads(seat)

    def report(self, incident: Incident) -> None:
        self._services.crash_log.record(self._model.name, self._model.settings, incident)

    def _log_ready(self, generation: Generation, ready: Ready, pid: int | None) -> None:
        self._actor.log.info(
            "engine ready",
            pid=pid,
            device=generation.share.device,
            share=format_bytes(generation.share.size),
            runner=ready.runner,
            context=ready.max_model_len,
            kv_tokens=ready.kv_tokens,
        )
        for note in ready.notes:
            self._actor.log.warning("note", note=note)
