"""The interface between a replica and its engine, wherever that runs."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from structlog.typing import FilteringBoundLogger

from engine_proc.protocol import Command, EngineSpec, Event, Probed
from gpu_share.cores import CoreShares
from gpu_share.devices import Device
from router.background import Background
from router.config.schema import Readiness


@dataclass(frozen=True)
class CommandSpec:
    """Another server, to be run as an engine."""

    arguments: tuple[str, ...]  # with their placeholders
    model: str  # its name for the model
    folder: str  # in which it runs
    devices: tuple[Device, ...]
    budget: int  # on the first of those
    max_num_seqs: int
    readiness: Readiness | None = None
    probed: Probed | None = None  # what the replica's first server could do; later ones reuse it

    @property
    def device(self) -> Device:
        return self.devices[0]


@dataclass(frozen=True)
class Lost:
    """The engine can no longer be reached."""


@dataclass(frozen=True)
class Gone:
    """The engine has ended and its memory is free. Always a handle's last event."""

    exit_code: int | None = None  # negative for a signal, and None if it could not be learned
    was_frozen: bool = False  # by a stop signal, when it was killed
    stacks: str = ""
    output: str = ""
    lost_node: str | None = None  # if it went with its whole node


EngineEvent = Event | Lost | Gone


class EngineHandle(Protocol):
    """No method blocks. What comes of a call arrives as events."""

    @property
    def pid(self) -> int | None: ...

    def send(self, command: Command) -> None: ...

    def kill(self, *, dump_stacks: bool = False) -> None: ...

    def resident_bytes(self) -> int:
        """Host memory in use, measured from outside; 0 if that is not known.

        For a spare, it is only what the spare adds to the live engine's.
        """


@dataclass(frozen=True)
class Launch:
    """All that it takes to start an engine and hear from it."""

    spec: EngineSpec | CommandSpec
    env: Mapping[str, str]
    on_event: Callable[[EngineEvent], None]
    log: FilteringBoundLogger
    replica: int  # its engines find one another's regions under this number
    weights_key: Hashable | None  # equal for the replicas that share one copy of their weights


class Machine(Protocol):
    """Where engines run: the router's own machine, or a node of a cluster."""

    @property
    def cores(self) -> CoreShares: ...

    def keep_warm(self, env: Mapping[str, str]) -> None:
        """Keeps a fork server with these variables, until each such call has had its `release`."""

    def release(self, env: Mapping[str, str]) -> None: ...

    def free(self, replica: int) -> None:
        """Frees the regions of a replica whose processes are gone."""

    def start(self, launch: Launch, tasks: Background) -> EngineHandle:
        """The engine ends with `tasks` at the latest."""
