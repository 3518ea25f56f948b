"""The steps of a model's life, each a plain procedure. Only one runs at a time."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import anyio

from gpu_share.footprint import DoesNotFit
from gpu_share.placement import combined
from router.actor.actor import Actor
from router.actor.pool import NodeLost, ReplicaPool
from router.actor.rollout import Plan, Rollout
from router.actor.services import Services
from router.config.schema import ModelConfig
from router.config.shares import place_stated
from router.planning.files import LoadFailed
from router.planning.prepare import prepare
from router.planning.replicate import claim_of, replicate
from router.planning.spec import ReplicaSpec
from router.policy.record import unavailable
from router.policy.restart import MAX_FAILED_STARTS

_LINGER_SECONDS = 0.25  # for a client that sends its next request as soon as it has an answer


class Transitions:
    def __init__(self, actor: Actor, services: Services, seating: ReplicaPool) -> None:
        self.plan: Plan = []  # the last that was good
        self._actor = actor
        self._model = actor.model
        self._services = services
        self._arbiter = services.allocator
        self._seating = seating
        self._first_devices: list[str] = []
        self._rollout = Rollout(actor, seating)

    def claim_stated_share(self) -> None:
        """Early, so that a model with no stated share cannot take the memory first."""
        name, settings = self._model.name, self._model.settings
        places = place_stated(name, settings, self._services.devices, self._arbiter.ledger)
        with suppress(DoesNotFit):  # `load` will wait for it, or say why not
            self._arbiter.claim_now(name, combined(places))
            self._first_devices = [place[0].device for place in places]

    def missing(self) -> list[int]:
        """The replicas that have no seat, or one that has ended."""
        seats = self._model.serving
        return [i for i in range(len(self.plan)) if i not in seats or seats[i].ended]

    async def load(self, *, start: bool, starts: int = MAX_FAILED_STARTS) -> None:
        """For a model with no engine. If this raises `LoadFailed`, the model has failed."""
        self._actor.set(activity="starting" if start else None)
        try:
            known = self.plan and not self.plan[0].files_changed()
            prepared = self.plan[0] if known else await self._prepare(self._model.settings)
            plan = self._replicate(prepared, self._model.settings)
            await self._arbiter.claim(self._model.name, claim_of(plan))
            if start:
                await self._start(plan, plan, starts)
                self._services.timeline.add(self._model.name, "loaded")
            self.plan = plan
            self._actor.set(failed=False)
        except (LoadFailed, DoesNotFit) as error:
            if not self.plan:
                self._arbiter.claim_now(self._model.name, [])
            self.fail(str(error))
            raise LoadFailed(str(error)) from error
        finally:
            self._actor.set(activity=None)

    async def restore(self, starts: int) -> None:
        """Starts the missing replicas, on other devices if theirs are gone.

        One for which there is no room stays missing, and requests wait for it.
        """
        placed = []
        try:
            fresh = self._replicate(self.plan[0], self._model.settings)
            for index in self.missing():
                plan = list(self.plan)
                plan[index] = replace(fresh[index], number=plan[index].number)
                self._arbiter.claim_now(self._model.name, claim_of(plan))
                self.plan = plan
                placed.append(plan[index])
        except DoesNotFit as error:
            self.note_missing(str(error))
        try:
            await self._start(placed, self.plan, starts)
        except NodeLost as error:
            self.note_missing(str(error))
        except LoadFailed as error:
            self.fail(str(error))

    async def replace(self, settings: ModelConfig, *, force: bool) -> bool:
        """Changes to a new generation, if `settings` or the files call for one; says whether.

        If this raises `LoadFailed`, the old generation is still in place.
        """
        old, name = self.plan, self._model.name
        prepared = await self._prepare(settings)
        takes_turns = old[0].share.on_demand or prepared.share.on_demand
        kept = [replace(share, on_demand=takes_turns) for share in claim_of(old)]
        self._arbiter.claim_now(name, kept)
        try:
            new = self._replicate(prepared, settings)
            pairs = list(zip(new, old, strict=False))
            differs = force or not all(one.answers_like(other) for one, other in pairs)
            if not differs:
                for generation in new:
                    generation.number = old[0].number
                for one, other in pairs:
                    one.ready = other.ready
            await self._arbiter.claim(name, kept + claim_of(new))
            if self._model.serving and (differs or len(new) != len(old)):
                await self._roll(old, new, range(len(pairs)) if differs else ())
            self.plan = new
        except DoesNotFit as error:
            raise LoadFailed(str(error)) from error
        finally:
            try:
                self._arbiter.claim_now(name, claim_of(self.plan))
            except DoesNotFit:  # it had offered to take turns, and others now count on that
                self._arbiter.claim_now(name, kept)
                self.plan = [replace(g, share=replace(g.share, on_demand=True)) for g in old]
        if differs or len(new) != len(old):
            self._actor.tell(self._model.forgive)
        return differs

    async def _roll(self, old: Plan, new: Plan, changed: Sequence[int]) -> None:
        self._actor.set(activity="reloading")
        try:
            await self._rollout.roll(old, new, changed)
        except LoadFailed as error:
            if not self._model.serving:
                self.fail(str(error))
            raise
        finally:
            self._actor.set(activity=None)

    async def _start(self, wanted: Plan, plan: Plan, starts: int) -> None:
        def adopt() -> None:  # at once, in case a later change interrupts the other replicas
            self.plan = plan

        if failure := await self._rollout.start(wanted, plan, starts, on_ready=adopt):
            self.note_missing(str(failure))

    async def unload(self) -> None:
        """Serves the requests that are here, for up to `drain_timeout`, and frees the memory."""
        deadline, model = self._seating.drain_deadline(), self._model
        self._actor.tell(model.hold_new_requests)
        await self._actor.until()
        with anyio.CancelScope(deadline=deadline):
            await self._actor.until(
                lambda: not model.can_serve or not model.has_open(model.admit_up_to)
            )
        self._actor.set(serving={})
        async with anyio.create_task_group() as tasks:
            for seat in model.replicas:
                tasks.start_soon(self._seating.close, seat, deadline)

    async def give_way(self) -> None:
        """Unloads for another model, but only after a turn that was worth the load."""
        model = self._model
        await self._actor.until(
            lambda: not model.can_serve or not model.has_open(self._rollout.loaded_for)
        )
        with anyio.CancelScope(deadline=self._rollout.loaded_at + self._seating.load_seconds):
            await self._actor.until(
                lambda: anyio.current_time() - model.last_used > _LINGER_SECONDS
            )
        await self.unload()

    async def remove(self, reason: str) -> None:
        await self.unload()
        self._actor.tell(lambda: self._model.fail_queue(unavailable(reason)))
        await self._actor.until()
        self._arbiter.claim_now(self._model.name, [])

    def fail(self, cause: str) -> None:
        self._actor.log.error("model failed", cause=cause)
        self._services.timeline.add(self._model.name, "failed", cause)
        self._actor.tell(lambda: self._model.fail(cause))

    def note_missing(self, cause: str) -> None:
        self._actor.log.error("replica missing", cause=cause)
        self._actor.set(last_error=f"a replica is missing: {cause}")

    async def _prepare(self, settings: ModelConfig) -> ReplicaSpec:
        return await prepare(settings, self._services.base, self._services.devices, self._actor.log)

    def _replicate(self, prepared: ReplicaSpec, settings: ModelConfig) -> Plan:
        previous = [generation.share.device for generation in self.plan] or self._first_devices
        devices, ledger = self._services.devices, self._arbiter.ledger
        return replicate(prepared, self._model.name, settings, devices, ledger, previous)
