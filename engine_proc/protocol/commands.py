"""The messages from the router to an engine."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, Literal

from pydantic import Discriminator

from engine_proc.protocol.requests import Bookmark, Request
from engine_proc.protocol.specs import EngineSpec, Headers, ModelSpec, Snapshot


@dataclass(frozen=True, slots=True)
class Tune:
    """The settings that can change while an engine runs."""

    threads: int
    max_sequences: int
    watchdog_timeout: float


@dataclass(frozen=True, slots=True)
class Inspect:
    """Asks for a dry run, in place of `Load`. The child answers and exits."""

    spec: ModelSpec
    headers: Headers | None = None  # from the hub, if the weights have not been downloaded
    adapters: dict[str, Snapshot] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WeightCache:
    folder: str
    size: int


Source = Literal["regions", "files", "private"]
"""Where the weights and the KV cache come from.

`regions` takes what is kept in memory or on disk. `files` trusts none of that, and replaces it.
`private` also makes no region, for a model that writes to its own weights.
"""


@dataclass(frozen=True, slots=True)
class Load:
    spec: EngineSpec
    tune: Tune
    kv_tokens: int | None  # the cache size that the first engine with this spec measured
    fatal_parts: dict[str, str] = field(default_factory=dict)  # see `loading.self_check`
    slots: int | None = None  # measured with `kv_tokens`
    failed_parts: dict[str, str] | None = None  # as the first engine's `Ready` gave them
    source: Source = "regions"
    is_spare: bool = False  # it loads as far as it can beside a live engine, and waits
    weight_cache: WeightCache | None = None  # set by the machine that it runs on
    adapter_bytes: int | None = None  # measured with `kv_tokens`


@dataclass(frozen=True, slots=True)
class TakeOver:
    """Tells a spare that the engine before it is gone. It answers as it would to `Load`."""

    tune: Tune


class Priority(IntEnum):
    """The priority of a request's API key. The lowest value goes first."""

    HIGH, NORMAL, LOW = range(3)


@dataclass(frozen=True, slots=True)
class Submit:
    """Starts a request or resumes it. A ticket is never used twice."""

    ticket: int
    request: Annotated[Request, Discriminator("kind")]
    seed: int
    prompt_ids: list[int] | None
    generated: list[tuple[int, list[int]]]  # each unfinished choice and its tokens so far
    scored: bool  # whether the prompt's logprobs have been delivered
    request_id: str = ""  # for the log
    recompute: bool = False  # use no cached block, because the request is a suspect in a crash
    delivered: list[str] = field(default_factory=list)  # the events of a relayed stream so far
    weights: str | None = None  # the `Relayed.weights` of the stream so far
    priority: Priority = Priority.NORMAL
    adapter: Snapshot | None = None  # the engine loads it when it is first named
    bookmark: Bookmark | None = None  # of a transcription that has begun


@dataclass(frozen=True, slots=True)
class Abort:
    """The engine answers with `Released`, unless the request has already ended."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Ping:
    pass


Command = Inspect | Load | TakeOver | Tune | Submit | Abort | Ping
