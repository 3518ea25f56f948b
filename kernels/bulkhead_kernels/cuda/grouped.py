"""A stack of linear layers, such as experts, of which each row goes through one."""

import triton.language as tl

from bulkhead_kernels.cuda.jit import jit
from bulkhead_kernels.cuda.weights import multiply


@jit()
def grouped_linear(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    coarse_scales: tl.tensor,
    coarse_offsets: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    token_stride: tl.tensor,
    choice_stride: tl.tensor,
    CHOICES: tl.constexpr,
    MATRICES: tl.constexpr,
    PADDED_MATRICES: tl.constexpr,
    LAYOUT: tl.constexpr,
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
    real_rows = (rows < tl.load(starts + matrix + 1))[:, None]
    places = tl.load(order + rows[:, None], real_rows, 0)
    inputs = x + places // CHOICES * token_stride + places % CHOICES * choice_stride
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    outputs = matrix * LAYOUT.outputs + tl.minimum(columns, LAYOUT.outputs - 1)
    if input_order is not None:
        input_order += matrix * LAYOUT.inputs
    result = multiply(
        inputs,
        real_rows,
        input_order,
        data,
        scales,
        offsets,
        coarse_scales,
        coarse_offsets,
        outputs,
        LAYOUT,
        DEPTH,
    )
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)[None, :]
    real = real_rows & (columns < LAYOUT.outputs)[None, :]
    tl.store(out + places * LAYOUT.outputs + columns[None, :], result, real)
