"""One choice of one request, and the part of it that a step computes."""

from array import array
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from bulkhead_kernels.operands import Span
from engine_proc.protocol import Logprob, Sampling
from engine_proc.text.writer import Writer


@dataclass(eq=False, slots=True)
class Tile:
    """The part of an image that is encoded in one step."""

    positions: list[int]  # where its placeholder tokens are in the prompt
    digest: bytes  # of its image
    encode: Callable[[], Any]
    features: Any = None  # a row for each position, freed once those are prefilled


@dataclass(eq=False, slots=True)
class Sequence:
    ticket: int
    choice: int
    # The prompt and then the answer. While the device is still sampling the last token, its entry
    # is ~row, where row is its place in the sampler's output.
    tokens: MutableSequence[int]
    prompt_length: int
    sampling: Sampling  # with the checkpoint's defaults filled in
    seed: int
    writer: Writer | None  # None in a warm-up, which samples nothing
    tiles: list[Tile] = field(default_factory=list)
    image_inputs: Callable[[], dict[str, Any]] | None = None  # for cross-attention models
    reservation: object = None  # held for the memory of its request's images
    prompt_logprobs: list[Logprob] | None = None  # those not yet sent; None if none are due
    scored: int | None = None  # how many prompt tokens have been scored; None if none are due

    ended: bool = False  # a step in flight may still refer to an ended sequence
    computed: int = 0  # tokens whose keys and values are in the cache
    cached: int = 0  # tokens that were found there at admission
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # one for each full block

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def next_tile(self) -> Tile | None:
        """The first tile that is still needed and is not encoded."""
        needed = (tile for tile in self.tiles if tile.positions[-1] >= self.computed)
        return next((tile for tile in needed if tile.features is None), None)

    @property
    def computable(self) -> int:
        """How many tokens can be computed before another tile must be encoded."""
        if self.tiles and (tile := self.next_tile):
            return max(0, tile.positions[0] - self.computed)
        return self.uncomputed

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still needed."""
        return (len(self.tokens) if self.scored is None else self.scored) - 1


class Chunk(Span):
    """Positions `start` to `stop` of a sequence, with logits from `first_logit` on."""

    __slots__ = ("first_logit", "is_last", "logit_rows", "sequence")

    def __init__(self, sequence: Sequence, start: int, stop: int, first_logit: int) -> None:
        self.start, self.stop, self.blocks = start, stop, sequence.blocks
        self.sequence, self.first_logit = sequence, first_logit
        self.logit_rows = stop - first_logit if stop > first_logit else 0
        self.is_last = stop == len(sequence.tokens)


@dataclass(frozen=True, slots=True)
class Batch:
    """A flat batch: the chunks' tokens, one after another."""

    chunks: list[Chunk]

    def token_ids(self) -> list[int]:
        return [token for c in self.chunks for token in c.sequence.tokens[c.start : c.stop]]

    def logit_rows(self) -> list[int]:
        rows: list[int] = []
        end = 0
        for chunk in self.chunks:
            end += chunk.stop - chunk.start
            if chunk.logit_rows == 1:
                rows.append(end - 1)
            else:
                rows += range(end - chunk.logit_rows, end)
        return rows
