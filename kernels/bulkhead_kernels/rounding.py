"""Quantizes float weights, by rounding each to the nearest code."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bulkhead_kernels.encodings import WHOLE_ROW, Codes, Encoding, Factors, Quantized, Rows

INT4 = Encoding(Codes.INT4, 32, torch.bfloat16, offsets="zero_points")
INT8 = Encoding(Codes.INT8, WHOLE_ROW, torch.float32, centre=128)
GROUPED_INT8 = Encoding(Codes.INT8, 32, torch.bfloat16, centre=128)


def quantize(shape: tuple[int, ...], read: Callable[[slice], Tensor], to: Encoding) -> Quantized:
    """`read` gives rows of floats. `to` is one of the encodings above."""
    return Quantized(shape, to, lambda rows: _round(read(rows), to))


def _round(weight: Tensor, to: Encoding) -> Rows:
    inputs = weight.shape[1]
    group = min(to.group, inputs)
    groups = F.pad(weight.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    most = (1 << to.codes.bits) - 1
    if to.offsets:
        low, high = low.clamp(max=0), high.clamp(min=0)
    step = (high - low) / most if to.offsets else high.maximum(-low) / (most // 2)
    scales = step.clamp(min=1e-30).to(to.scale_type)
    zeros = (-low / scales).round() if to.offsets else torch.full_like(low, to.centre)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, most).to(torch.uint8)
    offsets = (-zeros[..., 0]).to(torch.int8) if to.offsets else None
    return codes.flatten(1)[:, :inputs], Factors(scales[..., 0], offsets)
