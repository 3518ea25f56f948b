"""Paged attention. The queries that share a key head form the rows of a tile."""

from typing import Any

import numpy as np
from numpy import float32

from bulkhead_kernels.cpu.compiler import native
from bulkhead_kernels.cpu.intrinsics import floats, ints, larger
from bulkhead_kernels.cpu.layout import BLOCK, ITEM_BYTES, PANEL, TILE_ROWS
from bulkhead_kernels.cpu.rowwise import decay
from bulkhead_kernels.cpu.tile import Tile, multiply


@native
def attention(op: Any, step: Any, part: int, parts: int) -> None:
    starts, lengths = ints(step.query_starts), ints(step.context_lens)
    group = op.heads // op.kv_heads
    scratch = np.empty(TILE_ROWS * (step.table_width * BLOCK + op.head_dim + 4 * PANEL), float32)
    aligned = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    item = 0
    for sequence in range(step.sequences):
        tokens = starts[sequence + 1] - starts[sequence]
        table = ints(step.block_tables + sequence * step.table_width * 4)
        for kv_head in range(op.kv_heads):
            for first in range(0, tokens * group, TILE_ROWS):
                if item % parts == part:
                    rows = min(TILE_ROWS, tokens * group - first)
                    past = lengths[sequence] - tokens
                    _attend(op, table, starts[sequence], past, kv_head, first, rows, aligned)
                item += 1
    scratch[0] = 0  # keeps it alive: Numba does not see the uses through its address


@native
def _attend(
    op: Any, table: Any, start: int, past: int, kv_head: int, first: int, rows: int, scratch: Any
) -> None:
    """Computes one tile of a sequence and key head. Row r belongs to token r // group."""
    group, dim = op.heads // op.kv_heads, op.head_dim
    panels, row_bytes = -(-dim // PANEL), PANEL * ITEM_BYTES[op.storage]
    seen = past + (first + rows - 1) // group + 1
    low = max(0, past + first // group + 1 - op.window) // BLOCK if op.window else 0
    high = -(-seen // BLOCK)
    vectors, vector_stride = scratch, panels * PANEL * 4  # the queries, and later the results
    scores, score_stride = scratch + TILE_ROWS * vector_stride, (high - low) * BLOCK * 4 + 64

    for row in range(rows):
        token, head = start + (first + row) // group, kv_head * group + (first + row) % group
        query = floats(op.x + token * op.x_stride + head * dim * 4)
        scaled = floats(vectors + row * vector_stride)
        for i in range(dim):
            scaled[i] = query[i] * op.scale

    key_bytes, value_bytes = dim * row_bytes, panels * BLOCK * row_bytes
    first_values = op.values + (table[low] * op.kv_heads + kv_head) * value_bytes
    for block in range(low, high):
        following = table[min(block + 1, high - 1)] * op.kv_heads + kv_head
        multiply(
            Tile(
                rows=rows,
                depth=dim,
                x=vectors,
                x_stride=vector_stride,
                panel=op.keys + (table[block] * op.kv_heads + kv_head) * key_bytes,
                storage=op.storage,
                out=scores + (block - low) * BLOCK * 4,
                out_stride=score_stride,
                scales=0,
                bias=0,
                accumulate=0,
                ahead=op.keys + following * key_bytes if block + 1 < high else first_values,
                ahead_step=row_bytes,
            )
        )

    for row in range(rows):  # each row's total is kept in the padding after its scores
        stop = past + (first + row) // group + 1 - low * BLOCK
        begin = max(0, stop - op.window) if op.window else 0
        address = scores + row * score_stride
        total = _weigh(address, begin, stop, seen - low * BLOCK, op.softcap)
        floats(address)[(high - low) * BLOCK] = total

    for block in range(low, high):
        values = op.values + (table[block] * op.kv_heads + kv_head) * value_bytes
        following = table[min(block + 1, high - 1)] * op.kv_heads + kv_head
        for panel in range(panels):
            multiply(
                Tile(
                    rows=rows,
                    depth=min(BLOCK, seen - block * BLOCK),  # later slots may hold anything
                    x=scores + (block - low) * BLOCK * 4,
                    x_stride=score_stride,
                    panel=values + panel * BLOCK * row_bytes,
                    storage=op.storage,
                    out=vectors + panel * PANEL * 4,
                    out_stride=vector_stride,
                    scales=0,
                    bias=0,
                    accumulate=block - low,
                    ahead=op.values + following * value_bytes + panel * BLOCK * row_bytes,
                    ahead_step=row_bytes,
                )
            )

    for row in range(rows):
        token, head = start + (first + row) // group, kv_head * group + (first + row) % group
        out = floats(op.out + token * op.out_stride + head * dim * 4)
        result = floats(vectors + row * vector_stride)
        factor = float32(1) / floats(scores + row * score_stride)[(high - low) * BLOCK]
        for i in range(dim):
            out[i] = result[i] * factor


@native
def _weigh(address: int, begin: int, stop: int, width: int, softcap: Any) -> Any:
    """Turns scores into softmax numerators, zero outside `begin` to `stop`. Returns their sum."""
    visible = floats(address + begin * 4)
    if softcap:
        for i in range(stop - begin):
            visible[i] = np.tanh(visible[i] / softcap) * softcap
    peak = visible[0]
    for i in range(stop - begin):
        peak = larger(peak, visible[i])
    total = float32(0)
    for i in range(stop - begin):
        weight = decay(visible[i] - peak)
        visible[i] = weight
        total += weight
    for i in range(begin):
        floats(address)[i] = 0
    for i in range(stop, width):
        floats(address)[i] = 0
    return total
