"""What all the models of one router share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_share.cores import CoreShares
from gpu_share.devices import Device
from router.crashes import CrashLog
from router.engines.forkservers import ForkServers
from router.models.arbiter import Arbiter


@dataclass(frozen=True)
class Services:
    base: Path  # the config file's folder
    devices: Mapping[str, Device]
    arbiter: Arbiter
    cores: CoreShares
    fork_servers: ForkServers
    crash_log: CrashLog
