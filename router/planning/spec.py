"""One load of a model's entry, frozen so that every restart runs the very same model."""

from dataclasses import dataclass, field

from engine_proc.protocol import EngineSpec, Ready
from gpu_share.ledger import Share
from gpu_share.placement import Place
from router.backends.handle import CommandSpec


@dataclass(eq=False)
class ReplicaSpec:
    """Each replica has its own, for its own device. They have the same number."""

    engine: EngineSpec | CommandSpec
    share: Share
    env: dict[str, str] = field(default_factory=dict, repr=False)
    number: int = 0  # given when it starts to serve
    ready: Ready | None = None  # what its first engine reported
    index: int = 0
    further_shares: Place = ()  # for a command that spans devices
    fatal_parts: dict[str, str] = field(default_factory=dict)  # how each has ended an engine

    @property
    def place(self) -> Place:
        return (self.share, *self.further_shares)

    @property
    def is_command(self) -> bool:
        return isinstance(self.engine, CommandSpec)

    def files_changed(self) -> bool:
        return isinstance(self.engine, EngineSpec) and bool(self.engine.snapshot.changed_files())

    def answers_like(self, other: "ReplicaSpec") -> bool:
        siblings = self.number == other.number != 0
        return self is other or siblings or (self.engine, self.env) == (other.engine, other.env)
