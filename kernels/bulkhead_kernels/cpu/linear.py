"""The linear layer."""

from typing import Any

from bulkhead_kernels.cpu.compiler import native
from bulkhead_kernels.cpu.layout import ITEM_BYTES, PANEL, TILE_ROWS
from bulkhead_kernels.cpu.tile import Tile, multiply

_BAND_BYTES = 384 * 1024  # of input rows, which stay in the L2 cache while all panels pass by
_PREFETCH_BYTES = 4096


@native
def linear(op: Any, step: Any, part: int, parts: int) -> None:
    panels = -(-op.outputs // PANEL)
    row_bytes = PANEL * ITEM_BYTES[op.storage]
    panel_bytes = op.inputs * row_bytes
    tiles = -(-step.rows // TILE_ROWS)
    bands = -(-tiles // max(4, _BAND_BYTES // (4 * op.inputs * TILE_ROWS)))
    for item in range(bands * panels * part // parts, bands * panels * (part + 1) // parts):
        band, index = item // panels, item % panels
        panel = op.weight + index * panel_bytes
        column = index * PANEL * 4
        first, last = tiles * band // bands, tiles * (band + 1) // bands
        # A lone tile is bound by memory and reads just ahead of itself. Several take turns to
        # fetch the next panel.
        ahead = panel + (_PREFETCH_BYTES if tiles == 1 else panel_bytes)
        ahead_step = -(-row_bytes // (last - first))
        for tile in range(first, last):
            row = step.rows * tile // tiles
            multiply(
                Tile(
                    rows=step.rows * (tile + 1) // tiles - row,
                    depth=op.inputs,
                    x=op.x + row * op.x_stride,
                    x_stride=op.x_stride,
                    panel=panel,
                    storage=op.storage,
                    out=op.out + row * op.out_stride + column,
                    out_stride=op.out_stride,
                    scales=op.scales + column if op.scales else 0,
                    bias=op.bias + column if op.bias else 0,
                    accumulate=op.accumulate,
                    ahead=ahead + (tile - first) * ahead_step * op.inputs,
                    ahead_step=ahead_step,
                )
            )
