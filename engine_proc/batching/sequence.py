"""One choice of one request, and the part of it that a step computes."""

from dataclasses import dataclass, field

from engine_proc.protocol import Logprob, Sampling
from engine_proc.text.stream import TextStream


@dataclass(eq=False, slots=True)
class Sequence:
    ticket: int
    choice: int
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    sampling: Sampling  # with the checkpoint's defaults filled in
    seed: int
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    text: TextStream | None = None
    prompt_logprobs: list[Logprob] | None = None  # so far, while the prompt is being scored

    computed: int = 0  # tokens whose keys and values are in the cache
    cached: int = 0  # tokens that were found there at admission
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # one for each full block

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens if self.prompt_logprobs is None else self.prompt_logprobs) - 1


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` to `stop` of a sequence, with logits from `first_logit` on."""

    sequence: Sequence
    start: int
    stop: int
    first_logit: int

    @property
    def logit_rows(self) -> int:
        return max(0, self.stop - self.first_logit)

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.sequence.tokens)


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
            rows += range(end - chunk.logit_rows, end)
        return rows
