"""The interface of a model runner."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from bulkhead_kernels.operands import Attention, Cache, NotCapturable
from bulkhead_kernels.reference import Capture, Kernels
from bulkhead_kernels.transfers import upload
from engine_proc.cache.sequence import Batch


class Runner(ABC):
    name: str
    paged = True
    """Whether it uses the paged cache. If not, it takes one sequence at a time."""

    def __init__(self, kernels: Kernels, vocab_size: int) -> None:
        self.kernels = kernels
        self.vocab_size = vocab_size
        self.weight_bytes = 0
        self.notes: list[str] = []  # for the log and the status
        self.attentions: list[Attention] = []  # one for each layer that has a paged cache
        self.caches: list[Cache] = []

    @abstractmethod
    def forward(self, batch: Batch, drawn: Tensor | None = None) -> Tensor:
        """Float32 logits for `batch.logit_rows()`. Stores the batch's keys and values.

        A paged runner also takes tokens that are still on the device: `~row` is `drawn[row]`.
        """

    def capture(self, capture: Capture, *, max_tokens: int, max_rows: int, context: int) -> None:
        """Captures small steps as graphs, until the next `allocate`. Raises `NotCapturable`."""
        raise NotCapturable("it runs one sequence at a time")

    def allocate(self, blocks: int) -> None:
        """Replaces the KV cache."""
        self.caches.clear()
        torch.cuda.empty_cache()  # does nothing in an engine that has not used CUDA
        self.caches.extend(self.kernels.new_caches(blocks, self.attentions))

    def bytes_per_token(self) -> int:
        blocks = {shape: self.kernels.new_cache(1, shape) for shape in set(self.attentions)}
        total = sum(blocks[s].keys.nbytes + blocks[s].values.nbytes for s in self.attentions)
        return total // self.kernels.block_size

    def _indices(self, values: list[int]) -> Tensor:
        return upload(values, np.int64, self.kernels.device)


def layer_window(config: object, index: int) -> int:
    """Returns a layer's sliding window, or 0 if it has none."""
    kinds = getattr(config, "layer_types", None)
    slides = kinds is None or kinds[index] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or 0) if slides else 0
