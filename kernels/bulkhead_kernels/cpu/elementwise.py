"""The elementwise operations and norms that a traced layer runs between the kernels.

An operand is [rows, groups, width] with any strides, so that views and broadcasts cost nothing.
"""

from typing import Any

import numpy as np
from numpy import float32

from bulkhead_kernels.cpu.compiler import native
from bulkhead_kernels.cpu.intrinsics import floats
from bulkhead_kernels.cpu.layout import (
    ADD,
    GELU,
    GROUP_RMS_NORM,
    MEAN,
    MULTIPLY,
    RELU,
    RSQRT,
    SWISH,
)
from bulkhead_kernels.cpu.rowwise import decay, normalize, sigmoid

_ZERO, _HALF, _ONE = float32(0), float32(0.5), float32(1)
# erfc to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
_ERFC_P = float32(0.3275911 / 2**0.5)
_A1, _A2, _A3, _A4, _A5 = map(
    float32, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
)


@native
def elementwise(op: Any, row: int) -> None:
    for group in range(op.groups):
        x = floats(op.x + row * op.x_stride + group * op.x_group)
        y = floats(op.y + row * op.y_stride + group * op.y_group)
        out = floats(op.out + row * op.out_stride + group * op.out_group)
        if op.code in (ADD, MULTIPLY):
            _combine(op, x, y, out)
        elif op.code in (SWISH, GELU, RELU, RSQRT):
            _activate(op, x, out)
        elif op.code == GROUP_RMS_NORM:
            normalize(x, y, out, op.inputs, op.eps)
        else:
            _reduce(op, x, y, out)


@native
def _combine(op: Any, x: Any, y: Any, out: Any) -> None:
    """Adds or multiplies. LLVM vectorizes only strides of 1, so a broadcast has its own loop."""
    width, x_step, y_step, out_step, scale = op.inputs, op.x_step, op.y_step, op.out_step, op.scale
    if y_step == 0:
        factor, term = (_ONE, scale * y[0]) if op.code == ADD else (y[0], _ZERO)
        for i in range(width):
            out[i * out_step] = x[i * x_step] * factor + term
    elif op.code == ADD:
        for i in range(width):
            out[i * out_step] = x[i * x_step] + scale * y[i * y_step]
    else:
        for i in range(width):
            out[i * out_step] = x[i * x_step] * y[i * y_step]


@native
def _activate(op: Any, x: Any, out: Any) -> None:
    width, linear, cubic = op.inputs, op.scale, op.cubic
    if op.code == SWISH:
        for i in range(width):
            out[i] = x[i] * sigmoid(x[i] * (linear + cubic * x[i] * x[i]))
    elif op.code == GELU:
        for i in range(width):
            t = _ONE / (_ONE + _ERFC_P * abs(x[i]))
            series = t * (_A1 + t * (_A2 + t * (_A3 + t * (_A4 + t * _A5))))
            tail = _HALF * series * decay(-_HALF * x[i] * x[i])
            out[i] = x[i] * (tail if x[i] < _ZERO else _ONE - tail)
    elif op.code == RELU:
        for i in range(width):
            out[i] = _ZERO if x[i] < _ZERO else x[i]
    else:
        for i in range(width):
            out[i] = _ONE / np.sqrt(x[i])


@native
def _reduce(op: Any, x: Any, weight: Any, out: Any) -> None:
    """The mean of a group, or its layer norm."""
    width, total, squares = op.inputs, _ZERO, _ZERO
    for i in range(width):
        total += x[i]
    mean = total / float32(width)
    if op.code == MEAN:
        out[0] = mean
        return
    for i in range(width):
        squares += (x[i] - mean) * (x[i] - mean)
    factor, bias = _ONE / np.sqrt(squares / float32(width) + op.eps), floats(op.bias)
    for i in range(width):
        out[i] = (x[i] - mean) * factor * weight[i] + bias[i]
