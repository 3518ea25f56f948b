"""Runs a pooling model on texts of different lengths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from bulkhead_kernels.transfers import upload

_IMPLEMENTATION = "bulkhead_packed"
_PACKABLE = ("bert", "roberta", "xlm-roberta")

Encode = Callable[[list[list[int]], list[list[int]] | None], tuple[Tensor, Tensor]]
"""Takes texts' token ids and token types.

Returns hidden states [texts, tokens, width] or a reranker's logits, and the tokens' mask.
"""


def pad(
    ids: list[list[int]], types: list[list[int]] | None, shape: tuple[int, int], pad_token: int
) -> np.ndarray:
    """Returns the ids, the types and the mask, each of `shape`.

    A row that is all padding keeps one token in its mask, so that its softmax stays finite.
    """
    padded = np.zeros((3, *shape), np.int64)
    padded[0], padded[2, :, 0] = pad_token, 1
    for index, row in enumerate(ids):
        padded[0, index, : len(row)], padded[2, index, : len(row)] = row, 1
        if types:
            padded[1, index, : len(row)] = types[index]
    return padded


class Encoder:
    """Runs any model, by padding the texts to the longest."""

    pays_for_padding = True

    def __init__(self, model: Any, pad_token: int) -> None:
        self.pad_token = pad_token
        self._model = model

    def __call__(
        self, ids: list[list[int]], types: list[list[int]] | None
    ) -> tuple[Tensor, Tensor]:
        padded = pad(ids, types, (len(ids), max(map(len, ids))), self.pad_token)
        tokens, token_types, mask = upload(padded, np.int64, self._model.device)
        return self.encode_padded(tokens, token_types if types else None, mask), mask

    def encode_padded(self, ids: Tensor, types: Tensor | None, mask: Tensor) -> Tensor:
        """Its work depends only on the arguments' shapes, so that a graph can capture it."""
        extra = {} if types is None else {"token_type_ids": types}
        output: Tensor = self._model(input_ids=ids, attention_mask=mask, **extra)[0]
        return output


@dataclass(frozen=True)
class _Packing:
    rows: Tensor  # [texts, tokens]: each token's row in the flat batch, and any row for padding
    real: Tensor  # [texts, tokens]
    places: Tensor  # [rows]: each row's place among texts * tokens


class PackedEncoder(Encoder):
    """Runs BERT-like models on texts packed end to end. Only attention sees any padding."""

    pays_for_padding = False

    def __init__(self, model: Any, pad_token: int) -> None:
        super().__init__(model, pad_token)
        self._first_position = getattr(model.embeddings, "padding_idx", -1) + 1  # as in RoBERTa
        model.config._attn_implementation = _IMPLEMENTATION

    @staticmethod
    def takes(model: Any) -> bool:
        own = type(model).__module__.startswith("transformers.") and model.base_model is model
        return own and model.config.model_type in _PACKABLE and not model.config.is_decoder

    def __call__(
        self, ids: list[list[int]], types: list[list[int]] | None
    ) -> tuple[Tensor, Tensor]:
        padded = pad(ids, types, (len(ids), max(map(len, ids))), self.pad_token)
        places = upload(np.flatnonzero(padded[2]), np.int64, self._model.device)
        tokens, token_types, mask = upload(padded, np.int64, self._model.device)
        rows = mask.flatten().cumsum(0).view(mask.shape) - 1
        return self._encode(tokens, token_types, _Packing(rows, mask > 0, places)), mask

    def encode_padded(self, ids: Tensor, types: Tensor | None, mask: Tensor) -> Tensor:
        places = torch.arange(ids.numel(), device=ids.device)
        packing = _Packing(places.view(ids.shape), mask > 0, places)
        return self._encode(ids, ids * 0 if types is None else types, packing)

    def _encode(self, ids: Tensor, types: Tensor, packing: _Packing) -> Tensor:
        places = packing.places[None]
        hidden: Tensor = self._model(
            input_ids=ids.flatten()[places],
            token_type_ids=types.flatten()[places],
            position_ids=places % ids.shape[1] + self._first_position,
            bulkhead_packing=packing,
        ).last_hidden_state[0]
        return hidden[packing.rows]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head_dim], and returns [1, rows, heads, head_dim]."""
    packing: _Packing = options["bulkhead_packing"]
    query, key, value = (
        heads[0]
        .transpose(0, 1)
        .index_select(0, packing.rows.flatten())
        .unflatten(0, packing.rows.shape)
        .transpose(1, 2)
        for heads in (query, key, value)
    )
    visible = packing.real[:, None, None]
    out = F.scaled_dot_product_attention(query, key, value, visible, scale=options.get("scaling"))
    return out.transpose(1, 2).flatten(0, 1).index_select(0, packing.places)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
