"""Turns a pooling model's output into vectors or scores, as its checkpoint describes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load
from torch import Tensor, nn

from engine_proc.weights.checkpoint import Checkpoint
from engine_proc.weights.errors import Unsupported, refusing

Head = Callable[[Tensor, Tensor], Tensor]
"""Takes an encoder's output and a mask of the tokens to pool. Returns float32 [texts, width]."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Sigmoid": torch.sigmoid,
    "Softmax": lambda x: x.softmax(-1),
    "Tanh": torch.tanh,
}

# Each takes hidden [texts, tokens, width] and a mask [texts, tokens, 1], padded on the right.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: hidden.take_along_dim(mask.argmax(1, True), 1)[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda hidden, mask: (hidden * mask).sum(1) / mask.sum(1).sqrt(),
    "lasttoken": lambda hidden, mask: hidden.take_along_dim(mask.cumsum(1).argmax(1, True), 1)[
        :, 0
    ],
}
_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}


def scored_tokens(checkpoint: Checkpoint) -> list[int]:
    """Returns the "yes" token of a reranker that is a language model, and its "no" token if any."""
    if (path := dict(checkpoint.modules).get("LogitScore")) is None:
        return []
    options = checkpoint.read_json(f"{path}/config.json")
    tokens = (options["true_token_id"], options.get("false_token_id"))
    return [token for token in tokens if token is not None]


def keep_logits(tokens: list[int], model: Any) -> None:
    """Cuts the model's head down to these tokens."""
    own = model.get_output_embeddings()
    if not all(0 <= token < own.out_features for token in tokens):
        raise Unsupported(f"it scores by the tokens {tokens}, which its head does not have")
    head = nn.Linear(own.in_features, len(tokens), own.bias is not None, device="meta")
    for name, tensor in own.named_parameters():
        setattr(head, name, nn.Parameter(torch.stack([tensor[token] for token in tokens])))
    model.set_output_embeddings(head)


def classifier_head(checkpoint: Checkpoint) -> Head:
    """Does what transformers' pipeline does for each `problem_type`."""
    if others := {kind for kind, _ in checkpoint.modules} - {"Transformer"}:
        raise Unsupported(f"its module {min(others)} is not supported in a classifier")
    names = {"regression": "Identity", "multi_label_classification": "Sigmoid"}
    activation = _ACTIVATIONS[names.get(checkpoint.config.problem_type, "Softmax")]
    return lambda output, mask: activation(output.float())


def rerank_head(checkpoint: Checkpoint) -> Head:
    config, by_logits = checkpoint.config, bool(scored_tokens(checkpoint))
    if others := {kind for kind, _ in checkpoint.modules} - {"Transformer", "LogitScore"}:
        raise Unsupported(f"its module {min(others)} is not supported in a reranker")
    stated = (
        (checkpoint.read_json("config_sentence_transformers.json") or {}).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    activation = _activation(stated or "Sigmoid")

    def head(output: Tensor, mask: Tensor) -> Tensor:
        scores = output.float()
        if by_logits:
            scores = _POOLINGS["lasttoken"](scores, mask[..., None])
            scores = scores[:, :1] - scores[:, 1:].sum(1, keepdim=True)
        result: Tensor = activation(scores)
        return result

    return head


def embedding_head(checkpoint: Checkpoint, device: torch.device) -> Head:
    """Follows `modules.json`. Without one it takes the mean, as sentence-transformers does."""
    poolings, steps = [_POOLINGS["mean"]], []
    for kind, path in checkpoint.modules:
        options = checkpoint.read_json(f"{path}/config.json")
        if kind == "Pooling" and options:
            poolings = _poolings(options)
        elif kind == "Normalize":
            steps.append(F.normalize)
        elif kind == "Dense" and options:
            with refusing(path):
                weights = load((checkpoint.folder / path / "model.safetensors").read_bytes())
            weight, bias = (weights.get(f"linear.{name}") for name in ("weight", "bias"))
            steps += [_dense(weight, bias, device), _activation(options["activation_function"])]
        elif kind != "Transformer" or path:
            raise Unsupported(f"its module {path} ({kind}) is missing or not supported")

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
    if not modes or set(modes) - set(_POOLINGS):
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
