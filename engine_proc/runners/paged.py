"""Runs a transformers model's own `forward`, with its attention replaced by our paged one."""

import inspect
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from bulkhead_kernels.operands import Attention, NotTraceable, Paging, Span
from bulkhead_kernels.reference import Capture, Kernels
from engine_proc.cache.sequence import Batch
from engine_proc.runners.base import layer_window
from engine_proc.runners.batching import BatchingRunner
from engine_proc.runners.graphs import require_library_code
from engine_proc.runners.traced import TracedLayers

_IMPLEMENTATION = "bulkhead"
_UNSUPPORTED_TERMS = ("s_aux", "position_bias", "alibi")


class NotPageable(Exception):
    """Says what keeps a model off the paged cache. The model is left as it was."""


@dataclass
class _Step:
    """Travels through the model's `forward` as a keyword, down to each attention layer."""

    runner: "PagedRunner"
    paging: Paging
    layer: int = 0


class PagedRunner(BatchingRunner):
    name = "transformers"

    def __init__(self, model: Any, kernels: Kernels) -> None:
        """Raises `NotPageable`."""
        self._model = model
        self.config = model.config.get_text_config(decoder=True)
        super().__init__(kernels, self.config.vocab_size)
        kinds = set(getattr(self.config, "layer_types", None) or ())
        if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
            raise NotPageable("it has layers other than plain attention")
        if not model.get_decoder()._supports_attention_backend:
            raise NotPageable("its attention cannot be replaced")
        parameters = inspect.signature(model.forward).parameters
        self._selects_logits = "logits_to_keep" in parameters or "input_ids" not in parameters
        self._layers = TracedLayers(model, self.config.num_hidden_layers, kernels)
        before, self.config._attn_implementation = self.config._attn_implementation, _IMPLEMENTATION
        try:
            self._probe()
        except NotPageable:
            self.config._attn_implementation = before
            raise

    def _probe(self) -> None:
        """Runs one token, from which `_attend` learns each layer's shape."""
        self._dummy_run(1)
        if len(self.attentions) != self.config.num_hidden_layers:
            raise NotPageable("not all of its layers use the replaced attention")

    def allocate(self, blocks: int) -> None:
        self._layers.forget()
        super().allocate(blocks)
        try:
            self._layers.trace(self._dummy_run)
        except NotTraceable as reason:
            self.notes.append(
                f"its layers run through Python, which is slower, because of {reason}"
            )

    def _dummy_run(self, tokens: int) -> Tensor:
        """Returns the logits of dummy prompts, which fit in any context and block."""
        spans = [Span(0, min(3, tokens - first), [0]) for first in range(0, tokens, 3)]
        paging = Paging.of(spans, self.kernels.block_size, self.kernels.device)
        ids = self._indices([index % self.vocab_size for index in range(tokens)])
        return self.logits(ids, self._indices([tokens - 1]), paging).float()

    def capture(self, capture: Capture, *, max_tokens: int, max_rows: int, context: int) -> None:
        require_library_code(self._model)
        super().capture(capture, max_tokens=max_tokens, max_rows=max_rows, context=context)

    def _inputs(self, batch: Batch, drawn: Tensor | None) -> Tensor:
        """A batch with images is embedded here, with their features in the placeholders' rows."""
        ids = super()._inputs(batch, drawn)
        embeddings, first_row = None, 0
        for chunk in batch.chunks:
            for tile in chunk.sequence.tiles:
                low, high = (bisect_left(tile.positions, end) for end in (chunk.start, chunk.stop))
                if rows := [first_row + p - chunk.start for p in tile.positions[low:high]]:
                    if embeddings is None:
                        embeddings = self._model.get_input_embeddings()(ids)
                    embeddings[self._indices(rows)] = tile.features[low:high].to(embeddings.dtype)
            first_row += chunk.stop - chunk.start
        return ids if embeddings is None else embeddings

    def logits(self, inputs: Tensor, rows: Tensor | None, paging: Paging) -> Tensor:
        options: dict[str, Any] = {
            "inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs[None]
        }
        if self._selects_logits and rows is not None:
            options["logits_to_keep"] = rows if len(rows) else 1
        logits: Tensor = self._model(
            **options,
            position_ids=paging.positions[None].long(),
            use_cache=False,
            bulkhead_step=_Step(self, paging),
        ).logits[0]
        if rows is not None and (not self._selects_logits or len(logits) != len(rows)):
            logits = logits[rows]
        return logits.contiguous()


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: object = None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim], and returns [1, tokens, heads, head_dim]."""
    step: _Step | None = options.get("bulkhead_step")
    if step is None:
        raise NotPageable("it does not pass keywords on to its attention")
    runner, kernels = step.runner, step.runner.kernels
    if step.layer == len(runner.attentions):
        if mask is not None or options.get("attention_mask") is not None:
            raise NotPageable("it makes its own attention mask")
        runner.attentions.append(_describe(module, query, key, value, options, step))
        runner.caches.append(kernels.new_cache(1, runner.attentions[-1]))
    shape, cache = runner.attentions[step.layer], runner.caches[step.layer]
    step.layer += 1
    qkv = torch.cat([heads[0].transpose(0, 1) for heads in (query, key, value)], dim=1).flatten(1)
    qkv = qkv.to(kernels.activation_dtype).contiguous()
    kernels.rotary_write(qkv, None, None, shape, cache, step.paging)
    out = kernels.attention(qkv, shape, cache, step.paging).contiguous()
    return out.view(1, len(qkv), shape.heads, shape.head_dim), None


def _describe(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], step: _Step
) -> Attention:
    dim = query.shape[-1]
    extra = any(options.get(term) is not None for term in _UNSUPPORTED_TERMS)
    if extra or value.shape[-1] != dim or dim % 2 or not getattr(module, "is_causal", True):
        raise NotPageable("its attention is not the plain causal kind")
    window = options.get("sliding_window", layer_window(step.runner.config, step.layer))
    scale = options.get("scaling") or dim**-0.5
    softcap = options.get("softcap") or 0.0
    return Attention(query.shape[1], key.shape[1], dim, float(scale), window or 0, float(softcap))


AttentionInterface.register(_IMPLEMENTATION, _attend)
