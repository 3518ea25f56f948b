"""The steps of a model's life, each a plain procedure. Only one runs at a time."""

from contextlib import suppress
from dataclasses import replace

import anyio

from gpu_share.footprint import DoesNotFit
from router.config.load import stated_share
from router.config.schema import ModelConfig
from router.models.actor import Actor
from router.models.files import LoadFailed
from router.models.prepare import prepare
from router.models.seating import Seating
from router.models.services import Services
from router.supervision.generation import Generation
from router.supervision.journal import unavailable
from router.supervision.restart import MAX_FAILED_STARTS
from router.supervision.seat import Seat

_LINGER_SECONDS = 0.25  # for a client that sends its next request as soon as it has an answer


class Transitions:
    def __init__(self, actor: Actor, services: Services, seating: Seating) -> None:
        self.generation: Generation | None = None  # the last that was good
        self._actor = actor
        self._model = actor.model
        self._services = services
        self._arbiter = services.arbiter
        self._seating = seating
        self._loaded_for = 0  # the requests that had arrived when the model became ready
        self._loaded_at = 0.0

    def claim_stated_share(self) -> None:
        """Early, so that a model with no stated share cannot take the memory first."""
        if share := stated_share(self._model.settings, self._services.devices):
            with suppress(DoesNotFit):  # `load` will wait for it, or say why not
                self._arbiter.claim_now(self._model.name, [share])

    async def load(self, *, start: bool, starts: int = MAX_FAILED_STARTS) -> None:
        """For a model with no engine. If this raises `LoadFailed`, the model has failed."""
        self._actor.set(activity="starting" if start else None)
        try:
            known = self.generation
            if known is None or known.spec.snapshot.changed_files():
                known = await self._prepare(self._model.settings)
            generation = replace(known, number=0)
            await self._arbiter.claim(self._model.name, [generation.share])
            if start:
                self._promote(await self._seating.open(generation, starts))
            self.generation = generation
            self._actor.set(failed=False)
        except (LoadFailed, DoesNotFit) as error:
            if self.generation is None:
                self._arbiter.claim_now(self._model.name, [])
            self.fail(str(error))
            raise LoadFailed(str(error)) from error
        finally:
            self._actor.set(activity=None)

    async def replace(self, settings: ModelConfig, *, force: bool) -> bool:
        """Changes to a new generation, if `settings` or the files call for one; says whether.

        If this raises `LoadFailed`, the old generation is still in place.
        """
        old, name = self.generation, self._model.name
        assert old is not None
        new = await self._prepare(settings)
        differs = force or not new.answers_like(old)
        kept = replace(old.share, on_demand=old.share.on_demand or new.share.on_demand)
        self._arbiter.claim_now(name, [kept])
        try:
            await self._arbiter.claim(name, [kept, new.share])
            if differs and self._model.serving:
                await self._swap(self._model.serving, new)
            self.generation = new if differs else replace(old, share=new.share)
        except DoesNotFit as error:
            raise LoadFailed(str(error)) from error
        finally:
            assert self.generation is not None
            try:
                self._arbiter.claim_now(name, [self.generation.share])
            except DoesNotFit:  # it had offered to take turns, and others now count on that
                self._arbiter.claim_now(name, [kept])
                self.generation = replace(old, share=kept)
        if differs:
            self._actor.tell(self._model.forgive)
        return differs

    async def _swap(self, old: Seat, new: Generation) -> None:
        self._actor.set(activity="reloading")
        try:
            if seat := await self._seating.open_beside(new):
                self._promote(seat)
                await self._seating.close(old, self._drain_deadline())
                return
            self._actor.set(serving=None)
            await self._seating.close(old, self._drain_deadline())
            try:
                self._promote(await self._seating.open(new, starts=1))
            except LoadFailed as error:
                await self._roll_back(old.generation, error)
                raise
        finally:
            self._actor.set(activity=None)

    async def _roll_back(self, generation: Generation, cause: LoadFailed) -> None:
        try:
            self._promote(await self._seating.open(generation, MAX_FAILED_STARTS))
        except LoadFailed as error:
            message = f"{cause}. The old generation could not start again: {error}"
            self.fail(message)
            raise LoadFailed(message) from error

    async def unload(self) -> None:
        """Serves the requests that are here, for up to `drain_timeout`, and frees the memory."""
        deadline, model = self._drain_deadline(), self._model
        self._actor.tell(model.hold_new_requests)
        await self._actor.until()
        if serving := model.serving:
            here = model.arrivals
            with anyio.CancelScope(deadline=deadline):
                await self._actor.until(lambda: serving.ended or not model.has_open(here))
            self._actor.set(serving=None)
        for seat in list(model.seats):
            await self._seating.close(seat, deadline)

    async def give_way(self) -> None:
        """Unloads for another model, but only after a turn that was worth the load."""
        model, seat = self._model, self._model.serving
        assert seat is not None
        await self._actor.until(lambda: seat.ended or not model.has_open(self._loaded_for))
        with anyio.CancelScope(deadline=self._loaded_at + self._seating.load_seconds):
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
        self._actor.tell(lambda: self._model.fail(cause))

    async def _prepare(self, settings: ModelConfig) -> Generation:
        return await prepare(settings, self._services.base, self._services.devices, self._actor.log)

    def _promote(self, seat: Seat) -> None:
        self._loaded_for, self._loaded_at = self._model.arrivals, anyio.current_time()
        self._actor.tell(lambda: self._model.promote(seat, self._loaded_at))

    def _drain_deadline(self) -> float:
        return anyio.current_time() + self._model.settings.drain_timeout
