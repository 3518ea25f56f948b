"""One load of a model's entry, frozen so that every restart runs the very same model."""

from dataclasses import dataclass, field

from engine_proc.protocol import EngineSpec, Ready
from gpu_share.ledger import Share


@dataclass(eq=False)
class Generation:
    spec: EngineSpec
    share: Share
    env: dict[str, str] = field(default_factory=dict, repr=False)
    number: int = 0  # given when it starts to serve
    ready: Ready | None = None  # what its first engine reported

    def answers_like(self, other: "Generation") -> bool:
        return self is other or (self.spec, self.env) == (other.spec, other.env)
