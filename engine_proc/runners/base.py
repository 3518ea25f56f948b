"""The interface of a model runner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from bulkhead_kernels.operands import NotCapturable
from bulkhead_kernels.reference import Allocate, Capture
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

    def capture(
        self, capture: Capture, *, max_tokens: int, max_rows: int, context: int
    ) -> Iterator[None]:
        """Captures small steps as graphs, which last until the next `allocate`.

        It yields after each, and steps may run meanwhile. Raises `NotCapturable`.
        """
        raise NotCapturable("it runs one sequence at a time")

    def allocate(self, sizes: PoolSizes, memory: Allocate | None = None) -> None:
        """Replaces the caches and the recurrent states."""
        self.states.allocate(sizes, memory)

    def _indices(self, values: list[int]) -> Tensor:
        return upload(values, np.int64, self.kernels.device)
