"""Chooses a model's next transition: what was asked of it, or else what its state calls for."""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import anyio

from router.actor.actor import Actor
from router.actor.pool import ReplicaPool
from router.actor.services import Services
from router.actor.transitions import Transitions
from router.config.schema import ModelConfig
from router.planning.files import LoadFailed
from router.policy.replica import Replica
from router.policy.restart import MAX_FAILED_STARTS
from router.policy.state import ModelState

RETRY_SECONDS = 60.0

Action = Literal["added", "reloaded", "updated", "unchanged", "removed", "loaded", "unloaded"]
Work = Callable[[], Awaitable[Action]]


@dataclass(eq=False)
class Job:
    """Something asked of a model. It goes on even if whoever asked stops waiting."""

    work: Work | None
    interrupts: bool = False
    changed: list[str] = field(default_factory=list)  # keys of the entry
    action: Action = "unchanged"
    error: str | None = None
    done: anyio.Event = field(default_factory=anyio.Event)
    held: ExitStack = field(default_factory=ExitStack)

    def finish(self) -> None:
        self.held.close()
        self.done.set()


class Lifecycle:
    def __init__(self, name: str, settings: ModelConfig, services: Services) -> None:
        self.actor = Actor(ModelState(name, settings))
        self.model = self.actor.model
        self.wanted = settings  # the last entry that was asked for and not refused
        self.closed = anyio.Event()
        self._services = services
        self._jobs: deque[Job] = deque()
        self._scope = anyio.CancelScope()  # of the work in progress
        self._interruptible = self._removed = False
        self._asleep: Literal["idle", "by hand"] | None = None
        self._retry_at = math.inf
        self._tried_on: set[str] = set()  # the devices that there were when the last job began
        self._known_ended: set[Replica] = set()
        self._predecessor: Lifecycle | None = None
        self._tasks = anyio.create_task_group()
        self._seating = ReplicaPool(self.actor, services, self._tasks)
        self._steps = Transitions(self.actor, services, self._seating)

    def add(self, predecessor: "Lifecycle | None") -> Job:
        """The first job. A `predecessor` of the same name must be gone before this one loads."""
        self._predecessor = predecessor
        if predecessor is None:
            self._steps.claim_stated_share()
        return self._ask(partial(self._begin, self.wanted, "added"), interrupt=False)

    def apply(self, settings: ModelConfig, mode: Literal["edit", "recheck", "force"]) -> Job:
        """`recheck` also looks for new files, and `force` reloads even if there are none."""
        changed, same = self.wanted.changed_keys(settings), self.wanted.loads_like(settings)
        self.wanted = settings
        if same and self.model.settings.loads_like(settings):
            self.actor.set(settings=settings)
        settled = bool(self._steps.plan) or self.model.failed
        if same and (mode == "edit" or (mode == "recheck" and not settled)):
            job = Job(None, action="updated" if changed else "unchanged")
            job.finish()
        else:
            work = partial(self._change, settings, force=mode == "force")
            job = self._ask(work, interrupt=mode == "force" or not same)
        job.changed = changed
        return job

    def load(self) -> Job:
        return self._ask(self._load, interrupt=False)

    def unload(self) -> Job:
        return self._ask(partial(self._unload, "by hand"), interrupt=True)

    def remove(self, reason: str) -> Job:
        """Drops all other work. Open requests get `drain_timeout` to finish."""
        while self._jobs:
            job = self._jobs.pop()
            job.error = reason
            job.finish()
        self._scope.cancel()
        return self._ask(partial(self._remove, reason), interrupt=True)

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.start_soon(self.actor.run)
            if self._predecessor:
                await self._predecessor.closed.wait()
                self._predecessor = None
            while not self._removed:
                await self.actor.until(lambda: self._jobs or self._chore())
                await self._perform(self._jobs.popleft() if self._jobs else Job(self._chore()))
            self._tasks.cancel_scope.cancel()
        self.closed.set()

    def _ask(self, work: Work, *, interrupt: bool) -> Job:
        job = Job(work, interrupt)
        if interrupt:  # the jobs that interrupt are also those that may give memory back
            job.held.enter_context(self._services.allocator.changing(self.model.name))
        if interrupt and self._interruptible:
            self._scope.cancel()
        self._jobs.append(job)
        self.actor.wake()
        return job

    async def _perform(self, job: Job) -> None:
        # With no engine to keep serving, a newer wish need not wait for a slow load.
        self._interruptible = self.model.any_serving is None
        self._tried_on = set(self._services.devices)
        with anyio.CancelScope() as self._scope:
            if self._interruptible and any(later.interrupts for later in self._jobs):
                self._scope.cancel()
            try:
                job.action = await job.work() if job.work else job.action
            except LoadFailed as error:
                job.error = str(error)
            except Exception as error:
                self.actor.log.exception("internal error")
                job.error = f"an internal error: {error!r}"
                self._steps.fail(job.error)
        if self._scope.cancelled_caught:
            job.error = "a later change took its place"
        self._interruptible = False
        self._retry_at = self.actor.now() + RETRY_SECONDS
        await self.actor.until()
        if not self._jobs and not self.wanted.loads_like(self.model.settings):
            self.wanted = self.model.settings  # refused or interrupted: the next edit tries again
        job.finish()

    def _chore(self) -> Work | None:
        model, seats, now = self.model, self.model.serving.values(), self.actor.now()
        if model.failed:
            return self._retry if self._is_worth_retrying(now) else None
        if not seats:
            on_demand = model.settings.on_demand
            called = model.queue and (on_demand or self._asleep != "by hand")
            return self._load if called or not (on_demand or self._asleep) else None
        for seat in seats:
            if seat.ended and seat not in self._known_ended:
                return self._after_seat_ended
            if self._seating.is_wanted_back(seat):
                return self._give_way
        if self._steps.missing() and self._is_worth_retrying(now):
            return partial(self._restore, starts=1)
        ttl = model.settings.ttl
        if ttl and now - model.last_used > ttl and not model.has_open():
            return partial(self._unload, "idle")
        return None

    def _is_worth_retrying(self, now: float) -> bool:
        return now >= self._retry_at or self._services.devices.keys() != self._tried_on

    async def _begin(self, settings: ModelConfig, action: Action) -> Action:
        """For a model with nothing to fall back on."""
        self._steps.plan = []
        self._adopt(settings)
        self.actor.set(failed=False, last_error=None)
        self.actor.tell(self.model.forgive)
        await self.actor.until()
        await self._steps.load(start=not settings.on_demand and self._asleep != "by hand")
        return action

    async def _change(self, settings: ModelConfig, *, force: bool) -> Action:
        if not self._steps.plan or self.model.failed:
            return await self._begin(settings, "reloaded")
        before = self.model.settings
        try:
            replaced = await self._steps.replace(settings, force=force)
        except LoadFailed as error:
            self.actor.set(last_error=f"the reload was refused: {error}")
            raise
        self._adopt(settings)
        if replaced:
            return "reloaded"
        return "unchanged" if before == settings else "updated"

    def _adopt(self, settings: ModelConfig) -> None:
        """Keys that need no reload may have been edited again while this one went on."""
        self.actor.set(settings=self.wanted if self.wanted.loads_like(settings) else settings)

    async def _load(self) -> Action:
        self._asleep = None
        if self.model.any_serving is None:
            self.actor.set(failed=False)
            await self._steps.load(start=True)
        elif self._steps.missing():
            await self._restore(MAX_FAILED_STARTS)
        return "loaded"

    async def _restore(self, starts: int) -> Action:
        await self._steps.restore(starts)
        return "loaded"

    async def _retry(self) -> Action:
        start = not self.model.settings.on_demand and self._asleep != "by hand"
        await self._steps.load(start=start, starts=1)
        return "loaded"

    async def _after_seat_ended(self) -> Action:
        """An ended seat keeps its place until another takes it, so its streams wait for that."""
        seats = set(self.model.serving.values())
        seat = next((each for each in seats - self._known_ended if each.ended), None)
        if seat is None:
            return "unchanged"
        self._known_ended = self._known_ended & seats | {seat}
        refusal, alone = seat.refusal, not self.model.can_serve
        if seat.displaced:
            return await self._restore(MAX_FAILED_STARTS)
        if refusal and not refusal.files_changed:
            (self._steps.fail if alone else self._steps.note_missing)(refusal.message)
            return "unchanged"
        self.actor.log.warning("loading anew", cause=refusal and refusal.message)
        if not alone:
            return await self._change(self.model.settings, force=True)
        self._asleep = None
        self.actor.set(serving={}, activity="starting")
        await self._steps.load(start=True)
        return "loaded"

    async def _give_way(self) -> Action:
        await self._steps.give_way()
        self._note_unloaded("another model needs the memory")
        self._asleep = "idle"
        return "unloaded"

    async def _unload(self, why: Literal["idle", "by hand"]) -> Action:
        self._asleep = why
        self.actor.set(activity=None)
        await self._steps.unload()
        self._note_unloaded(why)
        return "unloaded"

    def _note_unloaded(self, cause: str) -> None:
        self.actor.log.info("unloaded", cause=cause)
        self._services.timeline.add(self.model.name, "unloaded", cause)

    async def _remove(self, reason: str) -> Action:
        await self._steps.remove(reason)
        self._removed = True
        return "removed"
