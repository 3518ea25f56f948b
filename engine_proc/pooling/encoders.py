"""Runs a pooling model on texts of different lengths."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

_IMPLEMENTATION = "bulkhead_packed"
_PACKABLE = ("bert", "roberta", "xlm-roberta")


class PaddedEncoder:
    """Any model: the texts are padded to the longest."""

    pays_for_padding = True

    def __init__(self, model: Any, pad_token: int) -> None:
        self._model = model
        self._pad_token = pad_token

    def __call__(
        self, ids: list[list[int]], types: list[list[int]] | None
    ) -> tuple[Tensor, Tensor]:
        """Hidden states [texts, tokens, width] or a reranker's logits, and the tokens' mask."""
        width = max(map(len, ids))

        def padded(rows: Iterable[list[int]], filler: int) -> Tensor:
            rows = [row + [filler] * (width - len(row)) for row in rows]
            return torch.tensor(rows, device=self._model.device)

        mask = padded(([1] * len(row) for row in ids), 0)
        extra = {"token_type_ids": padded(types, 0)} if types else {}
        output = self._model(input_ids=padded(ids, self._pad_token), attention_mask=mask, **extra)
        return output[0], mask


@dataclass(frozen=True)
class _Packing:
    rows: Tensor  # [texts, tokens]: each token's row in the flat batch, and any row for padding
    real: Tensor  # [texts, tokens]
    places: Tensor  # [rows]: each row's place among texts * tokens


class PackedEncoder:
    """BERT and its kin: the texts lie end to end, and only attention sees any padding."""

    pays_for_padding = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self._first_position = getattr(model.embeddings, "padding_idx", -1) + 1  # as in RoBERTa
        model.config._attn_implementation = _IMPLEMENTATION

    @staticmethod
    def takes(model: Any) -> bool:
        own = type(model).__module__.startswith("transformers.") and model.base_model is model
        return own and model.config.model_type in _PACKABLE and not model.config.is_decoder

    def __call__(
        self, ids: list[list[int]], types: list[list[int]] | None
    ) -> tuple[Tensor, Tensor]:
        device = self._model.device
        lengths = torch.tensor([len(row) for row in ids], device=device)
        positions = torch.arange(max(map(len, ids)), device=device).expand(len(ids), -1)
        real = positions < lengths[:, None]
        rows = (positions + (lengths.cumsum(0) - lengths)[:, None]) * real
        tokens = torch.tensor([list(chain(*ids))], device=device)
        hidden = self._model(
            input_ids=tokens,
            token_type_ids=tokens.new_tensor([list(chain(*types))]) if types else tokens * 0,
            position_ids=positions[real][None] + self._first_position,
            bulkhead_packing=_Packing(rows, real, real.flatten().nonzero()[:, 0]),
        ).last_hidden_state[0]
        return hidden[rows], real.long()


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
