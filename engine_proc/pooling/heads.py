"""Turns a pooling model's output into vectors or scores, as its checkpoint describes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor

from engine_proc.weights.checkpoint import Checkpoint, Unsupported, refusing

Head = Callable[[Tensor, Tensor], Tensor]
"""Takes an encoder's output and its mask, and returns float32 [texts, width]."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
}

# Each takes hidden [texts, tokens, width] and a mask [texts, tokens, 1], padded on the right.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1).sqrt(),
    "lasttoken": lambda hidden, mask: hidden.take_along_dim(mask.sum(1, True) - 1, 1)[:, 0],
}
_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


def rerank_head(checkpoint: Checkpoint) -> Head:
    config = checkpoint.config
    if config.num_labels != 1:
        raise Unsupported(f"it is a classifier with {config.num_labels} labels, not a reranker")
    stated = (
        (checkpoint.read_json("config_sentence_transformers.json") or {}).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    activation = _activation(stated or "Sigmoid")
    return lambda output, mask: activation(output.float())


def embedding_head(checkpoint: Checkpoint, device: torch.device) -> Head:
    """Follows `modules.json`. Without one it takes the mean, as sentence-transformers does."""
    poolings, steps = [_POOLINGS["mean"]], []
    for module in checkpoint.read_json("modules.json") or ():
        kind = module["type"].rpartition(".")[2]
        options = checkpoint.read_json(f"{module['path']}/config.json")
        if kind == "Pooling" and options:
            poolings = _poolings(options)
        elif kind == "Normalize":
            steps.append(F.normalize)
        elif kind == "Dense" and options:
            with refusing(module["path"]):
                weights = load(
                    (checkpoint.folder / module["path"] / "model.safetensors").read_bytes()
                )
            weight, bias = (weights.get(f"linear.{name}") for name in ("weight", "bias"))
            steps += [_dense(weight, bias, device), _activation(options["activation_function"])]
        elif kind != "Transformer" or module["path"]:
            raise Unsupported(f"its module {module['path']} ({kind}) is missing or not supported")

    def head(output: Tensor, mask: Tensor) -> Tensor:
        hidden = output.float()
        vectors = torch.cat([pooling(hidden, mask[..., None]) for pooling in poolings], dim=1)
        for step in steps:
            vectors = step(vectors)
        return vectors

    return head


def _poolings(options: dict[str, Any]) -> list[Callable[[Tensor, Tensor], Tensor]]:
    flags = [key.removeprefix("pooling_mode_") for key, on in options.items() if on is True]
    older = {_OLDER_NAMES.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in options}
    modes = options.get("pooling_mode") or [
        *(m for m in _POOLINGS if m in older),
        *older - {*_POOLINGS},
    ]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or set(modes) - set(_POOLINGS) or not options.get("include_prompt", True):
        raise Unsupported(f"its pooling is not supported: {options}")
    return [_POOLINGS[mode] for mode in modes]


def _dense(weight: Any, bias: Tensor | None, device: torch.device) -> Any:
    weight = weight.to(device, torch.float32)
    offset = None if bias is None else bias.to(device, torch.float32)
    return lambda vectors: F.linear(vectors, weight, offset)


def _activation(path: str) -> Any:
    if (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise Unsupported(f"its activation {path} is not supported")
    return _ACTIVATIONS[name]
