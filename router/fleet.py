"""The set of running models, kept in line with the config file."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import structlog
from anyio.abc import TaskGroup

from engine_proc.protocol import RequestError
from router.actor.lifecycle import Job, Lifecycle
from router.actor.services import Services
from router.config.document import ConfigError
from router.config.keys import guard_keys
from router.config.load import load_config
from router.config.schema import Config, ModelConfig
from router.config.shares import placing_order
from router.policy.record import unavailable
from router.status import Change, ReloadResult

log = structlog.get_logger()

_FIXED_KEYS = ("host", "port", "state_dir", "devices", "cluster")
_SHUTTING_DOWN = "The server is shutting down."


class Fleet:
    def __init__(self, path: Path, config: Config, services: Services, tasks: TaskGroup) -> None:
        self.config = config  # as last applied
        self.models: dict[str, Lifecycle] = {}
        self._path = path
        self.first = config
        self.services = services
        self._tasks = tasks
        self._leaving: dict[str, Lifecycle] = {}
        self.closing = False
        self.config_error: str | None = None
        order = placing_order(config.models, services.devices)
        self._first_jobs = [self._add(name, config.models[name]) for name in order]
        self.models = {name: self.models[name] for name in config.models}

    def find(self, name: str) -> Lifecycle:
        """By name or alias. Raises `RequestError`."""
        if self.closing:
            raise unavailable(_SHUTTING_DOWN)
        if name in self.models:
            return self.models[name]
        for lifecycle in self.models.values():
            if name in lifecycle.model.settings.aliases:
                return lifecycle
        nearest = difflib.get_close_matches(name[:256], self.models, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "GET /v1/models lists them."
        message = f"There is no model {name[:256]!r}. {hint}"
        raise RequestError(message, status=404, code="model_not_found", param="model")

    async def started(self) -> None:
        """Waits until each model that the file first had is loaded, or has failed."""
        for job in self._first_jobs:
            await job.done.wait()

    async def apply_file(self, mode: Literal["edit", "recheck"]) -> ReloadResult:
        """Raises `ConfigError`, and then nothing has changed."""
        self.config = config = guard_keys(self.config, self._read())
        jobs = {name: self._remove(name) for name in list(self.models) if name not in config.models}
        order = placing_order(config.models, self.services.devices)
        applied = {name: self._apply(name, config.models[name], mode) for name in order}
        jobs |= {name: applied[name] for name in config.models}
        self.models = {name: self.models[name] for name in config.models}
        fixed = [key for key in _FIXED_KEYS if getattr(config, key) != getattr(self.first, key)]
        if fixed:
            log.warning("restart needed to apply", keys=fixed)
        return ReloadResult([await self._outcome(*pair) for pair in jobs.values()], fixed)

    async def reload(self, name: str) -> Change:
        return await self._outcome(*self._apply(*self._entry(name), "force"))

    async def load(self, name: str) -> Change:
        lifecycle, job = self._apply(*self._entry(name), "recheck")
        change = await self._outcome(lifecycle, job)
        if change.error or self.models.get(change.name) is not lifecycle or self.closing:
            return change
        return await self._outcome(lifecycle, lifecycle.load())

    async def unload(self, name: str) -> Change:
        lifecycle = self.find(name)
        return await self._outcome(lifecycle, lifecycle.unload())

    async def close(self) -> None:
        """Refuses new requests, and drains every model."""
        if not self.closing:
            self.closing = True
            for lifecycle in self.models.values():
                lifecycle.remove(_SHUTTING_DOWN)
        for lifecycle in [*self.models.values(), *self._leaving.values()]:
            await lifecycle.closed.wait()

    def _read(self) -> Config:
        if self.closing:
            raise unavailable(_SHUTTING_DOWN)
        try:
            config, _ = load_config(self._path, {} if self.first.cluster else self.services.devices)
        except ConfigError as error:
            self.config_error = str(error)
            raise
        self.config_error = None
        return config

    def _entry(self, name: str) -> tuple[str, ModelConfig]:
        entries: Mapping[str, ModelConfig] = self._read().models
        if name not in entries:
            name = self.find(name).model.name
        if name not in entries:
            raise ConfigError(f"{self._path} no longer has {name!r}. Reload the whole file.")
        return name, entries[name]

    def _apply(
        self, name: str, entry: ModelConfig, mode: Literal["edit", "recheck", "force"]
    ) -> tuple[Lifecycle, Job]:
        if lifecycle := self.models.get(name):
            return lifecycle, lifecycle.apply(entry, mode)
        job = self._add(name, entry)
        return self.models[name], job

    def _add(self, name: str, entry: ModelConfig) -> Job:
        self.models[name] = lifecycle = Lifecycle(name, entry, self.services)
        self._tasks.start_soon(self._run, lifecycle)
        return lifecycle.add(self._leaving.get(name))

    def _remove(self, name: str) -> tuple[Lifecycle, Job]:
        self._leaving[name] = lifecycle = self.models.pop(name)
        return lifecycle, lifecycle.remove(f"The model {name!r} was removed from the config file.")

    async def _run(self, lifecycle: Lifecycle) -> None:
        await lifecycle.run()
        if self._leaving.get(lifecycle.model.name) is lifecycle:
            del self._leaving[lifecycle.model.name]

    async def _outcome(self, lifecycle: Lifecycle, job: Job) -> Change:
        await job.done.wait()
        model = lifecycle.model
        action: Literal["refused"] | None = "refused" if job.error else None
        change = Change(model.name, action or job.action, job.changed, model.generation, job.error)
        if job.error:
            log.error("change refused", model=model.name, cause=job.error)
        elif job.action != "unchanged":
            log.info("change applied", model=model.name, action=job.action, keys=job.changed)
        if change.action in ("reloaded", "updated", "removed", "refused"):
            text = job.error or ", ".join(job.changed)
            self.services.timeline.add(model.name, change.action, text)
        return change
