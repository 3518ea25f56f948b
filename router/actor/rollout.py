"""Brings a model's seats in line with a plan: all replicas together, or one at a time."""

from collections.abc import Callable, Sequence

import anyio

from router.actor.actor import Actor
from router.actor.pool import ReplicaPool
from router.planning.files import LoadFailed
from router.planning.spec import ReplicaSpec
from router.policy.replica import Replica
from router.policy.restart import MAX_FAILED_STARTS

Plan = list[ReplicaSpec]
"""A generation for each replica."""


class Rollout:
    def __init__(self, actor: Actor, seating: ReplicaPool) -> None:
        self.loaded_for = 0  # the requests that had arrived when the last seat became ready
        self.loaded_at = 0.0
        self._actor = actor
        self._model = actor.model
        self._seating = seating

    async def start(
        self, wanted: Plan, plan: Plan, starts: int, on_ready: Callable[[], None]
    ) -> LoadFailed | None:
        """Starts the `wanted` replicas of `plan` together. Returns why one failed, if any did.

        Raises `LoadFailed` if the model is left with none.
        """
        failures = []

        async def start(seat: Replica) -> None:
            try:
                await self._promote(seat, plan)
                on_ready()
            except LoadFailed as error:
                failures.append(error)

        seats = await self._seating.open(wanted, starts)
        async with anyio.create_task_group() as tasks:
            for seat in seats:
                tasks.start_soon(start, seat)
        if failures and len(failures) == len(seats) and not self._model.can_serve:
            raise failures[0]
        return failures[0] if failures else None

    async def roll(self, old: Plan, new: Plan, changed: Sequence[int]) -> None:
        """Replicas that go are first and those that come last, so that the memory in use never
        exceeds both the old claim and the new. Raises `LoadFailed`, after going back."""
        before, touched = dict(self._model.serving), []
        try:
            for index in (*range(len(new), len(old)), *changed, *range(len(old), len(new))):
                touched.append(index)
                await self._swap(index, new, starts=1)
        except LoadFailed as error:
            now = self._model.serving
            undone = [i for i in reversed(touched) if i not in now or now[i] is not before.get(i)]
            await self._roll_back(undone, old, error)
            raise

    async def _swap(self, index: int, plan: Plan, starts: int) -> None:
        """Gives a replica the seat that `plan` has for it, or none. Raises `LoadFailed`."""
        old, wanted = self._model.serving.get(index), plan[index : index + 1]
        beside = self._seating.open_beside(wanted[0]) if old and wanted else None
        if beside:
            await self._promote(beside, plan)
        if old:
            await self._seating.close(old, self._seating.drain_deadline())
        if wanted and not beside:
            (seat,) = await self._seating.open(wanted, starts)
            await self._promote(seat, plan)
        await self._actor.until()

    async def _roll_back(self, replicas: list[int], old: Plan, cause: LoadFailed) -> None:
        failure = None
        for index in replicas:
            try:
                await self._swap(index, old, MAX_FAILED_STARTS)
            except LoadFailed as error:
                failure = error
        if failure:
            raise LoadFailed(f"{cause}. The old generation could not start again: {failure}")

    async def _promote(self, seat: Replica, plan: Plan) -> None:
        """Sends requests to a new seat once it is ready. Raises `LoadFailed`."""
        await self._seating.ready(seat)
        self.loaded_for, self.loaded_at = self._model.arrivals, anyio.current_time()
        self._actor.tell(lambda: self._model.promote(seat, self.loaded_at, plan))
