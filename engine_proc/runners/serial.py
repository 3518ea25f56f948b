"""Any other decoder: one sequence at a time, with the model's own attention and cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from bulkhead_kernels.reference import Kernels
from engine_proc.batching.sequence import Batch
from engine_proc.runners.base import Runner


class SerialRunner(Runner):
    name = "one-at-a-time"
    paged = False

    def __init__(self, model: Any, kernels: Kernels) -> None:
        super().__init__(kernels, model.config.get_text_config(decoder=True).vocab_size)
        self._model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache: dict[str, Cache] = {}  # under the name by which the model takes it back
        self._continues_in_chunks = self._chunks_agree()

    def forward(self, batch: Batch) -> Tensor:
        (chunk,) = batch.chunks
        tokens, start, rows = chunk.sequence.tokens, chunk.start, chunk.logit_rows
        if start == 0 or not self._cache:  # a model that returns no cache reads everything again
            self._cache = {}
            return self._run(tokens[: chunk.stop], rows)
        if self._continues_in_chunks:
            return self._run(tokens[start : chunk.stop], rows)
        steps = range(start, chunk.stop)
        return torch.cat([self._run([tokens[i]], int(i >= chunk.first_logit)) for i in steps])

    def _run(self, tokens: list[int], rows: int) -> Tensor:
        output = self._model(
            input_ids=self._indices(tokens)[None],
            use_cache=True,
            **self._cache,
            **({"logits_to_keep": max(1, rows)} if self._selects_logits else {}),
        )
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits: Tensor = output.logits[0]
        return logits[len(logits) - rows :].float().contiguous()

    def _chunks_agree(self) -> bool:
        """Some state-space layers continue from their cache correctly only a token at a time."""
        tokens = [token % self.vocab_size for token in range(10, 22)]
        whole = self._run(tokens, 6)
        self._cache = {}
        self._run(tokens[:6], 0)
        try:
            return torch.allclose(self._run(tokens[6:], 6), whole, atol=1e-4 * whole.std().item())
        except RuntimeError:  # shapes that only fit one token
            return False
