"""Loads a transformers model, and moves its weights to the device and onto our linear kernel."""

import inspect
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from bulkhead_kernels.operands import Matrix
from bulkhead_kernels.reference import Kernels
from engine_proc.weights.checkpoint import Checkpoint, Unsupported, refusing
from engine_proc.weights.sizes import total_bytes


class PackedLinear(nn.Module):
    def __init__(self, kernels: Kernels, matrix: Matrix) -> None:
        super().__init__()
        self._kernels = kernels
        self.matrix = matrix
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.bias = None if matrix.bias is None else matrix.bias[: matrix.outputs]

    def forward(self, x: Tensor) -> Tensor:
        """A torch call costs as much as a small kernel, so this makes none that it can avoid."""
        *leading, width = x.shape
        if x.dtype is not self._kernels.activation_dtype or not x.is_contiguous():
            x = x.to(self._kernels.activation_dtype).contiguous()
        out = self._kernels.linear(x.view(-1, width), self.matrix)
        return out.contiguous().view(*leading, self.out_features)

    @cached_property
    def weight(self) -> Tensor:
        """An unpacked copy, for the few models that read a layer's weight themselves."""
        rows = torch.arange(self.out_features, device=self._kernels.device)
        return self._kernels.lookup(self.matrix, rows)


def load_model(auto_class: Any, checkpoint: Checkpoint, kernels: Kernels) -> tuple[Any, int]:
    """Returns the model and the size of its weights. No part of its files stays mapped."""
    with refusing("the weights"):
        model, report = auto_class.from_pretrained(
            checkpoint.folder,
            config=checkpoint.config,
            dtype=checkpoint.spec.stored_dtype,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported below
            **checkpoint.options,
        )
    wrong = sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    if wrong := [name for name in wrong if not name.startswith("pooler.")]:
        raise Unsupported(
            f"the weights do not match config.json: {len(wrong)} tensors are missing or have "
            f"another shape, such as {wrong[0]}"
        )
    _fuse_activations(model)
    int8 = checkpoint.spec.int8
    matrices = _pack_linears(model, kernels, int8) if int8 or kernels.device.type == "cpu" else []
    for parameter in model.parameters():
        floating = parameter.is_floating_point()
        parameter.data = kernels.place(parameter) if floating else parameter.clone()
    for buffer in model.buffers():  # float32 ones, such as rotary frequencies, must stay so
        narrow = buffer.is_floating_point() and buffer.itemsize < 4
        buffer.data = kernels.place(buffer) if narrow else buffer.clone()
    model.to(kernels.device).eval()
    if kernels.device.type == "cpu":
        _fuse_norms(model)
    return model, total_bytes([*matrices, *model.parameters(), *model.buffers()])


def _fuse_activations(model: nn.Module) -> None:
    """GPT-2's GELU is written as eight operations, and torch has the same function as one."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is NewGELUActivation:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def _fuse_norms(model: nn.Module) -> None:
    """Each family writes RMSNorm as several operations. Where torch's one is the same, use it."""
    for module in model.modules():
        if not type(module).__name__.endswith("RMSNorm"):
            continue
        eps, weight = getattr(module, "variance_epsilon", None), getattr(module, "weight", None)
        takes_one = len(inspect.signature(module.forward).parameters) == 1
        if takes_one and isinstance(eps, float) and isinstance(weight, Tensor) and weight.ndim == 1:
            ours = partial(F.rms_norm, normalized_shape=[len(weight)], weight=weight, eps=eps)
            probe = torch.linspace(-1, 2, len(weight))[None, None]
            if torch.allclose(ours(probe), module(probe), rtol=1e-4, atol=1e-6):
                module.forward = ours


def _pack_linears(model: nn.Module, kernels: Kernels, int8: bool) -> list[Matrix]:
    matrices = []
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (nn.Linear, Conv1D):  # a subclass may compute something else
                layer: Any = child
                weight = layer.weight.T if type(child) is Conv1D else layer.weight
                matrices.append(kernels.pack(weight, layer.bias, int8=int8))
                setattr(parent, name, PackedLinear(kernels, matrices[-1]))
    return matrices
