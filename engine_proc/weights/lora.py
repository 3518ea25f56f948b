"""Merges the peft adapter that lies beside a checkpoint's weights, as transformers applies it."""

import math
import re
from collections import defaultdict
from typing import Any

from safetensors.torch import load
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.errors import Unsupported, refusing
from engine_proc.weights.lazy import is_quantized

_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.(lora_.*|weight|bias)")
_HONOURED = {"r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern"}
# These say how the adapter was trained, or which tensors its file holds.
_DESCRIPTIVE = re.compile(
    "auto_mapping|base_model_name_or_path|revision|task_type|inference_mode|peft_.*|bias|.*dropout"
    "|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)|fan_in_fan_out"
    "|init_lora_weights|megatron_core|qalora_group_size|(eva|runtime)_config|ensure_weight_tying"
)


def merge_adapter(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Does nothing if the folder has no adapter. Raises `Unsupported`."""
    if (options := checkpoint.read_json("adapter_config.json")) is None:
        return
    _check(options)
    if any(map(is_quantized, model.parameters())):
        raise Unsupported("its adapter cannot be merged into quantized weights")
    with refusing(_WEIGHTS):
        tensors = load((checkpoint.folder / _WEIGHTS).read_bytes())
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise Unsupported(f"its adapter's tensor {key} is not supported")
        modules[match[1]][match[2]] = tensor.to("meta" if checkpoint.is_hollow else "cpu")
    for name, parts in modules.items():
        try:
            _merge(model.get_submodule(name), parts, _scale(options, name), checkpoint)
        except (AttributeError, KeyError, RuntimeError) as error:
            raise Unsupported(f"its adapter does not fit the module {name}: {error}") from error


def _check(options: dict[str, Any]) -> None:
    others = {name: value for name, value in options.items() if name not in _HONOURED}
    unknown = [name for name, value in others.items() if value and not _DESCRIPTIVE.fullmatch(name)]
    if options.get("peft_type") != "LORA":
        unknown.insert(0, "peft_type")
    # Other ways to start an adapter also change the base weights, each time that it is loaded.
    if options.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        unknown.append("init_lora_weights")
    if unknown:
        raise Unsupported(f"its adapter's {unknown[0]}: {options.get(unknown[0])} is not supported")


def _scale(options: dict[str, Any], module: str) -> float:
    def setting(name: str, patterns: str) -> float:
        own = (options.get(patterns) or {}).items()
        matching = (value for key, value in own if re.fullmatch(rf"(.*\.)?({key})", module))
        return float(next(matching, options.get(name, 8)))

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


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
