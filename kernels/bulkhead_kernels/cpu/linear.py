"""The linear layer."""

from typing import Any

import numpy as np

from bulkhead_kernels.cpu.compiler import native
from bulkhead_kernels.cpu.layout import BFLOAT16, BFLOAT16_PAIRS, ITEM_BYTES, PANEL, TILE_ROWS
from bulkhead_kernels.cpu.rowwise import store
from bulkhead_kernels.cpu.tile import Tile, multiply

_BAND_BYTES = 384 * 1024  # of input rows, which stay in the L2 cache while all panels pass by
_PREFETCH_BYTES = 4096


@native
def linear(op: Any, step: Any, part: int, parts: int) -> None:
    paired = op.storage == BFLOAT16_PAIRS
    depth = op.inputs // 2 if paired else op.inputs
    panels = -(-op.outputs // PANEL)
    row_bytes = PANEL * ITEM_BYTES[op.storage]
    panel_bytes = depth * row_bytes
    tiles = -(-step.rows // TILE_ROWS)
    band_tiles = min(tiles, max(4, _BAND_BYTES // (4 * depth * TILE_ROWS)))
    bands = -(-tiles // band_tiles)
    x, x_stride = op.x, 4 * depth + 64 if paired else op.x_stride
    rounded = np.empty(band_tiles * TILE_ROWS * x_stride if paired else 1, np.uint8)
    start = bands * panels * part // parts
    for item in range(start, bands * panels * (part + 1) // parts):
        band, index = item // panels, item % panels
        panel = op.weight + index * panel_bytes
        column = index * PANEL * 4
        first, last = tiles * band // bands, tiles * (band + 1) // bands
        if paired and (item == start or index == 0):
            top = step.rows * first // tiles
            x = np.int64(rounded.ctypes.data) - top * x_stride
            for row in range(top, step.rows * last // tiles):
                source, target = op.x + row * op.x_stride, x + row * x_stride
                store(source, op.inputs, target, 0, np.int64(1), BFLOAT16)
        # A single tile is bound by memory, so it prefetches its own panel. Several tiles each
        # prefetch a part of the next panel.
        ahead = panel + (_PREFETCH_BYTES if tiles == 1 else panel_bytes)
        ahead_step = -(-row_bytes // (last - first))
        for tile in range(first, last):
            row = step.rows * tile // tiles
            multiply(
                Tile(
                    rows=step.rows * (tile + 1) // tiles - row,
                    depth=depth,
                    x=x + row * x_stride,
                    x_stride=x_stride,
                    panel=panel,
                    storage=op.storage,
                    out=op.out + row * op.out_stride + column,
                    out_stride=op.out_stride,
                    bias=op.bias + column if op.bias else 0,
                    accumulate=op.accumulate,
                    ahead=ahead + (tile - first) * ahead_step * depth,
                    ahead_step=ahead_step,
                )
            )
    rounded[0] = 0  # keeps it alive: Numba does not see the uses through its address
