"""Decode steps as recorded graphs, one for each bucket of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bulkhead_kernels.operands import Paging
from bulkhead_kernels.reference import Kernels

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class DecodeGraphs:
    """A graph replays fixed addresses, so each batch is copied into buffers that never move.

    Rows past the batch are padding: they write nothing to the cache, and their logits are unread.
    """

    def __init__(
        self,
        kernels: Kernels,
        decode: Callable[[Tensor, Paging], Tensor],
        *,
        max_sequences: int,
        table_width: int,
        vocab_size: int,
    ) -> None:
        self.largest = min(max_sequences, _BUCKETS[-1])
        self._sizes = [*(size for size in _BUCKETS if size < self.largest), self.largest]
        new = partial(torch.zeros, dtype=torch.int32, device=kernels.device)
        self._rows = new(4, self.largest)  # ids, positions, slots and context lengths
        self._padding = torch.tensor([[0], [0], [-1], [1]], dtype=torch.int32)
        self._rows[:] = self._padding
        self._tables = new(self.largest, table_width)
        self._logits = new(self.largest, vocab_size, dtype=torch.float32)
        self._starts = torch.arange(self.largest + 1, dtype=torch.int32, device=kernels.device)

        def step(size: int) -> None:
            ids, positions, slots, lengths = self._rows[:, :size]
            paging = Paging(
                positions, slots, self._starts[: size + 1], lengths, self._tables[:size], 1
            )
            self._logits[:size] = decode(ids, paging)

        # Largest first, so that the smaller ones fit in the memory that it leaves.
        self._replays = kernels.record([partial(step, size) for size in self._sizes[::-1]])[::-1]

    def run(self, ids: list[int], paging: Paging) -> Tensor:
        """`paging` is on the host. The logits last until the next call."""
        count, width = paging.block_tables.shape
        bucket = bisect_left(self._sizes, count)
        rows = self._padding.repeat(1, self.largest)
        tokens = torch.tensor(ids, dtype=torch.int32)
        rows[:, :count] = torch.stack([tokens, paging.positions, paging.slots, paging.context_lens])
        self._rows.copy_(rows, non_blocking=True)
        self._tables[:count, :width] = paging.block_tables.to(
            self._tables.device, non_blocking=True
        )
        self._replays[bucket]()
        return self._logits[:count]
