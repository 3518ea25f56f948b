"""The kernels' arguments other than plain tensors, and their exceptions."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import eq
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.transfers import upload


class NotTraceable(Exception):
    """Names the work that a trace cannot repeat."""


class NotCapturable(Exception):
    """Says why a step cannot be replayed as a graph. The device is left in working order."""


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
    window: int = 0  # the sliding window, the token itself included; 0 for none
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


@dataclass(slots=True)  # not frozen: a step makes hundreds, and frozen ones are slow to make
class Span:
    """The positions `start` to `stop` of a sequence whose cache lives in `blocks`."""

    start: int
    stop: int
    blocks: Sequence[int]


@dataclass(frozen=True, slots=True)
class Paging:
    """The attention metadata of a flat batch: positions, cache slots and block tables, in int32.

    A CUDA graph's batch is padded. Its extra tokens have the slot -1 and belong to no sequence,
    and its extra sequences have no tokens. What the kernels give for those tokens is undefined.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: block * block_size + offset
    query_starts: Tensor  # [sequences + 1]: each sequence's first row in the batch
    context_lens: Tensor  # [sequences]: cached tokens, this batch's included
    block_tables: Tensor  # [sequences, blocks]
    counts: Tensor  # [2]: how many one-token sequences lead the batch, and how many others follow
    most_counts: tuple[int, int]  # upper bounds on `counts`, from which the host sizes its grids

    @classmethod
    def of(cls, spans: Sequence[Span], block_size: int, device: torch.device) -> Self:
        positions: list[int] = []
        slots: list[int] = []
        starts = [0]
        width = max([len(span.blocks) for span in spans])
        tables = np.zeros((len(spans), width), np.int32)
        cells = tables.data.cast("B").cast("i")  # takes a row several times faster than NumPy
        for first, span in zip(range(0, tables.size, width), spans, strict=True):
            blocks, start, stop = span.blocks, span.start, span.stop
            cells[first : first + len(blocks)] = array("i", blocks)
            if stop - start == 1:
                positions.append(start)
                slots.append(blocks[start // block_size] * block_size + start % block_size)
            else:
                own = np.arange(start, stop)
                positions += range(start, stop)
                slots += (
                    np.take(blocks, own // block_size) * block_size + own % block_size
                ).tolist()
            starts.append(len(positions))
        decoding = sum(map(eq, starts, range(len(starts)))) - 1
        counts = (decoding, len(spans) - decoding)
        tensor = partial(upload, dtype=np.int32, device=device)
        return cls(
            positions=tensor(positions),
            slots=tensor(slots),
            query_starts=tensor(starts),
            context_lens=tensor([span.stop for span in spans]),
            block_tables=tensor(tables),
            counts=tensor(counts),
            most_counts=counts,
        )
