"""Qwen3-VL, which also adds features from inside its tower to its first layers (DeepStack)."""

from typing import Any

import torch
from torch import Tensor

from engine_proc.families.base import Family, Inputs, family, image_rows
from engine_proc.layers.step import Step


@family("qwen3_vl", "qwen3_vl_moe")
class Qwen3VL(Family):
    image_inputs = frozenset({"visual_pos_masks", "deepstack_visual_embeds"})

    def features(self, decoder: Any, inputs: Inputs, rows: Tensor) -> Tensor:
        embeddings = super().features(decoder, inputs, rows)
        return torch.cat([embeddings, *inputs["deepstack_visual_embeds"]], dim=1)

    def with_images(self, inputs: Inputs, step: Step) -> Inputs:
        embeddings = super().with_images(inputs, step)["inputs_embeds"]
        rows, features = image_rows(step)
        mask = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill_(1, rows, True)
        _, *deeper = features.split(embeddings.shape[2], dim=1)
        return inputs | {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
