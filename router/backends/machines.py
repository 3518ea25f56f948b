"""Finds where engines can run: on this machine, or on a cluster's nodes."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, closing
from importlib.util import find_spec

import anyio
import structlog

from gpu_share.devices import Device, mps_is_running, usable_cores, why_no_gpu
from gpu_share.ledger import Ledger
from router.backends.handle import Machine
from router.backends.local_machine import LocalMachine
from router.backends.process.dry_runs import DryRun
from router.background import Background
from router.config.document import ConfigError
from router.config.schema import Config

log = structlog.get_logger()

_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this stops Ray from finding its address by a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it would report SIGTERM as a crash
}


@asynccontextmanager
async def open_machines(
    config: Config, own_devices: Mapping[str, Device], ledger: Ledger
) -> AsyncIterator[tuple[Mapping[str | None, Machine], Mapping[str, Device], DryRun]]:
    """Yields the machines by node, their devices by key, and dry runs. Raises `ConfigError`."""
    if config.cluster:
        if not find_spec("ray"):
            raise ConfigError("cluster needs Ray: install Bulkhead with its extra, '.[ray]'")
        os.environ.update(_RAY_SETTINGS)  # which Ray reads at import
        from router.backends.ray.membership import Cluster

        cluster = Cluster(config.cluster, config, ledger)
        async with cluster.joined(), local_machine(config) as head:
            yield cluster.machines, cluster.devices, head.dry_run
        return
    entries = config.models.values()
    if mps_is_running() and any(entry.device != "cpu" for entry in entries):
        log.warning("MPS is on: one engine's memory fault can reach the others on its GPU")
    if any(entry.device == "cpu" for entry in entries) and (reason := why_no_gpu()):
        log.warning("models run on the CPU", cause=reason)
    async with local_machine(config) as machine:
        if not entries or not all(entry.command for entry in entries):
            machine.keep_warm({})
        yield {None: machine}, own_devices, machine.dry_run


@asynccontextmanager
async def local_machine(config: Config) -> AsyncIterator[LocalMachine]:
    """Its fork server starts when it is first needed."""
    with ExitStack() as afterwards:
        async with anyio.create_task_group() as tasks:
            settings = (config.state_dir, usable_cores(), config.weight_cache)
            yield afterwards.enter_context(closing(LocalMachine(Background(tasks), *settings)))
            tasks.cancel_scope.cancel()
