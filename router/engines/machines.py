"""Finds where engines can run: on this machine, or on a cluster's nodes."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from importlib.util import find_spec

import anyio
import structlog

from gpu_share.devices import Device, mps_is_running, usable_cores
from gpu_share.ledger import Ledger
from router.config.document import ConfigError
from router.config.schema import Config
from router.engines.handle import Machine
from router.engines.local_machine import LocalMachine

log = structlog.get_logger()


@asynccontextmanager
async def open_machines(
    config: Config, own_devices: Mapping[str, Device], ledger: Ledger
) -> AsyncIterator[tuple[Mapping[str | None, Machine], Mapping[str, Device]]]:
    """The machines by node, and their devices by key. Raises `ConfigError`."""
    if config.cluster:
        if not find_spec("ray"):
            raise ConfigError("cluster needs Ray: install Bulkhead with its extra, '.[ray]'")
        # Ray reads these at import. The second, despite its name, is what stops Ray from finding
        # this machine's address by a route to the internet: it takes its node's address instead.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        from router.engines.cluster.membership import Cluster

        cluster = Cluster(config.cluster, config, ledger)
        async with cluster.joined():
            yield cluster.machines, cluster.devices
        return
    entries = config.models.values()
    if mps_is_running() and any(entry.device != "cpu" for entry in entries):
        log.warning("MPS is on: one engine's memory fault can reach the others on its GPU")
    async with anyio.create_task_group() as tasks:
        machine = LocalMachine(tasks, config.state_dir, usable_cores())
        if not entries or not all(entry.command for entry in entries):
            machine.keep_warm({})
        yield {None: machine}, own_devices
        tasks.cancel_scope.cancel()
