"""Runs a model that cannot be paged: one sequence at a time, with its own attention and cache."""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from bulkhead_kernels.reference import Kernels
from engine_proc.cache.sequence import Batch
from engine_proc.runners.base import Runner


class SerialRunner(Runner):
    name = "one-at-a-time"
    paged = False

    def __init__(self, model: Any, kernels: Kernels) -> None:
        super().__init__(kernels, model.config.get_text_config(decoder=True).vocab_size)
        self._model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._cache: dict[str, Cache] = {}  # under the name by which the model takes it back
        self._images: dict[str, Tensor] = {}
        self._continues_in_chunks = self._chunks_agree()

    def forward(self, batch: Batch, drawn: Tensor | None = None) -> Tensor:
        (chunk,) = batch.chunks
        tokens, start, rows = chunk.sequence.tokens, chunk.start, chunk.logit_rows
        if start == 0 or not self._cache:  # a model that returns no cache reads everything again
            self._cache, image_inputs = {}, chunk.sequence.image_inputs
            self._images = image_inputs() if image_inputs else {}
            return self._run(tokens, 0, chunk.stop, rows)
        if self._continues_in_chunks:
            return self._run(tokens, start, chunk.stop, rows)
        steps = range(start, chunk.stop)
        return torch.cat([self._run(tokens, i, i + 1, int(i >= chunk.first_logit)) for i in steps])

    def _image_inputs(self, start: int, stop: int) -> dict[str, Tensor]:
        """The pixels go in once. Tokens past the prompt see the images that its last token saw."""
        if not self._images:
            return {}
        mask = self._images["cross_attention_mask"]
        # From position 0, because transformers 5.17 takes only that form.
        mask = mask[:, torch.arange(stop).clamp(max=mask.shape[1] - 1)]
        inputs = (self._images if start == 0 else {}) | {"cross_attention_mask": mask}
        return {name: tensor.to(self.kernels.device) for name, tensor in inputs.items()}

    def _run(self, tokens: Sequence[int], start: int, stop: int, rows: int) -> Tensor:
        output = self._model(
            input_ids=self._indices(list(tokens[start:stop]))[None],
            use_cache=True,
            **self._image_inputs(start, stop),
            **self._cache,
            **({"logits_to_keep": max(1, rows)} if self._selects_logits else {}),
        )
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits: Tensor = output.logits[0]
        return logits[len(logits) - rows :].float().contiguous()

    def _chunks_agree(self) -> bool:
        """Some state-space layers continue from their cache correctly only a token at a time.

        In 16 bits, any two plan of the same work differ. So we accept an error for chunks that
        is close to the error of going a token at a time, which is always correct.
        """
        tokens = [token % self.vocab_size for token in range(10, 22)]

        def logits(*stops: int) -> Tensor:
            self._cache = {}
            parts = [self._run(tokens, a, b, b - a) for a, b in pairwise((0, *stops))]
            return torch.cat(parts)[6:]

        whole = logits(12)
        try:
            error = (logits(6, 12) - whole).std()
        except RuntimeError:  # shapes that only fit one token
            return False
        if error <= max(1e-4, torch.finfo(self.kernels.activation_dtype).eps) * whole.std():
            return True
        return bool(self._cache and error <= 3 * (logits(*range(6, 13)) - whole).std())
