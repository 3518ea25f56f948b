"""Rounds 16-bit weights and their inputs to int16, which CPUs multiply faster than floats.

A row is cut into segments, and is scaled so that no segment's Euclidean norm exceeds `_NORM`. By
the Cauchy-Schwarz inequality, the dot product of two segments then fits in an int32. A typical
value keeps 12 bits, so the error is about that of rounding to float16.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import float32
from torch import Tensor

from bulkhead_kernels.cpu.compiler import native
from bulkhead_kernels.cpu.intrinsics import bits_of, floats, shorts
from bulkhead_kernels.cpu.layout import SEGMENT

_NORM = 32_760
_SMALLEST_SQUARE = 1e-30  # so that a segment of zeros has a scale too
_ROUNDER = float32(1.5 * 2**23)  # adding it rounds, and leaves the integer in the low bits


def encode_weights(weight: Tensor) -> Tensor:
    """Returns int32 [outputs, inputs / 2 + 1]: each output's pairs of int16, and then its scale."""
    rows = weight.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    segments = F.pad(rows, (0, -rows.shape[1] % SEGMENT)).unflatten(1, (-1, SEGMENT))
    largest = torch.linalg.vector_norm(segments, dim=2).amax(1, keepdim=True)
    scales = largest.clamp(min=_SMALLEST_SQUARE**0.5) / _NORM
    pairs = rows.div_(scales).round_().to(torch.int16)
    return torch.cat([pairs.view(torch.int32), scales.view(torch.int32)], dim=1)


def decode_weights(words: Tensor) -> Tensor:
    words = words.contiguous()
    return words[..., :-1].view(torch.int16) * words[..., -1:].view(torch.float32)


def rounded_words(inputs: int) -> int:
    """The size of what `round_row` writes."""
    return inputs // 2 + -(-inputs // SEGMENT)


@native
def round_row(source: Any, inputs: Any, target: Any) -> None:
    """Writes each segment as a float32 scale and its int16 values. NaN ends up in the scale."""
    for first in range(0, inputs, SEGMENT):
        x, count = floats(source + 4 * first), min(SEGMENT, inputs - first)
        squares = float32(_SMALLEST_SQUARE)
        for i in range(count):
            squares += x[i] * x[i]
        scale = np.sqrt(squares) / float32(_NORM)
        floats(target)[0] = scale
        values, inverse = shorts(target + 4), float32(1) / scale
        for i in range(count):
            values[i] = bits_of(x[i] * inverse + _ROUNDER)
        target += 4 + 2 * SEGMENT
