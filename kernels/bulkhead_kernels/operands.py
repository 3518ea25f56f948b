"""What the kernels take besides plain tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor


class NotTraceable(Exception):
    """Names the work that a trace cannot repeat."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A linear layer's weights, in the layout of the kernels that packed them."""

    data: Tensor
    bias: Tensor | None
    scales: Tensor | None  # one per output, for int8 data
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and options of one attention layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0  # a token sees this many tokens, itself included; 0 for all
    softcap: float = 0.0


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Layer:
    """One Llama-shaped decoder layer."""

    attention: Attention
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True)
class Cache:
    """One layer's paged keys and values. The first dimension of each is the block."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class Span:
    """The positions `start` to `stop` of a sequence whose cache lives in `blocks`."""

    start: int
    stop: int
    blocks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Paging:
    """Where each token of a flat batch stands in its sequence and in the cache. All int32."""

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset, or -1 for padding
    query_starts: Tensor  # [sequences + 1]: each sequence's first row in the batch
    context_lens: Tensor  # [sequences]: cached tokens, this batch's included
    block_tables: Tensor  # [sequences, blocks]
    longest_query: int

    @classmethod
    def of(cls, spans: Sequence[Span], block_size: int, device: torch.device) -> Self:
        lengths = [span.stop - span.start for span in spans]
        tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
        positions: list[int] = []
        slots: list[int] = []
        for table, span in zip(tables, spans, strict=True):
            table[: len(span.blocks)] = span.blocks
            for position in range(span.start, span.stop):
                block, offset = divmod(position, block_size)
                positions.append(position)
                slots.append(span.blocks[block] * block_size + offset)

        def tensor(values: object) -> Tensor:
            return torch.from_numpy(np.asarray(values, np.int32)).to(device, non_blocking=True)

        return cls(
            positions=tensor(positions),
            slots=tensor(slots),
            query_starts=tensor([0, *accumulate(lengths)]),
            context_lens=tensor([span.stop for span in spans]),
            block_tables=tensor(tables),
            longest_query=max(lengths),
        )
