"""Merges a LoRA adapter into the weights, for a model that is that adapter and its base."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine_proc.weights.adapter import Adapter
from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.errors import Unsupported
from engine_proc.weights.lazy import is_quantized


def merge_adapter(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Does nothing if the checkpoint has no adapter. Raises `Unsupported`."""
    if checkpoint.adapter is None:
        return
    adapter, device = Adapter(checkpoint.adapter), "meta" if checkpoint.is_hollow else "cpu"
    if any(map(is_quantized, model.parameters())):
        raise Unsupported(
            "its adapter cannot be merged into quantized weights. Serve the base as the model, "
            "and name the adapter under `adapters`"
        )
    for name, keys in adapter.modules.items():
        parts = {part: adapter.tensor(key).to(device) for part, key in keys.items()}
        try:
            _merge(model.get_submodule(name), parts, adapter.scale(name), checkpoint)
        except (AttributeError, KeyError, RuntimeError) as error:
            raise Unsupported(f"its adapter does not fit the module {name}: {error}") from error


def _merge(module: Any, parts: dict[str, Tensor], scale: float, checkpoint: Checkpoint) -> None:
    def assign(name: str, value: Tensor) -> None:
        if value.shape != getattr(module, name).shape:
            raise RuntimeError(f"its {name} has the shape {tuple(value.shape)}")
        dtype = (
            checkpoint.dtype if name == "weight" and value.ndim > 1 else getattr(module, name).dtype
        )
        setattr(module, name, nn.Parameter(value.to(dtype), requires_grad=False))

    for name in {"weight", "bias"} & set(parts):  # those of `modules_to_save`
        assign(name, parts.pop(name))
    if not parts:
        return
    is_table, is_transposed = (
        isinstance(module, nn.Embedding),
        isinstance(module, nn.Embedding | Conv1D),
    )
    down, up = (parts.pop(f"lora_embedding_{x}" if is_table else f"lora_{x}.weight") for x in "AB")
    weight = (module.weight.T if is_transposed else module.weight).float()
    weight = weight + scale * up.float() @ down.float()
    if (magnitude := parts.pop("lora_magnitude_vector", None)) is not None:  # DoRA
        weight *= (magnitude.float() / weight.norm(dim=1))[:, None]
    if parts:
        raise KeyError(next(iter(parts)))
    assign("weight", weight.T if is_transposed else weight)
