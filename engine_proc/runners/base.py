"""The interface of a model runner."""

from abc import ABC, abstractmethod

import numpy as np
from torch import Tensor

from bulkhead_kernels.operands import NotCapturable
from bulkhead_kernels.reference import Capture
from bulkhead_kernels.transfers import upload
from engine_proc.cache.layout import PoolSizes
from engine_proc.cache.sequence import Batch
from engine_proc.layers.state import LayerStates


class Runner(ABC):
    name: str

    def __init__(self, states: LayerStates, vocab_size: int, context: int) -> None:
        self.states = states
        self.kernels = states.kernels
        self.vocab_size = vocab_size
        self.context = context
        self.notes: list[str] = []  # for the log and the status

    @abstractmethod
    def forward(self, batch: Batch, drawn: Tensor | None = None) -> Tensor:
        """Float32 logits for `batch.logit_rows()`. Updates the layers' states.

        A batching runner also takes tokens that are still on the device: `~row` is `drawn[row]`.
        """

    def capture(self, capture: Capture, *, max_tokens: int, max_rows: int, context: int) -> None:
        """Captures small steps as graphs, until the next `allocate`. Raises `NotCapturable`."""
        raise NotCapturable("it runs one sequence at a time")

    def allocate(self, sizes: PoolSizes) -> None:
        """Replaces the caches and the recurrent states."""
        self.states.allocate(sizes)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(values, np.int64, self.kernels.device)
