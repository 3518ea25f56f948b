"""A stack of linear layers, such as experts, of which each row goes through one."""

import triton.language as tl

from bulkhead_kernels.cuda.jit import jit


@jit()
def grouped_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    token_stride: tl.tensor,
    choice_stride: tl.tensor,
    CHOICES: tl.constexpr,
    MATRICES: tl.constexpr,
    PADDED_MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, tiles of outputs). A tile's rows have all chosen one matrix.

    The number of tiles is worked out on the device, and the spare programs end at once. So a CUDA
    graph serves any choices, and a matrix that no row chose is never read.
    """
    matrices = tl.arange(0, PADDED_MATRICES)
    begins = tl.load(starts + matrices, matrices < MATRICES, 0)
    tiles = tl.cdiv(tl.load(starts + matrices + 1, matrices < MATRICES, 0) - begins, ROWS)
    passed = tl.cumsum(tiles) <= tl.program_id(0)
    matrix = tl.sum(passed.to(tl.int32))
    if matrix >= MATRICES:
        return
    tile = tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))
    rows = tl.load(starts + matrix) + tile * ROWS + tl.arange(0, ROWS)
    real_rows = rows < tl.load(starts + matrix + 1)
    places = tl.load(order + rows, real_rows, 0)[:, None]
    inputs = x + places // CHOICES * token_stride + places % CHOICES * choice_stride
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    outputs = matrix.to(tl.int64) * OUTPUTS + columns

    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = tl.load(inputs + k[None, :], real_rows[:, None] & (k < INPUTS)[None, :], 0)
        wanted = (columns < OUTPUTS) & (k < INPUTS)[:, None]
        right = tl.load(weight + outputs * INPUTS + k[:, None], wanted, 0)
        result = tl.dot(left, right.to(left.dtype), result, input_precision="ieee")
    if scales is not None:
        result *= tl.load(scales + outputs, columns < OUTPUTS, 0.0)
    if bias is not None:
        result += tl.load(bias + outputs, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + places * OUTPUTS + columns, result, real_rows[:, None] & (columns < OUTPUTS))
