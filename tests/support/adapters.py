"""Random LoRA adapters in peft's format, written without peft, which a GPU machine may lack."""

import copy
import json

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from tests.support.models import on_host

ALL = ("_proj", "c_attn", "c_fc", "_proj_qkv", "_proj_z")


@on_host()
def make_adapter(folder, model, targets=ALL, rank=4, seed=0, size=0.1, **options):
    """Returns a copy of the transformers model, with the adapter merged into it."""
    torch.manual_seed(seed)
    merged, tensors = copy.deepcopy(model), {}
    for name, module in merged.named_modules():
        if name.endswith(tuple(targets)) and type(module) in (torch.nn.Linear, Conv1D):
            weight = module.weight.data.T if type(module) is Conv1D else module.weight.data
            down, up = (
                size * torch.randn(rank, weight.shape[1]),
                size * torch.randn(len(weight), rank),
            )
            weight += 2 * up @ down
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank} | options
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
