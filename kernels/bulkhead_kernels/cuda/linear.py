"""The linear layer over int8 weights, which are widened in registers."""

import triton.language as tl

from bulkhead_kernels.cuda.jit import jit


@jit("count")
def linear_int8(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = tl.load(x + rows * x_stride + k[None, :], (rows < count) & (k < INPUTS)[None, :], 0)
        wanted = (columns < OUTPUTS) & (k < INPUTS)[:, None]
        right = tl.load(weight + columns * INPUTS + k[:, None], wanted, 0)
        result = tl.dot(left, right.to(left.dtype), result, input_precision="ieee")
    result *= tl.load(scales + columns, columns < OUTPUTS, 0.0)
    if bias is not None:
        result += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    places, real = out + rows * out_stride + columns, (rows < count) & (columns < OUTPUTS)
    if ACCUMULATE:
        result += tl.load(places, real, 0.0).to(tl.float32)
    tl.store(places, result, real)
