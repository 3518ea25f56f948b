"""The base of the runners that compute a flat batch on the paged KV cache."""

from abc import abstractmethod

import torch
from torch import Tensor

from bulkhead_kernels.operands import Paging
from bulkhead_kernels.reference import Capture, Kernels
from engine_proc.cache.sequence import Batch
from engine_proc.runners.base import Runner
from engine_proc.runners.graphs import StepGraphs


class BatchingRunner(Runner):
    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        super().__init__(kernels, vocab_size)
        self._graphs: StepGraphs | None = None

    @abstractmethod
    def logits(self, inputs: Tensor, rows: Tensor | None, paging: Paging) -> Tensor:
        """Returns the logits of `rows`, or of all rows if that is None, in any float type."""

    def allocate(self, blocks: int) -> None:
        self._graphs = None
        super().allocate(blocks)

    def capture(self, capture: Capture, *, max_tokens: int, max_rows: int, context: int) -> None:
        size = (min(max_rows, max_tokens), self.vocab_size)
        output = torch.empty(size, dtype=torch.float32, device=self.kernels.device)
        self._graphs = StepGraphs(
            self.kernels, capture, self.logits, output, max_tokens=max_tokens, context=context
        )

    def forward(self, batch: Batch, drawn: Tensor | None = None) -> Tensor:
        inputs, rows, graphs = self._inputs(batch, drawn), batch.logit_rows(), self._graphs
        if graphs and not inputs.is_floating_point() and len(inputs) <= graphs.largest:
            return graphs.run(inputs, rows, batch.chunks)
        paging = Paging.of(batch.chunks, self.kernels.block_size, self.kernels.device)
        wanted = None if len(rows) == len(inputs) else self._indices(rows)
        logits = self.logits(inputs, wanted, paging)
        return graphs.output[: len(rows)].copy_(logits) if graphs else logits.float()

    def _inputs(self, batch: Batch, drawn: Tensor | None) -> Tensor:
        """The batch's token ids. A runner may return embeddings, which graphs do not take."""
        ids = self._indices(batch.token_ids())
        if drawn is None:
            return ids
        # A row with no finite logits has drawn -1. The engine ends when it reads that.
        return torch.where(ids < 0, drawn[(~ids).clamp_(min=0)].clamp_(min=0), ids)
